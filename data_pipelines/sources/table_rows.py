"""From a table's records to rows: which column is which, and what each cell means."""

import ast
import collections
import dataclasses
import difflib
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from data_pipelines.dataset import IMAGE_TEXT, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import image_folders, tables, workbooks
from data_pipelines.formats.cells import BadCell, name_in, text_in
from data_pipelines.inputs import Input
from data_pipelines.modalities.kind import Modality
from data_pipelines.modalities.kinds import KINDS
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources import labels, suggestion

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_OTHER_NAMES = {"image": ["img"], "label": ["labels"]}


@dataclasses.dataclass(frozen=True)
class RowTable:
    table: tables.Table
    columns: Mapping[str, str]  # From a field of `Columns` to the table's column, if it has one.
    inputs: Mapping[str, tuple[type[Modality], Sequence[str]]]  # Each one's kind and columns.
    label_separator: str
    markers: Collection[str] = ()  # Cells that stand for an empty one.
    labelled: bool = True  # False for a table to predict.
    extend: Callable[[Row, Mapping[str, Any]], Row] | None = None  # Reads the other cells.
    also_read: Collection[str] = ()  # The columns that `extend` reads.
    files: Sequence[epath.Path] = ()  # And the files.
    by_place: bool = False  # Its predictions go by the rows' order, even if they have ids.
    # By column, the rows with a marker: a set, since rows are read several times.
    marked: dict[str, set[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )

    @functools.cached_property
    def folder(self) -> epath.Path:
        return tables.folder_of(self.table.path)

    @property
    def read_columns(self) -> list[str]:
        of_inputs = (key for _, keys in self.inputs.values() for key in keys)
        return [*self.columns.values(), *of_inputs, *self.also_read]

    @property
    def absent_columns(self) -> list[str]:
        of_inputs = (key for _, keys in self.inputs.values() for key in keys)
        return [key for key in dict.fromkeys(of_inputs) if key not in self.table.columns]

    def rows(self, id_prefix: str = "", split: str | None = None) -> Iterator[Row]:
        """Rows without an id are numbered from 1. `split` selects by the split column."""
        # Only its position ties the prediction for a row without an id to that row.
        keeps_places = self.by_place or not (self.labelled or split or "id" in self.columns)
        records = (
            record
            for record in self.table.records()
            if keeps_places
            or record.problem
            or not all(map(tables.is_blank, record.cells.values()))
        )
        for number, record in enumerate(records, start=1):
            row = Row(f"{id_prefix}{number}", where=record.where, problem=record.problem)
            found = "train"  # Where a row of no known split is reported.
            try:
                if not row.problem:
                    if split and "split" in self.columns:
                        found = _split(record.cells.get(self.columns["split"]))
                    if "id" in self.columns:
                        name = name_in(record.cells.get(self.columns["id"]), "id")
                        row = row.replace(id=name or row.id)
                    if split in (None, found):
                        row = self._filled(row, record.cells, keeps_places)
            except BadCell as error:
                row = row.replace(problem=str(error))
            if split in (None, found):
                yield row

    def cell(self, row: Row, cells: Mapping[str, Any], column: str | None) -> Any:
        """Returns None for a marker of a missing value, and counts it."""
        if column is None:
            return None
        if self._is_marker(cells.get(column)):
            self.marked[column].add(row.where)
            return None
        return cells.get(column)

    def notes(self) -> list[str]:
        """Says what was chosen or passed over in the rows that have been read."""
        read, absent = {*self.read_columns, ""}, ", ".join(map(repr, self.absent_columns))
        unread = ", ".join(repr(key) for key in self.table.columns if key not in read)
        marked = ", ".join(f"{len(rows):,} in {key!r}" for key, rows in self.marked.items())
        notes = [
            self.table.note,
            unread and f"unread columns: {unread} (data.columns, data.inputs)",
            absent and f"there is no column {absent}, so every row lacks that (data.inputs)",
            marked and f"cells such as NA count as missing: {marked} (data.missing_markers)",
        ]
        return list(filter(None, notes))

    def _is_marker(self, cell: Any) -> bool:
        return isinstance(cell, str) and cell.strip() in self.markers

    def _filled(self, row: Row, cells: Mapping[str, Any], may_be_empty: bool) -> Row:
        for key in self.read_columns:
            cell, is_used = cells.get(key), self.labelled or key != self.columns.get("label")
            if isinstance(cell, workbooks.NoValue) and is_used and not self._is_marker(cell):
                raise BadCell(f"its column {key!r} holds {cell.cause}")
        own = {
            name: [self.cell(row, cells, key) for key in keys]
            for name, (_, keys) in self.inputs.items()
        }
        label, folder = self.cell(row, cells, self.columns.get("label")), self.folder
        if may_be_empty and all(tables.is_blank(x) or self._is_marker(x) for x in cells.values()):
            return row.replace(is_empty=True)
        row = row.replace(
            inputs={x: kind.read(own[x], x, str(folder)) for x, (kind, _) in self.inputs.items()},
            labels=labels_in(label, self.label_separator) if self.labelled else None,
        )
        return self.extend(row, cells) if self.extend else row


def open_rows(
    path: epath.Path, settings: DataSettings, labelled: bool = True, by_key: Collection[str] = ()
) -> RowTable:
    """Matches a table's columns to the configured names or, failing that, the usual ones.

    The inputs `by_key` are left to the caller, since they are in files of their own.
    """
    declared = [x for x in settings.modalities if settings.inputs and x.name not in by_key]
    unused = IMAGE_TEXT if settings.inputs else ("image",) * bool(settings.template)
    names = {
        role: [tables.column_key(name) for name in (chosen, role, *_OTHER_NAMES.get(role, []))]
        for role, chosen in dataclasses.asdict(settings.columns).items()
        if chosen and role not in unused
    }
    expected = set().union(*names.values(), *((x.name, *x.columns) for x in declared))
    if path.is_dir():
        table, markers = image_folders.open_table(path), set()
    else:
        table = tables.open_table(path, expected, settings.encoding)
        markers = set(filter(None, map(str.strip, settings.missing_markers.split(","))))
    columns: dict[str, str] = {}
    # The configured names first, so that a column called "label" can be set as the text.
    for attempt in range(3):
        for role, keys in names.items():
            key = keys[attempt] if attempt < len(keys) else None
            is_free = attempt == 0 or key not in columns.values()
            if key and key in table.columns and is_free:
                columns.setdefault(role, key)
    inputs = {x.name: (KINDS[x.kind], _keys(x, table, columns, labelled)) for x in declared}
    inputs |= {name: (KINDS[name], [columns[name]]) for name in IMAGE_TEXT if name in columns}
    opened = RowTable(table, columns, inputs, settings.label_separator, markers, labelled)
    for key in opened.read_columns:
        if table.columns.count(key) > 1:
            raise UserError(f"{path} has two columns called {key!r}. Rename or remove one.")
    if settings.inputs:
        _refuse_misnamed_inputs(opened, is_all=not by_key)
        return opened
    _refuse_overlooked_columns(table, columns, names)
    if not (settings.template or inputs):
        advice = suggestion.advice(table, columns) * labelled
        raise UserError(f"{_lacks(table, 'text')} It needs a text or an image column. {advice}")
    return opened


def _keys(own: Input, table: tables.Table, roles: Mapping[str, str], labelled: bool) -> list[str]:
    """A table to predict may also call a column after its input."""
    keys, name = list(map(tables.column_key, own.columns)), tables.column_key(own.name)
    if roles.get("label") in keys:
        raise UserError(f"data.inputs has the labels' column, {roles['label']!r}, in {own.name}.")
    is_renamed = not (labelled or own.kind == "table" or {*keys} & {*table.columns})
    return [name] if is_renamed and name in table.columns else keys


def _refuse_misnamed_inputs(opened: RowTable, is_all: bool) -> None:
    """A table to predict or to score may lack an input, but not all, nor by a slip of the pen."""
    table, absent = opened.table, opened.absent_columns
    unread = [key for key in table.columns if key and key not in opened.read_columns]
    for key in absent:
        if near := difflib.get_close_matches(key, unread, n=1, cutoff=0.75):
            raise UserError(f"{_lacks(table, key)} Did you mean {near[0]!r}? See data.inputs.")
    if is_all and all(key in absent for _, keys in opened.inputs.values() for key in keys):
        raise UserError(f"{_lacks(table, absent[0])} It has none of the columns in data.inputs.")


def require(opened: RowTable, settings: DataSettings, roles: Collection[str]) -> None:
    """Insists on the given columns, and on those that the config has named."""
    for key in opened.absent_columns:
        raise UserError(f"{_lacks(opened.table, key)} Name the right one in data.inputs.")
    for role, name in dataclasses.asdict(settings.columns).items():
        renamed = name not in ("", getattr(Columns(), role))
        found = opened.columns.get(role)
        if (role in roles and not found) or (renamed and found != tables.column_key(name)):
            raise UserError(
                f"{_lacks(opened.table, name or role)} Name the right one in data.columns.{role}."
            )


def _lacks(table: tables.Table, name: str) -> str:
    return f"{table.path} has no column {name!r}, only {', '.join(filter(None, table.columns))}."


def _refuse_overlooked_columns(
    table: tables.Table, columns: Mapping[str, str], names: Mapping[str, list[str]]
) -> None:
    """A table may lack a modality, but not because its column goes by another name."""
    absent = [role for role in ("image", "text") if role in names and role not in columns]
    unused = [key for key in table.columns if key not in columns.values()]
    for record in itertools.islice(
        table.records(), suggestion.SAMPLED_ROWS if absent and unused else 0
    ):
        for key in unused:
            if (role := _looks_like(key, record.cells.get(key))) in absent:
                raise UserError(
                    f"{_lacks(table, names[role][0])} If {key!r} holds the {role}s, rename it or "
                    f"set data.columns.{role}={key}. If there are none, add an empty column. "
                    + suggestion.advice(table, columns)
                )


def _looks_like(column: str, cell: Any) -> str | None:
    if (kind := suggestion.kind_of(cell)) in IMAGE_TEXT:
        return kind
    return next((role for role in ("image", "text") if role in column and cell), None)


def _split(cell: Any) -> str:
    name = name_in(cell, "split")
    if name.casefold() not in SPLIT_NAMES:
        raise BadCell(f"its split is {name!r}, not train, val or test")
    return SPLIT_NAMES[name.casefold()]


def labels_in(cell: Any, separator: str) -> tuple[str, ...] | None:
    if tables.is_blank(cell):
        return None
    if isinstance(cell, str) and re.match(r"""\s*\[(['"\]]|[\d\s,.]+\]\s*$)""", cell):
        cell = _parse_list(cell)
    parts = cell if isinstance(cell, list) else labels.split(text_in(cell, "label"), separator)
    names = [" ".join(unicodedata.normalize("NFC", name_in(x, "label")).split()) for x in parts]
    if len(set(names)) < len(names) and set(names) <= labels.FLAGS:
        raise BadCell(f"its labels are {labels.NOT_FLAGS}")
    return tuple(dict.fromkeys(filter(None, names)))


def _parse_list(cell: str) -> list[Any]:
    """Reads a list as pandas writes it into a CSV file."""
    if not re.search("['\"]", cell):  # Numbers, which NumPy separates by spaces alone.
        return re.findall(r"[\d.]+", cell)
    try:
        # Python would join NumPy's ['a' 'b'] into one string.
        return list(ast.literal_eval(cell.strip().replace("' '", "', '").replace("'\n '", "', '")))
    except (ValueError, SyntaxError, RecursionError, TypeError):
        raise BadCell(f"its label {cell[:100]!r} starts like a list but is not one") from None
