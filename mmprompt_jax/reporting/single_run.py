"""Makes the tables and figures of one run's report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipelines import missing
from mmprompt_jax.evaluation import robustness
from mmprompt_jax.reporting import (
    confusion,
    importance,
    mistakes,
    results,
    sweep_figures,
    uncertainty,
    wording,
)
from mmprompt_jax.reporting.figures import Figure, Panel, Series
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.reporting.wording import MetricFormat
from mmprompt_jax.runs.calibration import Calibration, task_for_decisions
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import HISTORY, LABELS_TO_CHECK, RESULTS, Manifest, RunFolder
from mmprompt_jax.runs.masks import rule_of
from mmprompt_jax.tasks import metrics, objectives, scoring
from mmprompt_jax.training import direct_fit

_MOST_LOSS_POINTS = 400


def parts(
    folder: RunFolder, manifest: Manifest, trust_code: bool = False
) -> Iterator[ReportTable | Figure | mistakes.Gallery]:
    """Yields the parts of a run's report in order. An unfinished run gets only some of them.

    `trust_code` allows importing the user's classes, which ranking a table's columns may need.
    """
    test_logits = CaseLogits.load(folder, "test")
    history = folder.read_json(HISTORY) if folder.has(HISTORY) else {}
    results_json = folder.read_current(RESULTS) or {}
    if test_logits is not None:
        summary = results.summarize(folder, manifest, manifest.settings)
        yield _case_table(manifest, summary, "test", results_json)
    elif history.get("validations"):
        by_step = {validation["step"]: validation for validation in history["validations"]}
        yield _case_table(manifest, by_step[history["best_step"]], "val", results_json)
    elif results_json:  # A head that is fitted directly has no history.
        summary = results.summarize(folder, manifest, manifest.settings, "val")
        yield _case_table(manifest, summary, "val", results_json)
    if head_summary := direct_fit.read_summary(folder):
        yield _learners_table(head_summary)
    if history.get("losses"):
        yield _learning_curves(manifest, history)
    if test_logits is not None:
        yield _robustness_figure(manifest, test_logits)
        if "by_type" in summary:
            yield _question_type_table(manifest, summary["by_type"])
        cases = results.scored_cases(manifest.settings, manifest, test_logits)
        yield from importance.parts(folder, manifest, test_logits, trust_code)
        yield from uncertainty.parts(folder, manifest, test_logits, cases)
        yield from _parts_on_mistakes(folder, manifest, test_logits, cases)
    if folder.has(LABELS_TO_CHECK):
        yield uncertainty.labels_to_check(folder)


def _learners_table(head_summary: dict[str, Any]) -> ReportTable:
    """Returns the table of the stacked head's learners and their weights."""
    (_, *cases), *rows = direct_fit.weights_table(head_summary)
    return ReportTable(
        "learners",
        "What the head is made of",
        "These are the learners' weights in examples with the inputs that a column names. "
        "Out-of-fold predictions on the training examples chose them.",
        ["Learner", *cases] if rows else [],
        rows,
        label_columns=1,
        notes=head_summary["caveats"],
    )


def _parts_on_mistakes(
    folder: RunFolder, manifest: Manifest, test_logits: CaseLogits, cases: Int[np.ndarray, "N"]
) -> Iterator[ReportTable | Figure | mistakes.Gallery]:
    """Yields the scores of each class, the confusions between them, and the worst mistakes."""
    if manifest.task.kind in ("single_label", "multi_label"):
        yield class_table(manifest, test_logits, cases)
        labels = test_logits.index.labels
        assert labels is not None
        yield from confusion.parts(manifest.task, test_logits.select(cases), labels)
    yield mistakes.gallery(manifest, test_logits, cases, Calibration.load(folder))


def class_table(
    manifest: Manifest, test_logits: CaseLogits, cases: Int[np.ndarray, "N"]
) -> ReportTable:
    """Returns the table of each class's precision, recall and F1, and its F1 in each case."""
    task = manifest.task
    assert test_logits.index.labels is not None
    truth = metrics.flags(task, test_logits.index.labels)
    predicted = metrics.flags(task, objectives.decide(task, test_logits.select(cases)))

    def share_right(totals: Int[np.ndarray, "C"]) -> list[str]:
        """Returns each class's true positives in per cent of its total."""
        true_positives = (predicted & truth).sum(0)
        return _per_cents(true_positives / np.maximum(totals, 1), is_defined=totals > 0)

    def f1_among(rows: Bool[np.ndarray, "N"]) -> list[str]:
        """Returns each class's F1 among these examples, in per cent."""
        occurs = (predicted[rows] | truth[rows]).any(0)
        return _per_cents(metrics.f1(predicted[rows], truth[rows], axis=0), is_defined=occurs)

    columns = {
        "Class": list(task.classes),
        "Examples": [f"{count:,}" for count in truth.sum(0)],
        "Precision": share_right(predicted.sum(0)),
        "Recall": share_right(truth.sum(0)),
        "F1": f1_among(np.ones(len(cases), bool)),
    }
    rows_by_case = missing.examples_by_case(cases, manifest.modalities)
    for case, title in wording.headline_cases(rows_by_case, manifest.modalities).items():
        columns[f"F1, {title.lower()}"] = f1_among(rows_by_case[case])
    caption = (
        "Scores on the test split, in per cent. The last columns give the F1 among the examples of "
        "one case. A dash means that there was no example to score."
    )
    rows = list(zip(*columns.values(), strict=True))
    return ReportTable("classes", "Classes", caption, list(columns), rows, label_columns=1)


def _per_cents(fractions: Float[np.ndarray, "C"], is_defined: Bool[np.ndarray, "C"]) -> list[str]:
    """Returns each fraction in per cent as text, or a dash where it is not defined."""
    return [
        f"{100 * fraction:.1f}" if defined else wording.NO_VALUE
        for fraction, defined in zip(fractions, is_defined, strict=True)
    ]


def _case_table(
    manifest: Manifest, summary: dict[str, Any], split: str, results_json: dict[str, Any]
) -> ReportTable:
    """Returns the table of a split's scores, with a row for all examples and one for each case."""
    metric = MetricFormat(manifest.task.metric)
    rule = rule_of(manifest.settings, split)
    sentences = [
        "These are the best checkpoint's scores.",
        wording.missing_rule_sentence(rule, manifest.modalities),
        wording.CASE_NOTE,
    ]
    # Each column has its format, and its scores by case.
    columns = {f"{wording.split_title(split)} {metric.title}": (metric, summary["scores"])}
    if summary.get("calibrated"):
        columns["Calibrated"] = (
            MetricFormat(task_for_decisions(manifest.task).metric),
            summary["calibrated"],
        )
        sentences.append(wording.CALIBRATED_NOTE)
    if summary.get("every_case"):
        columns["Simulated"] = metric, summary["every_case"]
        sentences.append(
            "“Simulated” scores every example that is complete in the data, with the row's "
            "missing inputs hidden, so that all cases are compared on the same examples."
        )

    case_titles = {"all": "All", **wording.case_titles(manifest.modalities)}
    rows = []
    for case, count in summary["counts"].items():
        if not count and summary.get("every_case", {}).get(case) is None:
            continue
        title = case_titles[case]
        if case in manifest.untrained_cases:
            title += " (never seen in training)"
        scores = [form.number(by_case.get(case)) for form, by_case in columns.values()]
        rows.append([title, f"{count:,}", *scores])
    header = ["Case", "Examples", *columns]
    caption = " ".join(sentences)
    caveats = scoring.caveats(results_json, split) if split in results_json else []
    return ReportTable(
        "cases", "Scores for each case", caption, header, rows, label_columns=1, notes=caveats
    )


def _question_type_table(manifest: Manifest, by_type: dict[str, Any]) -> ReportTable:
    """Returns the table of the test score for each type of question."""
    metric = MetricFormat(manifest.task.metric)
    rows = [
        [question_type, f"{entry['count']:,}", metric.number(entry["score"])]
        for question_type, entry in by_type.items()
    ]
    header = ["Type", "Examples", f"Test {metric.title}"]
    title = "Types of question"
    caption = "The score on the test questions of each type."
    return ReportTable("question_types", title, caption, header, rows, label_columns=1)


def _learning_curves(manifest: Manifest, history: dict[str, Any]) -> Figure:
    """Returns the figure of the losses and the validation scores along the training steps."""
    loss_series = [_training_loss_series(history["losses"])]
    validations = history["validations"]
    if not validations:
        panels = [Panel("Loss", "Step", "Loss", loss_series)]
        return Figure("learning", "Learning curves", "No validation has run yet.", panels)

    steps = [validation["step"] for validation in validations]
    losses = [validation["metrics"]["all"]["loss"] for validation in validations]
    loss_series.append(Series("Validation", steps, np.array(losses, float)))

    metric = MetricFormat(manifest.task.metric)
    case_titles = wording.headline_cases(validations[0]["scores"], manifest.modalities)
    score_series = []
    for case, label in {"all": "Validation", **case_titles}.items():
        scores = np.array([validation["scores"][case] for validation in validations], float)
        if not np.isnan(scores).all():
            score_series.append(Series(label, steps, metric.scale * scores))
    panels = [
        Panel("Loss", "Step", "Loss", loss_series),
        Panel("Validation", "Step", f"Validation {metric.title}", score_series),
    ]
    caption = (
        "The loss, and the validation score of all examples and of each case. The best checkpoint "
        f"is that of step {history['best_step']:,}."
    )
    return Figure("learning", "Learning curves", caption, panels)


def _training_loss_series(losses: list[float]) -> Series:
    """Returns the loss of each step as a series. A long run's steps are averaged in windows."""
    windows = np.array_split(np.array(losses, float), min(len(losses), _MOST_LOSS_POINTS))
    last_steps = np.cumsum([len(window) for window in windows]).tolist()
    means = np.array([window.mean() for window in windows])
    return Series("Training", last_steps, means, form="trace")


def _robustness_figure(manifest: Manifest, test_logits: CaseLogits) -> Figure:
    """Returns the figure of the test score along the missing rate, for each missing type."""
    metric = MetricFormat(manifest.task.metric)
    method = wording.method_of(manifest.settings)
    modalities = manifest.modalities
    masks = robustness.draw_masks(test_logits.index, modalities, "test", test_logits.leave_one_out)
    panels = []
    for missing_type, curve in robustness.curves(manifest.task, test_logits, masks).items():
        mean, low, high = metric.scale * robustness.band(curve)
        series = [Series(method, robustness.RATES, mean, np.array([low, high]))]
        panels.append(sweep_figures.robustness_panel(metric, modalities, missing_type, series))
    caption = (
        "The test score as inputs are hidden from more and more examples. The line is the mean "
        f"over {len(robustness.MASK_SEEDS)} random choices of those examples, and the band holds "
        "the middle 95% of the scores. An example that lacks an input in the data itself stays as "
        f"it is at every rate. {wording.CURVE_MASKS_NOTE}"
    )
    return Figure("robustness", "Robustness", caption, panels, share_y=True)
