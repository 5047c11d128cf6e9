"""From a table's records to rows: which column is which, and each row's id, split and labels.

The cells of the inputs are read by `row_reader`.
"""

import ast
import collections
import dataclasses
import difflib
import functools
import itertools
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from data_pipelines.dataset import IMAGE_TEXT, RULES_VERSION, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import image_folders, tables, workbooks
from data_pipelines.formats.cells import BadCell, name_in, text_in
from data_pipelines.inputs import Input
from data_pipelines.modalities.kinds import KINDS
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources import label_types, labels, suggestion
from data_pipelines.sources.row_reader import (
    CellNote,
    InputColumns,
    MissingCells,
    RowReader,
    TrainingValues,
    keys_to_read,
)

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_OTHER_NAMES = {"image": ["img"], "label": ["labels"]}  # For a role's column.
_TRAINING_ROLES = ("label", "group", "time", "weight")  # A table to predict needs none of them.
# An opening bracket before a quote or a closing bracket, or a whole list of numbers.
_WRITTEN_LIST = re.compile(r"""\s*\[(['"\]]|[\d\s,.]+\]\s*$)""")


@dataclasses.dataclass(frozen=True)
class RowTable:
    """Holds a table whose columns have been matched to their roles, and yields its rows.

    Attributes:
        table: The records.
        columns: From a role such as "id" or "label" to the table's column, if it has one.
        inputs: Each input's kind, and the keys of its columns.
        label_separator: What stands between the labels of one row.
        markers: The texts that stand for an empty cell.
        labelled: False for a table to predict, whose labels are not read.
        extend: Completes a row from the other cells of its record, such as keys of features.
        also_read: The columns that `extend` reads.
        by_position: Whether predictions are matched to the rows by order, even if they have ids.
        rules_version: The version of the data rules of the run that the rows are for.
        training_values: See `MissingCells`.
        noted_rows: The rows that each note applies to. They are sets, since rows are read again.
    """

    table: tables.TableFile
    columns: Mapping[str, str]
    inputs: InputColumns
    label_separator: str
    markers: Collection[str] = ()
    labelled: bool = True
    extend: Callable[[Row, Mapping[str, Any]], Row] | None = None
    also_read: Collection[str] = ()
    by_position: bool = False
    rules_version: int = RULES_VERSION
    training_values: TrainingValues | None = dataclasses.field(default_factory=dict)
    noted_rows: dict[CellNote, set[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def folder(self) -> epath.Path:
        """The folder where the table's relative paths start."""
        return tables.folder_of(self.table.path)

    @functools.cached_property
    def reader(self) -> RowReader:
        """The reader of the inputs' cells."""
        missing = MissingCells(self.markers, self.training_values)
        is_predicting = not self.labelled
        return RowReader(self.inputs, missing, str(self.folder), self.rules_version, is_predicting)

    @functools.cached_property
    def _has_types(self) -> bool:
        return tables.has_types(self.table.path)

    @functools.cached_property
    def input_columns(self) -> list[str]:
        """The columns that the inputs are read from, each once."""
        return list(dict.fromkeys(key for _, keys in self.inputs.values() for key in keys))

    @functools.cached_property
    def read_columns(self) -> list[str]:
        """All the columns that are read."""
        return [*self.columns.values(), *self.input_columns, *self.also_read]

    @property
    def absent_columns(self) -> list[str]:
        """The inputs' columns that the table does not have."""
        present = set(self.table.columns)
        return [key for key in self.input_columns if key not in present]

    @property
    def unread_columns(self) -> list[str]:
        """The table's named columns that nothing reads."""
        read = set(self.read_columns)
        return [key for key in self.table.columns if key and key not in read]

    def count_rows(self, split: str | None = None) -> int:
        """Returns about how many rows the table or one split of it has, as cheaply as it can."""
        rows = self.rows(split=SPLIT_NAMES.get(split, split)) if split else self.table.records()
        return sum(1 for _ in rows)

    def rows(self, id_prefix: str = "", split: str | None = None) -> Iterator[Row]:
        """Yields the table's rows in order. A row that cannot be read has its `problem` set.

        Args:
            id_prefix: Precedes the number, counted from 1, that a row without an id gets as its id.
            split: Keeps only the rows of this split. A row that names no split belongs to train.
        """
        if split not in (None, "train") and "split" not in self.columns:
            return
        # Only its position ties the prediction for a row without an id to that row.
        keeps_empty_rows = self.by_position or not (self.labelled or split or "id" in self.columns)
        records = self.table.records()
        if not keeps_empty_rows:
            records = (record for record in records if not _is_blank_record(record))
        for number, record in enumerate(records, start=1):
            row = Row(f"{id_prefix}{number}", where=record.where, problem=record.problem)
            row_split = "train"  # A row whose split cannot be read is reported with train.
            try:
                if not row.problem:
                    if split and "split" in self.columns:
                        row_split = _split_in(record.cells.get(self.columns["split"]))
                    if "id" in self.columns:
                        row_id = name_in(record.cells.get(self.columns["id"]), "id")
                        row = row.replace(id=row_id or row.id)
                    if split in (None, row_split):
                        row = self._read_row(row, record.cells, keeps_empty_rows)
            except BadCell as error:
                row = row.replace(problem=str(error))
            if split in (None, row_split):
                yield row

    def cell(self, row: Row, cells: Mapping[str, Any], column: str | None) -> Any:
        """Returns the cell of a column that holds no input, or None if it is absent or a marker."""
        if column is None:
            return None
        notes: list[CellNote] = []
        cell = self.reader.read_cell(cells.get(column), column, notes)
        self._record_notes(row, notes)
        return cell

    def notes(self) -> list[str]:
        """Returns sentences on what was chosen or passed over in the rows that have been read."""
        notes = [self.table.note] if self.table.note else []
        if unread := self.quoted(self.unread_columns):
            notes.append(f"unread columns: {unread} (data.columns, data.inputs)")
        if absent := self.quoted(self.absent_columns):
            notes.append(f"there is no column {absent}, so every row lacks that (data.inputs)")
        if counts := self._count_notes("marker"):
            notes.append(f"cells such as NA count as missing: {counts} (data.missing_markers)")
        if counts := self._count_notes("kept_marker"):
            notes.append(
                f"numbers that equal a marker are read as values: {counts}; training counts only "
                "a text that is written as in data.missing_markers, so empty them if they are gaps"
            )
        return notes

    def quoted(self, keys: Sequence[str]) -> str:
        """Returns the names of columns as the user wrote them, in quotes and between commas."""
        return ", ".join(repr(self.table.spelling(key)) for key in keys)

    def _read_row(self, row: Row, cells: Mapping[str, Any], may_be_empty: bool) -> Row:
        """Returns the row with the inputs and the labels that its cells hold."""
        self._refuse_spreadsheet_errors(cells)
        inputs = self.reader.read(self.reader.cells_of_columns(cells))
        self._record_notes(row, inputs.notes)
        label = self.cell(row, cells, self.columns.get("label"))
        is_missing = self.reader.missing.is_missing
        if may_be_empty and all(is_missing(cell, column) for column, cell in cells.items()):
            return row.replace(is_empty=True)
        row_labels = labels_in(label, self.label_separator) if self.labelled else None
        row = row.replace(
            inputs=inputs.values,
            labels=row_labels,
            label_type=label_types.of_cell(label) if self._has_types else None,
            notes=inputs.unreadable,
            flaw=inputs.flaw,
        )
        if self.labelled and self.columns.keys() & {"group", "time", "weight"}:
            row = row.replace(
                group=name_in(self.cell(row, cells, self.columns.get("group")), "group"),
                time=self.cell(row, cells, self.columns.get("time")),
                weight=self.cell(row, cells, self.columns.get("weight")),
            )
        return self.extend(row, cells) if self.extend else row

    def _refuse_spreadsheet_errors(self, cells: Mapping[str, Any]) -> None:
        """Raises a `BadCell` if a cell that is read holds an error or an uncomputed formula."""
        for column in self.read_columns:
            cell = cells.get(column)
            if not isinstance(cell, workbooks.NoValue):
                continue
            if column in self.input_columns and self.reader.reads_as_gap(cell):
                continue
            training_only = [self.columns.get(role) for role in _TRAINING_ROLES]
            is_used = self.labelled or column in self.input_columns or column not in training_only
            if is_used and not self.reader.missing.is_marker(cell, column):
                raise BadCell(f"its column {self.quoted([column])} holds {cell.cause}")

    def _record_notes(self, row: Row, notes: Sequence[CellNote]) -> None:
        for note in notes:
            self.noted_rows.setdefault(note, set()).add(row.where)

    def _count_notes(self, cause: str) -> str:
        """Returns how many rows have a note of this cause in each column, as in "3 in 'text'"."""
        return ", ".join(
            f"{len(rows):,} in {self.quoted([note.column])}"
            for note, rows in self.noted_rows.items()
            if note.cause == cause
        )


def _is_blank_record(record: tables.Record) -> bool:
    return not record.problem and all(map(tables.is_blank, record.cells.values()))


def open_rows(
    path: epath.Path, settings: DataSettings, labelled: bool = True, by_key: Collection[str] = ()
) -> RowTable:
    """Opens a table, and matches its columns to the configured names or else the usual ones.

    Args:
        path: A table, or a folder of images in subfolders that are named after their classes.
        settings: Name the columns, and say how cells are read.
        labelled: False for a table to predict.
        by_key: Inputs that are left to the caller, since their values are in files of their own.

    Raises:
        UserError: If the table lacks columns that it needs, or seems to have them by other names.
    """
    # Without data.inputs, the text and the image are roles like the id, which a table may lack.
    listed = settings.modalities if settings.inputs else ()
    declared = [entry for entry in listed if entry.name not in by_key]
    candidates = _candidate_columns(settings)
    if path.is_dir():
        table = image_folders.open_table(path)
        markers: Collection[str] = ()  # A class may well be called "NA".
    else:
        expected = {key for keys in candidates.values() for key in keys}
        expected.update(name for entry in declared for name in (entry.name, *entry.columns))
        table = tables.open_table(path, expected, settings.encoding)
        markers = settings.markers

    configured_names = [*dataclasses.astuple(settings.columns)]
    configured_names += [column for entry in declared for column in entry.columns]
    spellings = tables.spellings_of(configured_names) | dict(table.spellings)
    table = dataclasses.replace(table, spellings=spellings)

    columns = _match_roles(table, candidates)
    inputs = {
        entry.name: (KINDS[entry.kind], _input_keys(entry, table, columns, labelled))
        for entry in declared
    }
    inputs |= {role: (KINDS[role], [columns[role]]) for role in IMAGE_TEXT if role in columns}
    opened = RowTable(table, columns, inputs, settings.label_separator, markers, labelled)

    occurrences = collections.Counter(table.columns)
    for key in opened.read_columns:
        if occurrences[key] > 1:
            name = opened.quoted([key])
            raise UserError(f"{path} has two columns called {name}. Rename or remove one.")
    if settings.inputs:
        _refuse_misnamed_inputs(opened, has_other_inputs=bool(by_key))
        return opened
    _refuse_overlooked_columns(table, columns, candidates)
    if not (settings.template or inputs):
        advice = suggestion.advice(table, columns) if labelled else ""
        raise UserError(f"{_lacks(table, 'text')} It needs a text or an image column. {advice}")
    return opened


def require(opened: RowTable, settings: DataSettings, roles: Collection[str]) -> None:
    """Raises if a table lacks the column of one of these roles, or any that the config names."""
    if opened.absent_columns:
        lack = _lacks(opened.table, opened.absent_columns[0])
        raise UserError(f"{lack} Name the right one in data.inputs.")
    for role, name in dataclasses.asdict(settings.columns).items():
        matched_key = opened.columns.get(role)
        is_named_by_user = name not in ("", getattr(Columns(), role))
        is_misnamed = is_named_by_user and matched_key != tables.column_key(name)
        if is_misnamed or (role in roles and not matched_key):
            raise UserError(
                f"{_lacks(opened.table, name or role)} Name the right one in data.columns.{role}."
            )


def refuse_lost_columns(opened: RowTable) -> None:
    """Raises if a table lacks columns of `data.inputs` by what is probably a mistake.

    A table may lack a whole input, which is then missing in every row. It may not lack only some
    of an input's columns, nor have an unread column that could be the absent input.
    """
    present = set(opened.table.columns)
    for name, (kind, keys) in opened.inputs.items():
        absent = [key for key in keys if key not in present]
        if not absent:
            continue
        lack = _lacks(opened.table, absent[0])
        if len(absent) < len(keys):
            raise UserError(
                f"{lack} The input {name} reads it (data.inputs). If its values are unknown, add "
                "it as an empty column."
            )
        if substitute := suggestion.column_that_fits(opened.table, opened.unread_columns, kind):
            raise UserError(
                f"{lack} If {opened.quoted([substitute])}, which is not read, holds it, rename "
                f"that column. If every row lacks the input {name} (data.inputs), add empty "
                "columns for it."
            )


def _candidate_columns(settings: DataSettings) -> dict[str, list[str]]:
    """Returns the keys that each role's column may have, with the configured one first."""
    names = dataclasses.asdict(settings.columns)
    configured = {role: name for role, name in names.items() if role not in IMAGE_TEXT}
    if not settings.inputs:
        configured |= {
            entry.name: entry.columns[0] for entry in settings.modalities if entry.columns
        }
    return {
        role: [tables.column_key(key) for key in (name, role, *_OTHER_NAMES.get(role, []))]
        for role, name in configured.items()
        if name  # An empty name says that the role has no column.
    }


def _match_roles(table: tables.TableFile, candidates: Mapping[str, list[str]]) -> dict[str, str]:
    """Returns the column of each role for which the table has one of the candidates."""
    # The configured names go first, so that a column called "label" can be set as the text.
    columns = {role: keys[0] for role, keys in candidates.items() if keys[0] in table.columns}
    for role, keys in candidates.items():
        for key in keys[1:]:
            if role not in columns and key in table.columns and key not in columns.values():
                columns[role] = key
    return columns


def _input_keys(
    entry: Input, table: tables.TableFile, roles: Mapping[str, str], labelled: bool
) -> list[str]:
    """Returns the keys of the columns to read an input from, which must not hold the labels."""
    keys = [tables.column_key(column) for column in entry.columns]
    if roles.get("label") in keys:
        name = table.spelling(roles["label"])
        raise UserError(f"data.inputs has the labels' column, {name!r}, in {entry.name}.")
    if labelled:
        return keys
    return keys_to_read(entry.name, KINDS[entry.kind], entry.columns, table.columns)


def _refuse_misnamed_inputs(opened: RowTable, has_other_inputs: bool) -> None:
    """Raises if an input's column seems to be misspelt, or if the table has no input at all.

    A table to predict or to score may well lack some of the inputs.
    """
    absent = opened.absent_columns
    for key in absent:
        similar = difflib.get_close_matches(key, opened.unread_columns, n=1, cutoff=0.75)
        if similar:
            lack = _lacks(opened.table, key)
            raise UserError(f"{lack} Did you mean {opened.quoted(similar)}? See data.inputs.")
    if not has_other_inputs and absent == opened.input_columns:
        lack = _lacks(opened.table, absent[0])
        raise UserError(f"{lack} It has none of the columns in data.inputs.")


def _refuse_overlooked_columns(
    table: tables.TableFile, columns: Mapping[str, str], candidates: Mapping[str, list[str]]
) -> None:
    """Raises if the table has no text or no image column, but an unread column looks like one."""
    absent_roles = [role for role in IMAGE_TEXT if role in candidates and role not in columns]
    unread = [key for key in table.columns if key not in columns.values()]
    if not (absent_roles and unread):
        return
    for record in itertools.islice(table.records(), suggestion.SAMPLED_ROWS):
        for key in unread:
            role = _likely_role(key, record.cells.get(key))
            if role in absent_roles:
                name = table.spelling(key)
                raise UserError(
                    f"{_lacks(table, candidates[role][0])} If {name!r} holds the {role}s, rename "
                    f"it or set data.columns.{role}={shlex.quote(name)}. If there are none, add an "
                    "empty column. " + suggestion.advice(table, columns)
                )


def _likely_role(column: str, cell: Any) -> str | None:
    """Returns "image" or "text" if a cell, or else its column's name, suggests one of them."""
    kind = suggestion.kind_of(cell)
    if kind in IMAGE_TEXT:
        return kind
    for role in ("image", "text"):
        if cell and role in column:
            return role
    return None


def _lacks(table: tables.TableFile, name: str) -> str:
    """Returns the sentence that says that a table has no column `name`, and lists those it has."""
    present = ", ".join(table.spelling(key) for key in table.columns if key)
    return f"{table.path} has no column {table.spelling(name)!r}, only {present}."


def _split_in(cell: Any) -> str:
    """Returns "train", "val" or "test" for a cell of the split column, or raises a `BadCell`."""
    name = name_in(cell, "split")
    if name.casefold() not in SPLIT_NAMES:
        raise BadCell(f"its split is {name!r}, not train, val or test")
    return SPLIT_NAMES[name.casefold()]


def labels_in(cell: Any, separator: str) -> tuple[str, ...] | None:
    """Returns the distinct labels in a cell, or None if it is blank.

    The cell may be a list, a list written out as Python or NumPy print one, or names that are
    joined by `separator`.

    Raises:
        BadCell: If the cell is a malformed list, or has a 0 or 1 for each class in place of names.
    """
    if tables.is_blank(cell):
        return None
    if isinstance(cell, str) and _WRITTEN_LIST.match(cell):
        cell = _parse_list(cell)
    parts = cell if isinstance(cell, list) else labels.split(text_in(cell, "label"), separator)
    names = []
    for part in parts:
        name = unicodedata.normalize("NFC", name_in(part, "label"))
        names.append(" ".join(name.split()))
    has_repeats = len(set(names)) < len(names)
    if has_repeats and set(names) <= labels.FLAGS:
        raise BadCell(f"its labels are {labels.NOT_FLAGS}")
    return tuple(dict.fromkeys(name for name in names if name))


def _parse_list(cell: str) -> list[Any]:
    """Returns the items of a list or an array, as pandas writes one into a CSV file."""
    if not re.search("['\"]", cell):  # It holds numbers, which NumPy separates by spaces alone.
        return re.findall(r"[\d.]+", cell)
    # Without commas, Python would join NumPy's ['a' 'b'] into one string.
    with_commas = cell.strip().replace("' '", "', '").replace("'\n '", "', '")
    try:
        return list(ast.literal_eval(with_commas))
    except (ValueError, SyntaxError, RecursionError, TypeError):
        raise BadCell(f"its label {cell[:100]!r} starts like a list but is not one") from None
