"""Reads an estimator's X as named columns, and works out which inputs of a model they make."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_array

from data_pipelines import inputs
from data_pipelines.dataset import IMAGE_TEXT
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats import files, media, tables
from data_pipelines.formats.cells import BadCell
from data_pipelines.inputs import Input
from data_pipelines.modalities import data_frames
from data_pipelines.modalities.modality import Media
from data_pipelines.settings import DataSettings
from data_pipelines.sources import suggestion

Cells = dict[str, list[Any]]  # Each column's cells, by its name.

# The columns that are added to X for training.
LABEL = "label"
ID = "sample id"
WEIGHT = "sample weight"
GROUP = "sample group"

# A column of these kinds is no input. Each is a key under `data.columns`.
ROLES = ("group", "time", "weight")
KINDS = (*inputs.KINDS, "category", *ROLES, "ignore")


def as_table(X: Any) -> Any:
    """Returns X as a frame or an array [rows, columns]. A lone column of texts becomes one too.

    Raises:
        ValueError: If X is empty, or has the wrong number of dimensions.
        TypeError: If X is sparse.
    """
    if data_frames.is_frame(X):
        if 0 in X.shape:
            raise UserError(f"X needs rows and columns, and has the shape {X.shape}.")
        return X
    if hasattr(X, "to_frame"):
        return as_table(X.to_frame())
    if isinstance(X, list | tuple):
        X = np.array(X, object)  # Otherwise one text would turn every number into a text.
    if isinstance(X, np.ndarray) and X.ndim == 1 and any(isinstance(cell, str) for cell in X):
        X = X[:, None]
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def cells_by_column(table: Any) -> Cells:
    """Returns the cells of what `as_table` gave. An array's columns are called x0, x1 and so on."""
    if isinstance(table, np.ndarray):
        return {f"x{number}": column for number, column in enumerate(table.T.tolist())}
    cells: Cells = {}
    for name, column in data_frames.cells_by_column(table):
        if str(name) in cells:
            raise UserError(f"X has two columns called {name!r}. Rename or remove one.")
        cells[str(name)] = column
    return cells


def names_in_run(names: Sequence[str]) -> dict[str, str]:
    """Returns the name by which the run knows each column, which is its own wherever possible.

    `data.inputs` cannot spell a comma or a plus, a run ignores case, spaces and underscores when it
    compares names, and some names are those of the columns that are added.
    """
    taken = {tables.column_key(name) for name in ("", LABEL, "labels", ID, WEIGHT, GROUP)}
    renamed = {}
    for name in names:
        new_name = re.sub("[,+]", "-", name).strip()
        while tables.column_key(new_name) in taken:
            new_name += "-x"
        taken.add(tables.column_key(new_name))
        renamed[name] = new_name
    return renamed


def kinds_of(
    table: Any, cells: Cells, given: Mapping[Any, str], settings: DataSettings
) -> dict[str, str]:
    """Returns each column's kind: as given, or else as the settings have it, or else inferred.

    Args:
        table: The result of `as_table`.
        cells: Its cells.
        given: The user's kinds, for any of the columns.
        settings: The recipe's data settings, which may name inputs and other columns.
    """
    chosen = {str(name): kind for name, kind in given.items()}
    for name, kind in chosen.items():
        if name not in cells:
            raise UserError(
                f"kinds names {name!r}, and X has no such column. {suggest(name, cells)}"
            )
        if kind not in KINDS:
            raise UserError(f"kinds cannot make {name!r} {kind!r}, only {', '.join(KINDS)}.")
        if settings.inputs and kind not in ROLES:
            raise UserError("Give the inputs either in kinds or in data.inputs, and not in both.")

    configured = _configured_kinds(settings)
    categorical = _categorical_columns(table)
    kinds = {}
    for name, column in cells.items():
        key = tables.column_key(name)
        if name in chosen or key in configured:
            kinds[name] = chosen.get(name) or configured[key]
        elif settings.inputs or key == tables.column_key(settings.columns.id):
            kinds[name] = "ignore"
        else:
            kind = suggestion.kind_of_column(_sample(column, settings.markers)) or "ignore"
            is_category = name in categorical and kind in ("table", "text")
            kinds[name] = "category" if is_category else kind
    return kinds


def _configured_kinds(settings: DataSettings) -> dict[str, str]:
    """Returns the kind of each column that the settings name, by the column's key."""
    kinds = {}
    for role in ROLES:
        kinds[getattr(settings.columns, role)] = role
    # Backwards, so that a column of videos is known by its first input, and not by its sound.
    for entry in reversed(settings.modalities if settings.inputs else ()):
        kinds |= dict.fromkeys(entry.columns, entry.kind)
    kinds |= dict.fromkeys(settings.categories.split(","), "category")
    return {tables.column_key(name): kind for name, kind in kinds.items() if name}


def _categorical_columns(table: Any) -> list[str]:
    """Returns the names of the columns whose type in pandas or Polars is categorical."""
    if not hasattr(table, "dtypes"):
        return []
    return [
        str(name)
        for name, dtype in zip(table.columns, table.dtypes, strict=True)
        if str(dtype).startswith(("category", "Categorical", "Enum"))
    ]


def _sample(column: Sequence[Any], markers: Collection[str]) -> list[Any]:
    """Returns some filled cells from all over a column, since frames often come sorted."""
    filled = [cell for cell in column if not is_missing(cell, markers)]
    stride = max(len(filled) // suggestion.SAMPLED_ROWS, 1)
    return filled[::stride]


def is_missing(cell: Any, markers: Collection[str]) -> bool:
    """Returns whether a cell is blank, or one of the texts in `data.missing_markers`."""
    return tables.is_blank(cell) or (isinstance(cell, str) and cell.strip() in markers)


def settings_for(kinds: Mapping[str, str], cells: Cells, settings: DataSettings) -> dict[str, str]:
    """Returns the settings, by dotted key, with which a run reads columns of these kinds.

    `settings` are the recipe's. Any `data.inputs` there stays.
    """
    overrides = {"data.columns.id": ID, "data.columns.split": "", "data.columns.label": LABEL}
    for role in ROLES:
        names = [name for name in kinds if kinds[name] == role]
        if len(names) > 1:
            raise UserError(f"Only one column can hold the {role}s, and not both of {names[:2]}.")
        if names:
            overrides[f"data.columns.{role}"] = names[0]
    if not settings.inputs:
        overrides["data.inputs"] = ",".join(map(str, _inputs(kinds, cells, settings)))
        overrides["data.categories"] = ",".join(name for name in kinds if kinds[name] == "category")
    return overrides


def _inputs(kinds: Mapping[str, str], cells: Cells, settings: DataSettings) -> list[Input]:
    """Returns the inputs that read columns of these kinds."""
    input_kinds = {
        name: "table" if kind == "category" else kind
        for name, kind in kinds.items()
        if kind not in ROLES
    }
    column_of_kind = {kind: name for name, kind in input_kinds.items()}
    if sorted(input_kinds.values()) in (["text"], ["image", "text"]):
        # ViLT and the templates know their inputs by these names, and in this order.
        present = [kind for kind in IMAGE_TEXT if kind in column_of_kind]
        return [Input(kind, kind, (column_of_kind[kind],)) for kind in present]
    videos = [name for name, kind in input_kinds.items() if kind == "video"]
    silent = [name for name in videos if not _has_sound(cells[name], settings)]
    return suggestion.inputs_for(input_kinds, silent=silent)


def _has_sound(videos: Sequence[Any], settings: DataSettings) -> bool:
    """Returns whether any video in a sample of a column has a sound track."""
    folder = str(files.resolve(settings.path or "."))
    for cell in _sample(videos, settings.markers):
        with contextlib.suppress(UserError, BadCell):  # Training reports a bad file, with its row.
            source = Media.read([cell], "video", folder)
            with media.track(source or b"", "audio") as track:
                if track is not None:
                    return True
    return False


def describe(kinds: Mapping[str, str], most_names: int = 8) -> str:
    """Returns the columns by their kind, as in "text: title, body; table: price"."""
    parts = []
    for kind in dict.fromkeys(kinds.values()):
        names = [name for name in kinds if kinds[name] == kind]
        others = f" and {len(names) - most_names:,} more" if len(names) > most_names else ""
        parts.append(f"{kind}: {', '.join(names[:most_names])}{others}")
    return "; ".join(parts)
