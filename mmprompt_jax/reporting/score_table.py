"""Makes the table of a sweep's main scores, in the form of the paper's Table 1."""

from collections.abc import Sequence
from typing import Any

from data_pipelines import missing
from mmprompt_jax.experiments import grid
from mmprompt_jax.reporting import captions, paper, standouts, sweep_tables, wording
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.baselines import Comparison
from mmprompt_jax.reporting.report_table import Emphasis, ReportTable
from mmprompt_jax.reporting.results import DATA_AXES, SeedGroup
from mmprompt_jax.reporting.wording import METHOD, METHOD_AXES, NO_VALUE
from mmprompt_jax.runs.masks import rule_of

_MOST_SCORE_COLUMNS = 4
_MOST_NAMED_BASELINES = 2
_INTERVAL = "95% interval"


def scores(
    groups: Sequence[SeedGroup],
    comparisons: Sequence[Comparison],
    layout: grid.Layout,
    names: AxisNames,
) -> ReportTable:
    """Returns the table of main scores, with the best in bold and significant gaps marked.

    One axis, usually the method, may run across the columns. All the others run down the rows. A
    column whose settings are the paper's is followed by the paper's scores, and a cross-validated
    one by its intervals.
    """
    column_axes = _column_axes(groups, layout)
    row_axes = [axis for axis in groups[0].coordinates if axis not in column_axes]
    # Each row has its groups by their place on the axis of the columns.
    groups_by_row: dict[tuple[Any, ...], dict[tuple[Any, ...], SeedGroup]] = {}
    for group in groups:
        groups_by_row.setdefault(group.at(row_axes), {})[group.at(column_axes)] = group
    row_groups = list(groups_by_row.values())

    # As in the paper, the shares that keep each input stand in for a rate that is not shown.
    shows_kept = "missing.type" in row_axes and not any(map(wording.is_missing_rate, row_axes))
    kept_headings = [_kept_heading(groups)] if shows_kept else []
    header = [*map(names.title, row_axes), *kept_headings, "Metric"]
    rows = [_row_labels(list(row.values()), row_axes, shows_kept, names) for row in row_groups]
    label_columns = len(header)

    emphasis_by_point = _emphasis_by_point(groups, comparisons)
    emphases = {}
    for place in dict.fromkeys(group.at(column_axes) for group in groups):
        column = [row.get(place) for row in row_groups]
        for number, (row, member) in enumerate(zip(rows, column, strict=True)):
            row.append(_main_score(member))
            if member and (emphasis := emphasis_by_point.get(_point(member))):
                emphases[number, len(header)] = emphasis
        heading = names.point(dict(zip(column_axes, place, strict=True))) or NO_VALUE
        header.append(heading if column_axes else "Score")
        for further_heading, text_of in (_INTERVAL, _interval), ("Paper", _paper_score):
            if any(texts := list(map(text_of, column))):
                header.append(further_heading)
                for row, text in zip(rows, texts, strict=True):
                    row.append(text)

    sentences = _caption_sentences(groups, names)
    for heading in kept_headings:
        sentences.append(f"“{heading}” is the share of them that keep each input.")
    if any(emphasis.bold for emphasis in emphases.values()):
        sentences.append("Bold is the best score on the same data and masks.")
    sentences += standouts.mark_sentences(comparisons, _baseline_phrase(comparisons, names))
    if any(map(_paper_score, groups)):
        sentences.append(paper.CREDIT)
    caveats = [caveat for group in groups for cell in group.finished for caveat in cell.caveats]
    metric_column = [label_columns - 1] if row_axes else []
    return ReportTable(
        "scores",
        layout.title or "Scores",
        " ".join(sentences),
        header,
        rows,
        label_columns,
        notes=list(dict.fromkeys(caveats)),
        emphases=emphases,
        section_columns=sweep_tables.section_columns(row_axes) + metric_column,
    )


def _caption_sentences(groups: Sequence[SeedGroup], names: AxisNames) -> list[str]:
    """Returns the sentences on the method, the split, the seeds and the hidden inputs."""
    split = "Scores are on the test split"
    if not all(group.tested for group in groups):
        split += ", unless marked “(validation)”"
    sentences = captions.method(groups, names) + (captions.folds(groups) or [f"{split}."])
    sentences.append(captions.seeds(groups))
    if any(group.folds for group in groups):
        sentences.append(
            f"The {_INTERVAL} is from a bootstrap of the rows and the seeds, without training anew."
        )
    cell_settings = [group.settings for group in groups]
    sentences.append(captions.hidden_inputs(cell_settings, names.modalities))
    return sentences + captions.use_of_hidden_inputs(groups, names)


def _baseline_phrase(comparisons: Sequence[Comparison], names: AxisNames) -> str:
    """Returns "its baseline", followed by the baselines' titles if they are few."""
    titles = [f"“{standouts.baseline_title(comparison, names)}”" for comparison in comparisons]
    if 0 < len(set(titles)) <= _MOST_NAMED_BASELINES:
        return f"its baseline ({wording.listed(titles, 'or')})"
    return "its baseline"


def _point(group: SeedGroup) -> tuple[Any, ...]:
    """Returns a group's values on all axes, which no other group of its sweep has."""
    return group.at(group.coordinates)


def _emphasis_by_point(
    groups: Sequence[SeedGroup], comparisons: Sequence[Comparison]
) -> dict[tuple[Any, ...], Emphasis]:
    """Returns the emphasis of each group that has the best score or differs from its baseline."""
    marks = {_point(comparison.group): standouts.mark(comparison) for comparison in comparisons}
    finished = [group for group in groups if group.finished]
    best = standouts.best(finished, [group.scores() for group in finished])
    emphases = {}
    for number, group in enumerate(finished):
        emphasis = Emphasis(bold=number in best, mark=marks.get(_point(group), ""))
        if emphasis != Emphasis():
            emphases[_point(group)] = emphasis
    return emphases


def _column_axes(groups: Sequence[SeedGroup], layout: grid.Layout) -> list[str]:
    """Returns the axis to run across the table, if any: the layout's, or the first that fits."""
    axes = list(groups[0].coordinates)
    requested = METHOD if layout.columns in METHOD_AXES else layout.columns
    if requested in axes:
        return [requested]
    if any(group.folds for group in groups):  # Their intervals take up the width.
        return []
    for axis in (METHOD, *axes):
        if axis in axes and _fits_across(groups, axis):
            return [axis]
    return []


def _fits_across(groups: Sequence[SeedGroup], axis: str) -> bool:
    """Returns whether an axis would give a few comparable columns, with no empty cell."""
    row_axes = [other for other in groups[0].coordinates if other != axis]
    if not row_axes or axis.startswith(("data.", *DATA_AXES)):
        return False
    column_count = len({group.coordinates[axis] for group in groups})
    row_count = len({group.at(row_axes) for group in groups})
    return column_count <= _MOST_SCORE_COLUMNS and column_count * row_count == len(groups)


def _row_labels(
    row: Sequence[SeedGroup], row_axes: Sequence[str], shows_kept: bool, names: AxisNames
) -> list[str]:
    """Returns the texts that stand before a row's scores, of which the metric is the last."""
    labels = names.values(row[0], row_axes)
    finished_groups = [group for group in row if group.finished]
    if shows_kept:
        kept = {_kept_shares(group) for group in finished_groups}
        labels.append(kept.pop() if len(kept) == 1 else NO_VALUE)
    metric_titles = dict.fromkeys(group.metric.title for group in finished_groups)
    return [*labels, ", ".join(metric_titles) or NO_VALUE]


def _kept_heading(groups: Sequence[SeedGroup]) -> str:
    """Returns the heading of the column of `_kept_shares`, such as "Image / text kept"."""
    names: list[str] = []
    for group in groups:
        if group.finished:
            names += reversed(group.finished[0].manifest.modalities)  # The paper's order.
    return f"{' / '.join(dict.fromkeys(names))} kept".strip().capitalize()


def _kept_shares(group: SeedGroup) -> str:
    """Returns the share of test examples that keep each input, as in the paper's "100% / 30%"."""
    rule = rule_of(group.settings, "test")
    modalities = group.finished[0].manifest.modalities
    absent_by_case = [
        missing.absent_in(case, modalities) for case in missing.cases_of_type(rule.type, modalities)
    ]
    shares = []
    for name in reversed(modalities):
        lacking = sum(name in absent for absent in absent_by_case) / max(len(absent_by_case), 1)
        shares.append(f"{100 * (1 - rule.rate * lacking):.4g}%")
    return " / ".join(shares)


def _main_score(group: SeedGroup | None) -> str:
    """Returns a group's score on all examples as text, with a note if some seeds are unfinished."""
    if group is None:
        return ""
    if not group.finished:
        return NO_VALUE
    text = sweep_tables.marked_if_untested(group.metric.mean_and_deviation(group.scores()), group)
    if len(group.finished) < group.seeds:
        text += f" ({len(group.finished)} of {group.seeds} seeds)"
    return text


def _interval(group: SeedGroup | None) -> str:
    """Returns the interval of a cross-validated group's score as text, or else ""."""
    if group is None or group.interval is None:
        return ""
    return group.metric.interval(group.interval.low, group.interval.high)


def _paper_score(group: SeedGroup | None) -> str:
    """Returns the paper's score for a tested group's settings in per cent, or "" if it has none."""
    score = paper.score(group.settings) if group and group.tested else None
    return "" if score is None else f"{100 * score:.2f}"
