"""Makes the parts of a run's report on how sure it is, what to collect and what labels to check."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from data_pipelines import missing
from data_pipelines.errors import UserError
from mmprompt_jax.evaluation import completion, coverage, robustness
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.evaluation.held_out import HeldOut, is_known_answer
from mmprompt_jax.reporting import wording
from mmprompt_jax.reporting.figures import Figure, Panel, Series
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.reporting.wording import MetricFormat
from mmprompt_jax.runs.calibration import adjust
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import LABELS_TO_CHECK, Manifest, RunFolder
from mmprompt_jax.runs.masks import rule_of
from mmprompt_jax.tasks import objectives

_COVERAGE = 0.9
_SHARES_SET_ASIDE = (0.0, 0.1, 0.2, 0.3, 0.5)
_MISSING_RATE = 0.7  # For the figure on collecting, if the run's test hides nothing.
_SHOWN_LABELS = 10
_HOW_SURE = "How sure"


def parts(
    folder: RunFolder, manifest: Manifest, test_logits: CaseLogits, cases: Int[np.ndarray, "N"]
) -> Iterator[ReportTable | Figure]:
    """Yields the parts that rest on a run's held-out rows, or a note if it has not stored them.

    Args:
      folder: The run's folder.
      manifest: The run's description.
      test_logits: Its stored logits of the test split.
      cases: The missing case in which each test example is scored.
    """
    try:
        held_out = HeldOut.load(folder, manifest)
    except UserError as error:
        yield _without_coverage(error)
        return
    conformal = Conformal.fit(held_out)
    try:
        conformal.check(_COVERAGE)
    except UserError as error:
        yield _without_coverage(error)
    else:
        yield _coverage_table(held_out, conformal, test_logits, cases)
    if table := _setting_aside_table(held_out, conformal, test_logits, cases):
        yield table
    if figure := _collecting_figure(manifest, held_out, test_logits):
        yield figure


def _without_coverage(cause: UserError) -> ReportTable:
    """Returns a table without rows, which says why the coverage is not shown."""
    return ReportTable("coverage", _HOW_SURE, "The coverage is not shown.", [], [], 0, [str(cause)])


def _coverage_table(
    held_out: HeldOut, conformal: Conformal, test_logits: CaseLogits, cases: Int[np.ndarray, "N"]
) -> ReportTable:
    """Returns the table of the coverage and the size that are reached on test in each case."""
    task = held_out.task
    is_regression = task.kind == "regression"
    size_title = "Mean width" if is_regression else "Mean size"

    def cells(reached: coverage.Reached) -> list[str]:
        """Returns a coverage in per cent and a size as text."""
        if not reached.rows:
            return [wording.NO_VALUE, wording.NO_VALUE]
        size = f"{reached.size:.4g}" if is_regression else f"{reached.size:.2f}"
        return [f"{100 * reached.coverage:.1f}", size]

    titles = list(wording.case_titles(held_out.modalities).values())
    rows = []
    for case, found in coverage.by_case(held_out, conformal, test_logits, cases, _COVERAGE).items():
        (note,) = conformal.notes(np.array([case]), _COVERAGE)
        held_out_rows = "too few" if note else f"{conformal.by_case[case].rows:,}"
        counts = [held_out_rows, f"{found.masked.rows:,}"]
        rows.append([titles[case], *counts, *cells(found.masked), *cells(found.simulated)])
    header = ["Case", "Held-out rows", "Examples", "Coverage (%)", size_title]
    header += ["Simulated coverage (%)", f"Simulated {size_title.lower()}"]

    promises = {
        "regression": "an interval should hold the true value",
        "multi_label": "a set of labels should hold all the true ones",
    }
    promise = promises.get(task.kind, "a set of classes should hold the true one")
    sentences = [
        f"At a coverage of {_COVERAGE:.0%}, {promise} for that share of the test examples of each "
        "case. Each case is calibrated on its held-out rows, which the model was not fitted on.",
        "“Simulated” also counts every complete example, with the row's missing inputs hidden.",
        "By chance alone, the coverage of 100 examples is often 3 points off.",
    ]
    if any(row[1] == "too few" for row in rows):
        sentences.append("A case with too few held-out rows goes by the training labels alone.")
    unknown = np.count_nonzero(~is_known_answer(task, np.asarray(test_logits.index.labels)))
    if unknown:
        sentences.append(f"Examples whose answer is no class are left out: there are {unknown:,}.")
    return ReportTable("coverage", _HOW_SURE, " ".join(sentences), header, rows, label_columns=1)


def _setting_aside_table(
    held_out: HeldOut, conformal: Conformal, test_logits: CaseLogits, cases: Int[np.ndarray, "N"]
) -> ReportTable | None:
    """Returns the table of the test score without the least sure examples.

    A regression gets none if all its intervals are equally wide, or it has too few rows for any.
    """
    task = held_out.task
    labels = np.asarray(test_logits.index.labels)
    logits = adjust(test_logits.select(cases), cases, held_out.class_weights, held_out.calibration)
    predicted = objectives.decide(task, logits.for_decisions)
    if task.kind == "regression":
        is_one_width = len(np.unique(cases)) == 1 and conformal.scale.log_shift is None
        if is_one_width or conformal.highest_coverage < _COVERAGE:
            return None
        low, high = conformal.intervals(task, logits, cases, _COVERAGE).T
        sureness = (low - high).astype(np.float32)  # Rounded, so that equal widths tie.
        outcomes = np.abs(predicted - labels)
        metric = MetricFormat("mae")
        limit_title = "Widest interval kept"
        meaning = "The least sure are those with the widest intervals."
    else:
        sureness = coverage.confidences(task, logits)
        outcomes = (predicted == labels).reshape(len(labels), -1).all(axis=1)
        metric = MetricFormat("accuracy")
        limit_title = "Lowest confidence kept"
        meaning = "The confidence is the probability that the model gives to its prediction."
        if task.kind == "multi_label":
            meaning += " A prediction counts as right only if it has exactly the true labels."

    shuffled = np.random.default_rng(0).permutation(len(labels))  # Files come sorted by label.
    least_sure_first = shuffled[np.argsort(sureness[shuffled], kind="stable")]
    rows = []
    for share in _SHARES_SET_ASIDE:
        kept = least_sure_first[int(share * len(labels)) :]
        limit = f"{abs(sureness[kept[0]]):.3g}"
        rows.append([f"{share:.0%}", f"{len(kept):,}", limit, metric.number(outcomes[kept].mean())])
    header = ["Set aside", "Examples kept", limit_title, f"Test {metric.title}"]
    caption = f"The score of the rest, when the least sure test examples are set aside. {meaning}"
    return ReportTable("setting_aside", _HOW_SURE, caption, header, rows, label_columns=1)


def _collecting_figure(
    manifest: Manifest, held_out: HeldOut, test_logits: CaseLogits
) -> Figure | None:
    """Returns the figure of the test score along the share of rows completed, if any can be."""
    index = test_logits.index
    modalities = manifest.modalities
    rule = rule_of(manifest.settings, "test")
    rule = dataclasses.replace(rule, rate=rule.rate or _MISSING_RATE)
    masks = np.array(
        [
            missing.draw_cases(
                index, modalities, missing_type=rule.type, rate=rule.rate, seed=seed, split="test"
            )
            for seed in robustness.MASK_SEEDS
        ]
    )
    model = GainModel.fit(held_out)
    if (masks == index.cases).all() or not any(model.pooled):
        return None

    metric = MetricFormat(manifest.task.metric)
    curves = completion.curves(held_out, model, test_logits, masks)
    labels = {completion.BY_GAIN: "Most expected gain first", completion.AT_RANDOM: "At random"}
    per_cents = [100 * share for share in completion.SHARES]
    series = [
        Series(label, per_cents, metric.scale * curves[order].mean(axis=1))
        for order, label in labels.items()
    ]
    panel = Panel("", "Incomplete examples completed (%)", f"Test {metric.title}", series)
    caption = (
        f"{wording.missing_rule_sentence(rule, modalities)} The lines show the test score as they "
        "get their inputs back, in the order of the gain that the model expects and at random. "
        f"Each is the mean over {len(masks)} random choices of those examples. If the run is "
        "calibrated, so are these scores."
    )
    return Figure("collecting", "What to collect", caption, [panel])


def labels_to_check(folder: RunFolder) -> ReportTable:
    """Returns the first rows of a run's file of doubted labels, with a link to the file."""
    text = (folder.path / LABELS_TO_CHECK).read_bytes().decode("utf-8-sig", errors="replace")
    records = csv.reader(io.StringIO(text, newline=""))
    header = next(records, [])
    rows = list(itertools.islice(records, _SHOWN_LABELS))
    caption = (
        "These are the training examples whose labels the model doubts most. Each was predicted by "
        "a model that was fitted without it."
    )
    return ReportTable(
        "labels_to_check",
        "Labels to check",
        caption,
        header,
        rows,
        len(header),
        link=LABELS_TO_CHECK,
    )
