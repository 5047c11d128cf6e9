"""The one reader that turns a row's cells into the values of a model's inputs.

Training and every route of prediction read through `RowReader.read`. The routes differ only in
how they come by each input's cells:

- A file, a frame and an HTTP request have cells by column: `cells_of_columns`.
- `--cell` names a column or an input: `cells_of_named`.
- `predict(inputs=...)` gives one Python value for each input: `cells_of_value`.
"""

import dataclasses
import datetime
import functools
import math
import numbers
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from data_pipelines.dataset import RULES_VERSION
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats import tables
from data_pipelines.formats.cells import SPREADSHEET_ERRORS, BadCell
from data_pipelines.modalities import table_version_2
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.table import TableModality

# By the name of an input, its kind and the columns that hold it.
InputColumns = Mapping[str, tuple[type[Modality], Sequence[str]]]
# By the name of an input, its cells in the order of its columns.
InputCells = Mapping[str, Sequence[Any]]
# By the key of a column, numbers and categories that training read in it.
TrainingValues = Mapping[str, Collection[float | str]]

_DECIMAL_COMMA = re.compile(r"\s*-?\d+,\d\d?\s*")  # With three digits it may part thousands.


class CellNote(NamedTuple):
    """Records that a cell was read in a way that the user may not expect."""

    column: str
    # "marker": it counted as missing. "kept_marker": it equals a marker, but was read as a value.
    cause: Literal["marker", "kept_marker"]


class RowInputs(NamedTuple):
    """Holds what `RowReader.read` made of one row."""

    values: dict[str, Any]  # By input, as a `Row` holds them. None is a missing input.
    notes: list[CellNote]
    # These two become `Row.notes`, for a row to predict, and `Row.flaw`.
    unreadable: tuple[str, ...] = ()
    flaw: str = ""


@dataclasses.dataclass(frozen=True)
class _CallerObject:
    """Wraps an object that no table's cell could hold, such as a Pillow image or an array."""

    value: Any


@dataclasses.dataclass(frozen=True)
class MissingCells:
    """Decides whether a cell is missing: whether it is blank, or one of `data.missing_markers`.

    A marker that is a number matches by value, because one cell is "-999.0" in a file, -999.0 in
    a frame and -999 in a request.

    Before version 3 of the data rules, training took a cell for a marker only if it was written as
    the marker is. Such a run may have learned the number as a value of its column, and it then
    stays a value in prediction.

    Attributes:
        markers: The texts that stand for an empty cell.
        training_values: What training read in the columns of table inputs, which is never a marker.
            None matches markers only as they are written.
    """

    markers: Collection[str] = ()
    training_values: TrainingValues | None = None

    def is_missing(self, cell: Any, column: str) -> bool:
        """Returns whether a cell of this column is blank or a marker."""
        return tables.is_blank(cell) or self.is_marker(cell, column)

    def is_marker(self, cell: Any, column: str) -> bool:
        """Returns whether a cell of this column stands for an empty one."""
        if self.training_values is not None and self.equals_numeric_marker(cell):
            seen = self.training_values.get(tables.column_key(column), ())
            category = str(cell).strip().removesuffix(".0")
            return _as_number(cell) not in seen and category not in seen
        return isinstance(cell, str) and cell.strip() in self.markers

    def possible_markers(self, cells: Sequence[Any]) -> Sequence[int]:
        """Returns the positions of the cells, except those that plainly equal no marker."""
        if self._numeric_markers:
            return range(len(cells))
        return [
            position
            for position, cell in enumerate(cells)
            if isinstance(cell, str) and cell.strip() in self.markers
        ]

    def equals_numeric_marker(self, cell: Any) -> bool:
        """Returns whether a cell is the same number as a marker, however either is written."""
        return bool(self._numeric_markers) and _as_number(cell) in self._numeric_markers

    @functools.cached_property
    def _numeric_markers(self) -> set[float]:
        """Returns the numbers among the markers, also as a column of float32 holds them."""
        exact = {number for number in map(_as_number, self.markers) if number is not None}
        with np.errstate(over="ignore"):
            rounded = {float(np.float32(number)) for number in exact}
        # Nobody writes -999.9000244140625, but 99999999 is rounded to a number that may be meant.
        return exact | {number for number in rounded if float(f"{number:.9g}") != number}


def _as_number(cell: Any) -> float | None:
    """Returns the number that a cell is or spells, or None. A flag and NaN are not numbers."""
    if isinstance(cell, bool | bytes | np.bool | np.ndarray):
        return None
    if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    try:
        number = float(cell)
    except (ValueError, TypeError, OverflowError):
        return None
    return None if math.isnan(number) else number


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Reads the inputs of one row from its cells.

    Attributes:
        inputs: Each input's kind and columns.
        missing: Decides which cells are missing.
        folder: Where relative paths in the cells start. "" is the working directory.
        rules_version: The version of the data rules of the run that the rows are for.
        is_predicting: Whether the rows are to be predicted, and not trained on or scored.
    """

    inputs: InputColumns
    missing: MissingCells
    folder: str = ""
    rules_version: int = RULES_VERSION
    is_predicting: bool = False

    def read(self, cells_by_input: InputCells) -> RowInputs:
        """Returns the value of each of the given inputs, and the notes on the row's cells.

        Raises:
            BadCell: If a cell holds something that its kind of input cannot take, in training by
                older rules. Otherwise that is a `flaw`, so `data.bad_rows` can keep other inputs.
        """
        values: dict[str, Any] = {}
        notes: list[CellNote] = []
        unreadable = []
        flaws = []
        for name, cells in cells_by_input.items():
            kind, columns = self.inputs[name]
            if isinstance(cells[0], _CallerObject):  # Its modality decodes it, or refuses it.
                values[name] = cells[0].value
                continue
            cleaned = list(cells)
            has_gap = self.is_predicting and any(map(self.reads_as_gap, cells))
            for position in range(len(cells)) if has_gap else self.missing.possible_markers(cells):
                cell = self.read_cell(cells[position], columns[position], notes)
                if self.reads_as_gap(cell):
                    unreadable.append(f"the spreadsheet error {cell} in {name} counts as empty")
                    cell = None
                cleaned[position] = cell
            try:
                if kind is TableModality and self.rules_version < 3:
                    values[name] = table_version_2.read(cleaned)
                else:
                    values[name] = kind.read(cleaned, name, self.folder)
            except BadCell as error:
                if not self.is_predicting and self.rules_version < 3:
                    raise
                flaws.append(str(error))
        return RowInputs(values, notes, tuple(unreadable), "; ".join(flaws))

    def reads_as_gap(self, cell: Any) -> bool:
        """Returns whether a cell is a spreadsheet's error, such as #REF!, that counts as empty.

        It does in a row to predict, since only a workbook could tell it from a text.
        """
        applies = self.is_predicting and self.rules_version >= 3
        return applies and isinstance(cell, str) and cell in SPREADSHEET_ERRORS

    def read_cell(self, cell: Any, column: str, notes: list[CellNote]) -> Any:
        """Returns the cell, or None if it is a marker. Adds to `notes` what there is to say."""
        if self.missing.is_marker(cell, column):
            notes.append(CellNote(column, "marker"))
            return None
        if self.missing.equals_numeric_marker(cell):
            notes.append(CellNote(column, "kept_marker"))
        return cell

    def cells_of_columns(self, cells: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Returns every input's cells from a row by column. An absent cell is an empty one."""
        return {
            name: [cells.get(column) for column in columns]
            for name, (_, columns) in self.inputs.items()
        }

    def cells_of_named(self, named_cells: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Returns the cells of the inputs that are given, each by its columns or by its name.

        Raises:
            UserError: If a name is that of no column and no input.
        """
        cells = {tables.column_key(name): cell for name, cell in named_cells.items()}
        cells_by_input = {}
        read_keys = set()
        for name, (kind, columns) in self.inputs.items():
            keys = keys_to_read(name, kind, columns, cells)
            read_keys.update(keys)
            if any(key in cells for key in keys):
                cells_by_input[name] = [cells.get(key) for key in keys]
        unknown = [name for name in named_cells if tables.column_key(name) not in read_keys]
        if unknown:
            known = [column for _, columns in self.inputs.values() for column in columns]
            advice = suggest(unknown[0], known)
            raise UserError(f"This run reads no column {unknown[0]!r}. {advice}")
        return cells_by_input

    def cells_of_value(self, name: str, value: Any) -> Sequence[Any]:
        """Returns the cells that a table would have for the Python value of one input.

        Raises:
            UserError: If the value of a table input does not fit its columns.
        """
        kind, columns = self.inputs[name]
        if tables.is_blank(value):
            return [None]
        if issubclass(kind, TableModality):
            return TableModality(name, tuple(columns)).cells(value)
        if isinstance(value, np.number | np.bool):
            value = value.item()
        if isinstance(value, str | bytes | list | dict):
            return [value]
        is_scalar = isinstance(value, numbers.Number | datetime.date | datetime.time)
        # A number may be a text or a marker, but it is neither a file nor an array.
        if is_scalar and (not issubclass(kind, Media) or self.missing.is_marker(value, name)):
            return [value]
        return [_CallerObject(value)]


def keys_to_read(
    name: str, kind: type[Modality], columns: Sequence[str], present_keys: Collection[str]
) -> list[str]:
    """Returns the keys of the columns that hold an input in a row to predict.

    They are the columns that training read. If none of these is present, a column that is named
    after the input takes their place. That cannot be so for a table input, whose columns differ
    in meaning.
    """
    keys = [tables.column_key(column) for column in columns]
    if issubclass(kind, TableModality) or any(key in present_keys for key in keys):
        return keys
    name_key = tables.column_key(name)
    return [name_key] if name_key in present_keys else keys
