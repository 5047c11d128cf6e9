"""Expands a config file and the command line's axes into the cells of a grid.

An axis is a config key that the grid varies, and a cell is one combination of values on the axes.
"""

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, files, schema, to_settings
from mmprompt_jax.config.keys import CommandLineText

Values = Mapping[str, Any]  # By dotted key, or by axis.

# Cross-validation makes an axis of the fold that is held out, whose scores a report pools.
FOLD = "data.fold"
_FOLD_COUNT = "data.folds"

# These two axes each set a key of the training, validation and test splits together.
JOINT_AXES = {
    "missing.type": ("missing.train.type", "missing.val.type", "missing.test.type"),
    "missing.rate": ("missing.train.rate", "missing.val.rate", "missing.test.rate"),
}


class Add(Protocol):
    """Is the type of the function that a config's `sweep(config, add)` calls for each cell."""

    def __call__(self, axes: Values, defaults: Values = ..., derived: Values = ...) -> None:
        """Adds a cell to the grid.

        Args:
          axes: The values that set the cell apart, and that name it in folders and reports.
          defaults: Further values for this cell, which the user's overrides may replace.
          derived: Further values, which win over the user's overrides because they were computed
            from them. An example is a dataset's subfolder of the `data.path` that the user gave.
        """


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says how the report shows a grid, as a config's `LAYOUT`. What is left empty is inferred."""

    title: str = ""  # The heading of the table and the figure of scores.
    x: str = ""  # The axis that runs along the figure.
    columns: str = ""  # The axis that runs across the table.
    # The values of the baseline cell. By default the baseline is the one with the fewest methods.
    against: Values = dataclasses.field(default_factory=dict)
    # Renames methods, axes and values, as in {"No prompts": "Baseline"} or {"lora.rank": "Rank"}.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Cell:
    """Holds one point of a grid: its value on each axis, and all the settings that follow."""

    axes: Values  # The seed is always among them, as the last. Any fold comes just before it.
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Grid:
    """Holds the cells of a sweep, and the layout of its report."""

    cells: Sequence[Cell]
    layout: Layout


class _DeclaredCell(NamedTuple):
    """Holds the arguments of one call of `add`."""

    axes: dict[str, Any]
    defaults: Values
    derived: Values


_SweepFunction = Callable[[ConfigDict, Add], None]


def keys_of(axis: str) -> tuple[str, ...]:
    """Returns the config keys that an axis sets.

    Most axes are one key. A joint axis, such as `missing.rate`, sets a key for each of the splits.
    """
    return JOINT_AXES.get(axis, (axis,))


def parse_axis(text: str) -> list[CommandLineText]:
    """Splits the text of a `--sweep.KEY` flag at its commas, into values yet to be parsed."""
    return [CommandLineText(word.strip()) for word in text.split(",")]


def describe(axes: Values) -> str:
    """Returns values by axis as text, such as "prompt.kind=input seed=0"."""
    return " ".join(f"{axis}={value}" for axis, value in axes.items())


def expand(
    config: str | os.PathLike[str] | ConfigDict,
    overrides: Values | None = None,
    axes: Mapping[str, Sequence[Any]] | None = None,
    folds: int | None = None,
) -> Grid:
    """Returns every cell of the config's own grid, if it has one, at every point of `axes`.

    Args:
      config: A config file, a shipped config's name, or a ConfigDict, which declares no grid.
      overrides: Values for every cell. One for an axis of the config's grid selects its cells.
      axes: The values to try on each further axis.
      folds: The number of folds of a cross-validation, which is short for overriding `data.folds`.
        A cell that has this setting is repeated for each fold.

    Raises:
      UserError: If there is nothing to sweep, or any cell's settings are not allowed.
    """
    if isinstance(config, ConfigDict):
        base = config
        definitions = {}
    else:
        base = files.load_config(config)
        definitions = files.run_config_file(config)
    overrides = _checked(overrides or {}, base)
    axes = axes or {}
    _check_axes(axes, overrides)
    if folds is not None:
        overrides[_FOLD_COUNT] = _checked_fold_count(folds, base, [*overrides, *axes])
    if not (axes or "sweep" in definitions or overrides.get(_FOLD_COUNT, base.data.folds)):
        raise UserError(
            "There is nothing to sweep. Give --sweep.KEY=V1,V2, --seeds=0,1,2 or --folds=5, or "
            "define sweep(config, add) in the config."
        )

    sweep_function = definitions.get("sweep", _add_single_cell)
    cell_by_axes: dict[frozenset[tuple[str, Any]], Cell] = {}
    for combination in itertools.product(*axes.values()):
        point = _checked(dict(zip(axes, combination, strict=True)), base)
        for cell in _cells_at(point, base, sweep_function, overrides):
            earlier = cell_by_axes.setdefault(frozenset(cell.axes.items()), cell)
            if earlier != cell:
                raise UserError(
                    f"The grid has two different cells at {describe(cell.axes)}. "
                    "Make what sets them apart an axis."
                )
    cells = _repeats_together(list(cell_by_axes.values()))
    layout = definitions.get("LAYOUT", Layout())
    if not isinstance(layout, Layout):
        raise UserError("The config's LAYOUT must be a mmprompt_jax.experiments.Layout.")
    return Grid(cells, layout)


def _check_axes(axes: Mapping[str, Sequence[Any]], overrides: Values) -> None:
    """Raises an error if a key is set or swept more than once, or an axis is empty."""
    keys = [*overrides, *(key for axis in axes for key in keys_of(axis))]
    for key in keys:
        if keys.count(key) > 1:
            raise UserError(f"{key} is given twice. Either set it or sweep it, and only once.")
    for axis, values in axes.items():
        if len(values) == 0:  # It may be a NumPy array, which has no truth value.
            raise UserError(f"The axis {axis} has no values.")


def _checked_fold_count(folds: int, config: ConfigDict, given_keys: Sequence[str]) -> int:
    """Returns the value of `--folds`, or raises if it is too small or `data.folds` is given too."""
    if _FOLD_COUNT in given_keys:
        raise UserError(f"Give either --folds or {_FOLD_COUNT}.")
    count = _checked({_FOLD_COUNT: folds}, config)[_FOLD_COUNT]
    if count < 2:
        raise UserError(f"Cross-validation needs at least 2 folds, not {count}.")
    return count


def _add_single_cell(config: ConfigDict, add: Add) -> None:
    """Declares the grid of a config that has no `sweep` function."""
    add({})


def _cells_at(
    point: Values, base: ConfigDict, sweep_function: _SweepFunction, overrides: Values
) -> Iterator[Cell]:
    """Yields the config's declared cells at one point of the user's axes, with their settings."""
    requested = {**overrides, **_by_key(point)}
    declared = _declared_cells(sweep_function, files.override(copy.deepcopy(base), requested))
    if "seed" in requested:  # Any seed suits any cell, so the user's seeds replace the grid's.
        for cell in declared:
            cell.axes.pop("seed", None)

    for cell in _agreeing_with(requested, declared):
        values = {**cell.defaults, **requested, **cell.derived, **_by_key(cell.axes)}
        axes = {**cell.axes, **point}
        try:
            settings = to_settings(files.override(copy.deepcopy(base), values))
            _check_cross_validation(settings)
        except UserError as error:
            if not axes:
                raise
            raise UserError(f"In the cell {describe(axes)}: {error}") from None
        axes.pop("seed", None)
        if not settings.data.folds:
            yield Cell({**axes, "seed": settings.seed}, settings)
            continue
        axes.pop(FOLD, None)
        for fold in [values[FOLD]] if FOLD in values else range(settings.data.folds):
            data = dataclasses.replace(settings.data, fold=fold)
            fold_settings = dataclasses.replace(settings, data=data)
            yield Cell({**axes, FOLD: data.fold, "seed": settings.seed}, fold_settings)


def _check_cross_validation(settings: Settings) -> None:
    """Raises an error if the settings have folds, but could give no held-out scores for them."""
    if settings.data.folds and not settings.train.test:
        raise UserError("The held-out fold is a run's test split, so folds need train.test=true.")


def _declared_cells(sweep_function: _SweepFunction, config: ConfigDict) -> list[_DeclaredCell]:
    """Calls a config's `sweep(config, add)`, and returns what it added."""
    declared = []

    def add(axes: Values, defaults: Values | None = None, derived: Values | None = None) -> None:
        cell = _DeclaredCell(
            _checked(axes, config), _by_key(defaults or {}), _by_key(derived or {})
        )
        declared.append(cell)

    sweep_function(config, add)
    if not declared:
        raise UserError("The config's sweep(config, add) adds no cell.")
    return declared


def _agreeing_with(requested: Values, cells: list[_DeclaredCell]) -> list[_DeclaredCell]:
    """Returns the cells whose axes contradict none of the requested values, or raises if none."""
    for key, value in requested.items():
        # A cell that does not have this key as an axis accepts any value for it.
        cell_values = [_by_key(cell.axes).get(key, value) for cell in cells]
        if value not in cell_values:
            listed = ", ".join(map(str, dict.fromkeys(cell_values)))
            raise UserError(
                f"The grid varies {key} over {listed}, so it has no cell with {key}={value}. "
                "Choose among those, or edit the grid."
            )
        cells = [
            cell for cell, cell_value in zip(cells, cell_values, strict=True) if cell_value == value
        ]
    return cells


def _checked(values: Values, config: ConfigDict) -> dict[str, Any]:
    """Returns values by axis, each checked and converted by the config key that its axis sets."""
    known = schema.keys(config)
    return {
        axis: schema.key_named(keys_of(axis)[0], known).check(value)
        for axis, value in values.items()
    }


def _by_key(values: Values) -> dict[str, Any]:
    """Returns values by axis as values by config key, with each joint axis spelt out."""
    return {key: value for axis, value in values.items() for key in keys_of(axis)}


def _repeats_together(cells: Sequence[Cell]) -> list[Cell]:
    """Returns the cells reordered so that those that differ only in seed or fold are neighbours."""
    groups: dict[frozenset[tuple[str, Any]], list[Cell]] = {}
    for cell in cells:
        other_axes = frozenset(item for item in cell.axes.items() if item[0] not in (FOLD, "seed"))
        groups.setdefault(other_axes, []).append(cell)
    return [cell for group in groups.values() for cell in group]
