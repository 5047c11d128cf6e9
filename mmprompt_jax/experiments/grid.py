"""From a config file and the command line to the cells of a grid."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, files, schema, to_settings
from mmprompt_jax.config.keys import Typed

Values = Mapping[str, Any]  # By dotted key.

# Axes that move the training, validation and test rules together.
JOINT_AXES = {
    f"missing.{part}": tuple(f"missing.{split}.{part}" for split in ("train", "val", "test"))
    for part in ("type", "rate")
}


class Add(Protocol):
    """What a config's `sweep(config, add)` calls for each cell."""

    def __call__(self, axes: Values, defaults: Values = ..., derived: Values = ...) -> None:
        """`axes` name the cell. The other two come with it, and stay out of its name.

        The user's overrides win over `defaults`. `derived` is for values that were computed from
        the overridden config, such as a subfolder of `data.path`.
        """


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the report shows a grid: a config's `LAYOUT`. What is left empty is inferred."""

    title: str = ""
    x: str = ""  # The axis that runs along the figure.
    columns: str = ""  # The axis that runs across the table.
    # The values of the cell that the others are compared with, in place of the plainest.
    against: Values = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Cell:
    axes: Values  # The seed is always the last.
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Grid:
    cells: Sequence[Cell]
    layout: Layout


def keys_of(axis: str) -> tuple[str, ...]:
    return JOINT_AXES.get(axis, (axis,))


def parse_axis(text: str) -> list[Typed]:
    """Reads values as they are typed on the command line, between commas."""
    return [Typed(word.strip()) for word in text.split(",")]


def describe(axes: Values) -> str:
    return " ".join(f"{axis}={value}" for axis, value in axes.items())


def expand(
    config: str | os.PathLike[str] | ConfigDict,
    overrides: Values | None = None,
    axes: Mapping[str, Sequence[Any]] | None = None,
) -> Grid:
    """Crosses the config's own grid, if it has one, with the given axes."""
    is_file = not isinstance(config, ConfigDict)
    base = files.load_config(config) if is_file else config
    definitions = files.run_config_file(config) if is_file else {}
    overrides, axes = _checked(overrides or {}, base), dict(axes or {})
    given = [*overrides, *(key for axis in axes for key in keys_of(axis))]
    for key in given:
        if given.count(key) > 1:
            raise UserError(f"{key} is given twice. Either set it or sweep it, and only once.")
    for axis, values in axes.items():
        if not len(values):
            raise UserError(f"The axis {axis} has no values.")

    declare = definitions.get("sweep", lambda config, add: add({}))
    if not (axes or "sweep" in definitions):
        raise UserError(
            "There is nothing to sweep. Give --sweep.KEY=V1,V2 or --seeds=0,1,2, or define "
            "sweep(config, add) in the config."
        )
    cells: dict[frozenset[tuple[str, Any]], Cell] = {}
    for point in itertools.product(*axes.values()):
        checked = _checked(dict(zip(axes, point, strict=True)), base)
        for cell in _cells(base, declare, overrides, checked):
            if cells.setdefault(frozenset(cell.axes.items()), cell) != cell:
                raise UserError(
                    f"The grid has two different cells at {describe(cell.axes)}. "
                    "Make what sets them apart an axis."
                )
    return Grid(_seeds_innermost(list(cells.values())), definitions.get("LAYOUT", Layout()))


def _cells(
    base: ConfigDict, declare: Callable[[ConfigDict, Add], None], overrides: Values, point: Values
) -> Iterator[Cell]:
    """Yields the declared cells that agree with all that the user has asked for."""
    asked = {**overrides, **_by_key(point)}
    declared: list[tuple[dict[str, Any], Values, Values]] = []

    def add(axes: Values, defaults: Values | None = None, derived: Values | None = None) -> None:
        declared.append((_checked(axes, base), _by_key(defaults or {}), _by_key(derived or {})))

    declare(files.override(copy.deepcopy(base), asked), add)
    if not declared:
        raise UserError("The config's sweep(config, add) adds no cell.")
    if "seed" in asked:  # Any seed suits any cell, so the user's replace the grid's.
        for axes, _, _ in declared:
            axes.pop("seed", None)
    for key, wanted in asked.items():
        offered = [_by_key(axes).get(key, wanted) for axes, _, _ in declared]
        if wanted not in offered:
            raise UserError(
                f"The grid varies {key} over {', '.join(map(str, dict.fromkeys(offered)))}, so "
                f"it has no cell with {key}={wanted}. Choose among those, or edit the grid."
            )
        declared = [entry for entry, x in zip(declared, offered, strict=True) if x == wanted]

    for axes, defaults, derived in declared:
        values = {**defaults, **asked, **derived, **_by_key(axes)}
        named = {**axes, **point}
        try:
            settings = to_settings(files.override(copy.deepcopy(base), values))
        except UserError as error:
            raise UserError(f"In the cell {describe(named)}: {error}") from None
        named.pop("seed", None)
        yield Cell({**named, "seed": settings.seed}, settings)


def _checked(values: Values, config: ConfigDict) -> dict[str, Any]:
    known = schema.keys(config)
    return {axis: schema.key_named(keys_of(axis)[0], known).check(x) for axis, x in values.items()}


def _by_key(values: Values) -> dict[str, Any]:
    return {key: value for axis, value in values.items() for key in keys_of(axis)}


def _seeds_innermost(cells: Sequence[Cell]) -> list[Cell]:
    groups: dict[frozenset[tuple[str, Any]], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(frozenset({**cell.axes, "seed": None}.items()), []).append(cell)
    return [cell for group in groups.values() for cell in group]
