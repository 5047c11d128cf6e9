"""Makes the figures of a sweep's report: the scores along its axes, and its models' robustness."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mmprompt_jax.evaluation import robustness
from mmprompt_jax.experiments.grid import Layout, keys_of
from mmprompt_jax.reporting import captions, paper, sweep_tables, wording
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.figures import Figure, Panel, Series, SeriesForm
from mmprompt_jax.reporting.results import AUTOMATIC, DATA_AXES, FinishedCell, SeedGroup
from mmprompt_jax.reporting.wording import METHOD

# A robustness figure with more lines than the first is split up. If that leaves more lines or
# more figures than the other two, nobody could read them, and none is drawn.
_FEW_LINES = 7
_MOST_LINES = 10
_MOST_FIGURES = 9

_RATE_TICKS = {rate: f"{rate:.0%}" for rate in robustness.RATES[::2]}
_LOG_SCALE_RATIO = 16  # An x axis is logarithmic if its ends are this many times apart.
_DOTS_WIDTH = 0.6  # The part of the gap between two ticks that the dots at one tick spread over.

_MaskCache = dict[object, robustness.Masks]  # By the data that the masks were drawn for.


def scores(groups: Sequence[SeedGroup], layout: Layout, names: AxisNames) -> Figure:
    """Returns the figure of the main scores.

    One axis of the grid, a numeric one if possible, runs along x. The method, or else another
    axis, gives the lines. Each point on the remaining axes gets a panel.
    """
    axes = [axis for axis in groups[0].coordinates if axis not in DATA_AXES]
    numeric_axes = _numeric_axes(groups, axes)
    x_axis = layout.x if layout.x in axes else [*numeric_axes, *axes][0]
    if not (layout.x or numeric_axes) and len(_every_method(groups)) > _FEW_LINES:
        x_axis = METHOD  # So many methods are easier to find along an axis than in a legend.
    line_axes = _method_first(axis for axis in axes if axis != x_axis)[:1]
    if x_axis == METHOD:  # The methods' colours leave none for a second axis.
        line_axes = []
    panel_axes = [axis for axis in groups[0].coordinates if axis not in (x_axis, *line_axes)]

    finished = [group for group in groups if group.finished]
    on_x_axis = [group for group in finished if group.coordinates[x_axis] is not None]
    panels = []
    for values in dict.fromkeys(group.at(panel_axes) for group in on_x_axis or finished):
        point = dict(zip(panel_axes, values, strict=True))
        members = [group for group in finished if _belongs_at(point, group)]
        is_numeric = x_axis in numeric_axes
        panels.append(_score_panel(point, members, x_axis, line_axes, is_numeric, names))

    caption = " ".join(
        [
            *captions.method(groups, names),
            *captions.folds(groups),
            captions.seeds(finished, "and a band or a bar shows one standard deviation each way"),
            captions.hidden_inputs([group.settings for group in groups], names.modalities),
            *captions.use_of_hidden_inputs(groups, names),
        ]
    )
    every_series = [series for panel in panels for series in panel.series]
    if any(series.form == "level" for series in every_series):
        caption += " A dashed line is a model to which the setting on the x axis does not apply."
    if any(series.from_paper for series in every_series):
        caption += f" {paper.CREDIT}"
    same_data = not any(axis in DATA_AXES for axis in panel_axes)
    title = layout.title or "Scores"
    return Figure("scores", title, caption, panels, same_data, _every_method(groups))


def robustness_curves(groups: Sequence[SeedGroup], names: AxisNames) -> list[Figure]:
    """Returns figures of each trained model's test score at every missing type and rate.

    A few models share one figure for each dataset. With more, a figure compares only the methods,
    at one value of the other settings. A sweep with too many even for that gets no figure.
    """
    # Groups that differ only in the test's missing rule are the same trained model.
    axes = [axis for axis in groups[0].coordinates if not axis.startswith("missing.test.")]
    models = {group.at(axes): group for group in groups if group.finished and group.tested}.values()
    figure_axes = [axis for axis in axes if axis in DATA_AXES]
    if METHOD in axes and any(len(part) > _FEW_LINES for part in _partition(models, figure_axes)):
        figure_axes = [
            axis
            for axis in axes
            if axis != METHOD and not wording.is_of_section(axis, groups[0].settings)
        ]
    models_by_figure = _partition(models, figure_axes)
    if len(models_by_figure) > _MOST_FIGURES:
        return []
    if any(len(members) > _MOST_LINES for members in models_by_figure):
        return []

    caption = " ".join(
        [
            "The test score of each trained model as inputs are hidden from more and more "
            f"examples, averaged over {len(robustness.MASK_SEEDS)} random choices of those "
            "examples.",
            wording.CURVE_MASKS_NOTE,
            *captions.folds(groups),
            captions.seeds(groups, "and a band shows one standard deviation each way"),
        ]
    )
    line_axes = [axis for axis in axes if axis not in figure_axes]
    mask_cache: _MaskCache = {}
    figures = []
    for number, members in enumerate(models_by_figure, 1):
        name = f"robustness_{number}" if len(models_by_figure) > 1 else "robustness"
        title = "Robustness"
        if figure_axes:
            title += f" ({_label(members[0], figure_axes, names, as_trained=True)})"
        panels = _robustness_panels(members, line_axes, mask_cache, names)
        figures.append(
            Figure(name, title, caption, panels, share_y=True, every_method=_every_method(groups))
        )
    return figures


def robustness_panel(
    metric: wording.MetricFormat,
    modalities: tuple[str, ...],
    missing_type: str,
    series: Sequence[Series],
) -> Panel:
    """Returns the panel of test scores along the missing rate, for one missing type."""
    title = f"Missing {wording.missing_inputs(missing_type, modalities)}"
    return Panel(title, "Missing rate in testing", f"Test {metric.title}", series, _RATE_TICKS)


def _robustness_panels(
    models: Sequence[SeedGroup], line_axes: Sequence[str], mask_cache: _MaskCache, names: AxisNames
) -> list[Panel]:
    """Returns a panel for each missing type, with a line for each of these models."""
    series_by_type: dict[str, list[Series]] = {}
    for model in models:
        label = _label(model, line_axes, names, as_trained=True)
        method = wording.method_of(model.settings)
        curves_by_seed = [_curves(cell, mask_cache) for cell in model.finished]
        for missing_type in curves_by_seed[0]:
            by_seed = np.array([curves[missing_type].mean(1) for curves in curves_by_seed])
            mean, band = _mean_and_band(list(model.metric.scale * by_seed.T))
            series = Series(label, robustness.RATES, mean, band, method=method)
            series_by_type.setdefault(missing_type, []).append(series)
    modalities = models[0].finished[0].manifest.modalities
    x_label = names.title("missing.test.rate")
    panels = []
    for missing_type, lines in series_by_type.items():
        panel = robustness_panel(models[0].metric, modalities, missing_type, lines)
        panels.append(dataclasses.replace(panel, x_label=x_label, y_label=_score_label(models)))
    return panels


def _curves(cell: FinishedCell, mask_cache: _MaskCache) -> robustness.Curves:
    """Returns a cell's robustness curves. The masks are drawn once for each dataset."""
    manifest = cell.manifest
    logits = cell.logits()
    data = manifest.data_fingerprint, manifest.modalities
    if data not in mask_cache:
        mask_cache[data] = robustness.draw_masks(
            logits.index, manifest.modalities, "test", logits.leave_one_out
        )
    return robustness.curves(manifest.task, logits, mask_cache[data])


def _score_panel(
    point: Mapping[str, Any],
    groups: Sequence[SeedGroup],
    x_axis: str,
    line_axes: Sequence[str],
    is_numeric: bool,
    names: AxisNames,
) -> Panel:
    """Returns the panel of scores at one point of the other axes, with its labels and ticks."""
    on_x_axis = [group for group in groups if group.coordinates[x_axis] is not None]
    x_values = list(dict.fromkeys(group.coordinates[x_axis] for group in on_x_axis))
    positions = {value: value if is_numeric else index for index, value in enumerate(x_values)}
    series = _panel_series(groups, x_axis, line_axes, positions, is_numeric, names)

    title = names.point(point)
    x_label = names.title(x_axis)
    y_label = _score_label(groups)
    if wording.is_missing_rate(x_axis):
        return Panel(title, x_label, y_label, series, _RATE_TICKS)

    ticks = {positions[value]: names.value(x_axis, value) for value in x_values}
    if is_numeric and wording.is_of_section(x_axis, groups[0].settings):
        # As in the paper's Figure 7, a setting that changes a method's size also shows that size.
        cell_by_value = {
            group.coordinates[x_axis]: group.finished[0]
            for group in on_x_axis
            if group.finished[0].method_share
        }
        if len({cell.method_share for cell in cell_by_value.values()}) > 1:
            for value, cell in cell_by_value.items():
                ticks[value] += f"\n{sweep_tables.method_share(cell)}"
            x_label += ", and the methods' share of all parameters"
    logarithmic = (
        is_numeric and bool(x_values) and 0 < _LOG_SCALE_RATIO * min(x_values) <= max(x_values)
    )
    return Panel(title, x_label, y_label, series, ticks, logarithmic)


def _panel_series(
    groups: Sequence[SeedGroup],
    x_axis: str,
    line_axes: Sequence[str],
    positions: Mapping[Any, float],
    is_numeric: bool,
    names: AxisNames,
) -> list[Series]:
    """Returns a panel's series: lines along a numeric x axis, and dots along any other.

    `positions` says where each value of the x axis lies. A group that has no value on it, as a
    baseline has no prompt length, is drawn as a horizontal line.
    """
    on_x_axis = [group for group in groups if group.coordinates[x_axis] is not None]
    on_x_axis_by_line = _partition(on_x_axis, [METHOD] if x_axis == METHOD else line_axes)
    form: SeriesForm = "line" if is_numeric else "dots"
    series = []
    for number, members in enumerate(on_x_axis_by_line):
        members.sort(key=lambda group: positions[group.coordinates[x_axis]])
        offset = 0.0
        if form == "dots" and line_axes:  # The dots of several series stand side by side.
            count = len(on_x_axis_by_line)
            offset = (number - (count - 1) / 2) * _DOTS_WIDTH / count
        x = [positions[group.coordinates[x_axis]] + offset for group in members]
        label = _label(members[0], line_axes, names)
        series += _measured_and_published(label, members, x, form, x_axis)
    for group in groups:
        if group.coordinates[x_axis] is None:
            label = _label(group, [], names)
            series += _measured_and_published(label, [group], [0], "level", x_axis)
    return series


def _measured_and_published(
    label: str, groups: Sequence[SeedGroup], x: Sequence[float], form: SeriesForm, x_axis: str
) -> list[Series]:
    """Returns the series of these groups' scores at `x`, and then the paper's if it has any."""
    mean, band = _mean_and_band([group.metric.scale * group.scores() for group in groups])
    measured = Series(label, x, mean, band, form, method=wording.method_of(groups[0].settings))
    published = {}
    for position, group in zip(x, groups, strict=True):
        score = paper.score(group.settings, prefer_plots=x_axis == "missing.rate")
        if score and group.tested:
            published[position] = 100 * score
    if not published:
        return [measured]
    y = np.array(list(published.values()))
    return [
        measured,
        dataclasses.replace(measured, x=list(published), y=y, band=None, from_paper=True),
    ]


def _numeric_axes(groups: Sequence[SeedGroup], axes: Sequence[str]) -> list[str]:
    """Returns the axes on which the groups have at least two different numbers, and no text.

    The test's missing rate comes first, and then the axes with the most numbers.
    """
    lengths = {}
    for axis in axes:
        values = [group.coordinates[axis] for group in groups]
        numbers = {value for value in values if type(value) in (int, float)}
        lengths[axis] = 0 if AUTOMATIC in values else len(numbers)
    numeric = [axis for axis in axes if lengths[axis] > 1]
    return sorted(numeric, key=lambda axis: (axis != "missing.test.rate", -lengths[axis]))


def _belongs_at(point: Mapping[str, Any], group: SeedGroup) -> bool:
    """Returns whether a group belongs in the panel at this point.

    A baseline has no prompt length, for example, and so belongs in the panel of every length.
    """
    return all(group.coordinates[axis] in (None, value) for axis, value in point.items())


def _partition(groups: Iterable[SeedGroup], axes: Sequence[str]) -> list[list[SeedGroup]]:
    """Splits the groups into lists of those that agree on these axes."""
    parts: dict[tuple[Any, ...], list[SeedGroup]] = {}
    for group in groups:
        parts.setdefault(group.at(axes), []).append(group)
    return list(parts.values())


def _score_label(groups: Sequence[SeedGroup]) -> str:
    """Returns the label of a y axis with these groups' scores, such as "Test accuracy (%)"."""
    split = "Test" if all(group.tested for group in groups) else "Validation"
    return f"{'Cross-validated' if groups[0].folds else split} {groups[0].metric.title}"


def _every_method(groups: Sequence[SeedGroup]) -> list[str]:
    """Returns the titles of the sweep's methods in the grid's order, finished or not."""
    return list(dict.fromkeys(wording.method_of(group.settings) for group in groups))


def _method_first(axes: Iterable[str]) -> list[str]:
    """Returns the axes in their order, but with that of the method at the front."""
    return sorted(axes, key=lambda axis: axis != METHOD)


def _label(
    group: SeedGroup, axes: Sequence[str], names: AxisNames, as_trained: bool = False
) -> str:
    """Returns a title of the group's values on these axes, or else of its method.

    With `as_trained`, an axis such as `missing.rate` is called that of training. That is for the
    robustness curves, along which the test's rule varies.
    """
    point = {}
    for axis in _method_first(axes):
        name = keys_of(axis)[0] if as_trained else axis
        point[name] = group.coordinates[axis]
    return names.point(point) or names.value(METHOD, wording.method_of(group.settings))


def _mean_and_band(
    points: Sequence[Float[np.ndarray, "seeds"]],
) -> tuple[Float[np.ndarray, "points"], Float[np.ndarray, "2 points"]]:
    """Returns each point's mean over seeds, and that mean less and plus a standard deviation."""
    mean = np.array([by_seed.mean() for by_seed in points])
    deviation = np.array([by_seed.std(ddof=1) if len(by_seed) > 1 else 0 for by_seed in points])
    return mean, np.array([mean - deviation, mean + deviation])
