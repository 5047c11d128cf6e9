"""Makes the tables of a sweep's report that follow the table of its main scores."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mmprompt_jax.experiments import grid
from mmprompt_jax.reporting import bootstrap, captions, paper, standouts, wording
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.baselines import Comparison
from mmprompt_jax.reporting.report_table import Emphasis, ReportTable
from mmprompt_jax.reporting.results import FinishedCell, SeedGroup, UnfinishedCell
from mmprompt_jax.reporting.wording import NO_VALUE, MetricFormat
from mmprompt_jax.runs import calibration

# Their values are long and speak for themselves, which suits a heading between a table's rows.
_SECTION_AXES = ("data.name", "data.path", "backbone.name", "backbone.text", "backbone.image")


def against_baseline(
    groups: Sequence[SeedGroup], comparisons: Sequence[Comparison], names: AxisNames
) -> ReportTable:
    """Returns the table of each group's test score minus its baseline's, with a 95% interval."""
    axes = list(groups[0].coordinates)
    rows = []
    emphases = {}
    for number, comparison in enumerate(comparisons):
        group, _, difference = comparison
        mean = group.metric.number(difference.mean, signed=True)
        interval = group.metric.interval(difference.low, difference.high, signed=True)
        numbers = [str(difference.seeds), mean, interval]
        baseline_title = standouts.baseline_title(comparison, names)
        rows.append([*names.values(group, axes), *numbers, baseline_title])
        if mark := standouts.mark(comparison):
            emphases[number, len(axes) + 1] = Emphasis(mark=mark)

    sentences = [
        "“Difference” is the row's test score minus its baseline's, at the same seeds.",
        captions.metrics(groups, names),
        *captions.folds(groups),
        f"The interval is from a paired bootstrap, with {bootstrap.RESAMPLES:,} resamples of both "
        "the test examples and the seeds. If it includes 0, these runs do not show a difference.",
        *standouts.mark_sentences(comparisons, "its baseline"),
    ]
    note = (
        "With few seeds the interval understates how much training varies, and it is not "
        "corrected for the number of comparisons. The flag --against chooses another baseline."
    )
    return ReportTable(
        "against_baseline",
        "Against the baseline",
        " ".join(sentences),
        [*map(names.title, axes), "Number of seeds", "Difference", "95% interval", "Baseline"],
        rows,
        label_columns=len(axes),
        notes=[note],
        emphases=emphases,
        section_columns=section_columns(axes),
    )


def published(groups: Sequence[SeedGroup], names: AxisNames) -> ReportTable:
    """Returns the table of test scores beside those published for later methods, if any apply."""
    axes = list(groups[0].coordinates)
    rows = []
    for group in groups:
        if not (group.finished and group.tested):
            continue
        for metric_name, published_score, source in paper.later_scores(group.settings):
            metric = MetricFormat(metric_name)
            by_seed = [cell.summary["metrics"]["all"].get(metric_name) for cell in group.finished]
            numbers = [
                metric.mean_and_deviation(np.array(by_seed, float)),
                metric.number(published_score),
            ]
            rows.append([*names.values(group, axes), source, metric.title, *numbers])
    return ReportTable(
        "published",
        "Published scores",
        paper.LATER_SCORES_NOTE,
        [*map(names.title, axes), "Source", "Metric", "Here", "Published"],
        rows,
        label_columns=len(axes) + 2,
        notes=["docs/methods.md lists where this code departs from the authors'."],
        section_columns=section_columns(axes),
    )


def cases(groups: Sequence[SeedGroup], names: AxisNames) -> ReportTable:
    """Returns the table of each group's validation score, scores by missing case, size and time."""
    axes = list(groups[0].coordinates)
    finished = [group for group in groups if group.finished]
    # Each of these columns has a heading, a split, and each group's scores by seed if it has any.
    score_columns = [("Validation", "val", list(map(_validation_scores, finished)))]
    for case, title in _case_titles(finished).items():
        score_columns.append((title, "test", [_case_scores(group, case) for group in finished]))

    header = [*map(names.title, axes)]
    rows = [names.values(group, axes) for group in finished]
    emphases = {}
    for heading, split, column in score_columns:
        for number in standouts.best(finished, column, split):
            emphases[number, len(header)] = Emphasis(bold=True)
        for row, group, by_seed in zip(rows, finished, column, strict=True):
            text = "" if by_seed is None else group.metric.mean_and_deviation(by_seed)
            row.append(marked_if_untested(text, group) if text and split == "test" else text)
        header.append(heading)

    sentences = [
        captions.metrics(groups, names),
        *captions.folds(groups),
        captions.seeds(groups),
        "“Validation” is the best checkpoint's score on that split. The next columns score all "
        "the test examples, and then those of each case.",
        wording.CASE_NOTE,
    ]
    if emphases:
        sentences.append("Bold is a column's best among the rows with the same data and masks.")
    if any("calibrated" in cell.summary for group in finished for cell in group.finished):
        header.append("Calibrated")
        sentences.append(wording.CALIBRATED_NOTE)
        for row, group in zip(rows, finished, strict=True):
            row.append(_calibrated_score(group))
    header += ["Trained parameters", "Methods' share", "Minutes"]
    sentences.append(
        "“Methods' share” is the part of all parameters that prompts and other methods add. "
        "“Minutes” is a run's median time in training, without start-up and scoring."
    )
    for row, group in zip(rows, finished, strict=True):
        row += _size_and_time(group)
    return ReportTable(
        "cases",
        "Cases and parameters",
        " ".join(sentences),
        header,
        rows,
        label_columns=len(axes),
        notes=["Choose among settings by the validation score."],
        emphases=emphases,
        section_columns=section_columns(axes),
    )


def unfinished(cells: Sequence[FinishedCell | UnfinishedCell]) -> ReportTable:
    """Returns the table of the cells that have no usable results, each with the reason."""
    rows = [
        [grid.describe(entry.cell.axes), entry.state, entry.cause]
        for entry in cells
        if isinstance(entry, UnfinishedCell)
    ]
    caption = (
        "A cell is one combination of settings and seed. These have no usable results, so the "
        "scores leave them out."
    )
    header = ["Cell", "State", "Cause"]
    notes = ["Repeat the sweep command to finish them."]
    return ReportTable("unfinished", "Unfinished cells", caption, header, rows, len(header), notes)


def method_share(cell: FinishedCell) -> str:
    """Returns the share of the parameters that a cell's methods add, in per cent, or a dash."""
    return f"{100 * cell.method_share:.2g}%" if cell.method_share else NO_VALUE


def section_columns(axes: Sequence[str]) -> list[int]:
    """Returns the columns of the axes that choose data or backbones, if any other axis is left."""
    columns = [number for number, axis in enumerate(axes) if axis in _SECTION_AXES]
    return columns if len(columns) < len(axes) else []


def marked_if_untested(text: str, group: SeedGroup) -> str:
    """Returns a score's text, marked if it is from validation because the group has no test."""
    return text if group.tested else f"{text} (validation)"


def _case_titles(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Returns the titles of "all" and of the cases in which any of these groups has examples."""
    titles = {"all": "All"}
    occurring = {"all"}
    for group in groups:
        for cell in group.finished:
            titles |= wording.headline_cases(cell.summary["scores"], cell.manifest.modalities)
            occurring |= {case for case, count in cell.summary["counts"].items() if count}
    return {case: title for case, title in titles.items() if case in occurring}


def _validation_scores(group: SeedGroup) -> Float[np.ndarray, "seeds"] | None:
    """Returns the validation score of each of a group's best checkpoints."""
    return np.array([cell.results_json["val"]["all"] for cell in group.finished], float)


def _case_scores(group: SeedGroup, case: str) -> Float[np.ndarray, "seeds"] | None:
    """Returns a group's scores in one missing case, or None if its data has no such case."""
    has_case = all(case in cell.summary["scores"] for cell in group.finished)
    return group.scores(case) if has_case else None


def _size_and_time(group: SeedGroup) -> list[str]:
    """Returns a group's number of trained parameters, its methods' share and its minutes."""
    first = group.finished[0]
    trained_parameters = first.results_json["parameters"]["trainable"]
    minutes = np.median([cell.results_json["train_seconds"] for cell in group.finished]) / 60
    return [f"{trained_parameters:,}", method_share(first), f"{minutes:.1f}"]


def _calibrated_score(group: SeedGroup) -> str:
    """Returns a group's score after calibration as text."""
    metric = MetricFormat(calibration.task_for_decisions(group.finished[0].manifest.task).metric)
    by_seed = np.array([cell.calibrated_score for cell in group.finished], float)
    return marked_if_untested(metric.mean_and_deviation(by_seed), group)
