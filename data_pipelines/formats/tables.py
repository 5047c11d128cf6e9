"""Streams the records of a table: delimited text, JSON, a workbook, Parquet or Arrow.

PyArrow reads the columnar formats. Text goes through `csv` and `json`, since PyArrow's parsers let
one stray quote swallow the rows after it, and refuse a column that mixes 7 and "007".
"""

import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files, workbooks

if TYPE_CHECKING:
    import pyarrow as pa

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_COLUMNAR = (".parquet", ".arrow")
_HEADER_SEARCH_LINES = 50
_ROWS_AT_ONCE = 64  # Few, since they may hold images.
FOLDER = b"mmprompt.folder"  # In the metadata of a frame's copy: where the frame's files are.

_Grid = Iterable[tuple[str, Sequence[Any]]]  # Each row's location, for messages, and its cells.


class JsonNumber(str):
    """Holds a JSON number as it was written, so that 1.10 stays so. Its point is a decimal one."""


class JsonInteger(str):
    """Holds a JSON integer as it was written, however many digits it has."""


_parse_json = functools.partial(json.loads, parse_int=JsonInteger, parse_float=JsonNumber)


@dataclasses.dataclass(frozen=True)
class Record:
    """Holds one row of a table."""

    where: str  # Rows are counted as a spreadsheet counts them.
    cells: dict[str, Any]  # By `column_key`; an empty cell may be left out.
    problem: str = ""  # Why the row cannot be used, if it cannot.
    # The keys of a JSON object, as they were written.
    names: Iterable[str] = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True)
class TableFile:
    """Holds an opened table: its columns, and a way to read its rows."""

    path: epath.Path
    columns: list[str]  # As `column_key` gives them.
    records: Callable[[], Iterator[Record]]  # Streams anew at each call. Some may be all blank.
    note: str = ""  # What was chosen in reading it.
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By `column_key`.

    def spelling(self, key: str) -> str:
        """Returns a column's name as the user wrote it, for a message."""
        return self.spellings.get(key, key)


def spellings_of(names: Iterable[Any]) -> dict[str, str]:
    """Returns the names of columns by their `column_key`."""
    return {column_key(name): " ".join(str(name).split()).lstrip("\ufeff") for name in names}


def column_key(name: Any) -> str:
    """Returns the form in which "Image Path", "image_path" and " imagepath" are the same name."""
    folded = str(name).casefold().replace(" ", "").replace("_", "")
    return folded if folded.isprintable() else "".join(filter(str.isprintable, folded))


def is_blank(cell: Any) -> bool:
    """Returns whether a cell is empty: None, NaN, pandas' missing values or only white space."""
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")  # Those of pandas.


def is_table(path: epath.Path) -> bool:
    """Returns whether a file's suffix is that of a table that can be read."""
    is_text = files.unpacked(path).suffix.lower() in _DELIMITED + _JSON
    return is_text or path.suffix.lower() in _WORKBOOKS + _COLUMNAR


def has_types(path: epath.Path) -> bool:
    """Returns whether a table's writer chose its cells' types, so that "7" is not meant as 7."""
    return files.unpacked(path).suffix.lower() not in _DELIMITED + _WORKBOOKS


def folder_of(path: epath.Path) -> epath.Path:
    """Returns where a table's relative paths start."""
    if path.suffix != ".arrow":
        return path.parent
    with files.reading(path), _open_columnar(path) as (schema, _):
        return epath.Path(os.fsdecode((schema.metadata or {}).get(FOLDER, path.parent)))


def open_table(path: epath.Path, expected: Collection[str], encoding: str = "") -> TableFile:
    """Opens a table in the format that its suffix names.

    Args:
        path: The file. One of text may be compressed.
        expected: The column names that the caller knows. In delimited text or a workbook, the
            header is the early row that has most of them, so there may be a title above it.
        encoding: The encoding of a text file, or nothing to have it detected.
    """
    if not is_table(path):
        raise UserError(
            f"{path} is not a .csv, .tsv, .xlsx, .jsonl or .parquet file. Save it as one of those."
        )
    suffix = files.unpacked(path).suffix.lower()
    keys = {column_key(name) for name in expected if name}
    if suffix in _WORKBOOKS:
        return _open_workbook(path, keys)
    if suffix in _COLUMNAR:
        with files.reading(path), _open_columnar(path) as (schema, _):
            columns = [column_key(name) for name in schema.names]
            records = functools.partial(columnar_records, path)
            return TableFile(path, columns, records, spellings=spellings_of(schema.names))
    encoding = encoding or files.encoding_of(path)
    table = _open_json(path, encoding) if suffix in _JSON else _open_delimited(path, keys, encoding)
    return dataclasses.replace(table, note=f"read as {encoding} text (data.encoding)")


def _is_empty(cells: Sequence[Any]) -> bool:
    return all(map(is_blank, cells))


def _count_expected(cells: Sequence[Any], expected: set[str]) -> int:
    """Returns how many of the expected column names are among a row's cells."""
    return len(expected.intersection(map(column_key, cells)))


def _find_header(
    path: epath.Path, rows: Sequence[Sequence[Any]], expected: set[str]
) -> tuple[int, list[str]]:
    """Returns the index of the first row with the most expected names, and its column keys."""
    filled = [row for row in rows if not _is_empty(row)]
    if not filled:
        raise UserError(f"{path} is empty.")
    header = max(filled, key=lambda row: _count_expected(row, expected))
    if not _count_expected(header, expected):
        raise UserError(
            f"{path} has no header with any of the columns {', '.join(sorted(expected))}: it "
            f"starts with {','.join(map(str, header))[:100]!r}. Add one, or give your names in "
            "data.columns."
        )
    columns = list(map(column_key, header))
    while not columns[-1]:
        columns.pop()
    return rows.index(header), columns


def _grid_records(columns: list[str], rows: _Grid, advice: str) -> Iterator[Record]:
    """Yields a record for each of the rows under a header.

    An empty line is a row only if it has a cell for every column and a filled row follows it.
    A row with more cells than the header is a bad one, whose problem ends with `advice`.
    """
    width = len(columns)
    pending_empty: list[Record] = []
    for where, cells in rows:
        is_quoted_empty_cell = width == 1 and cells == [""]
        if _is_empty(cells) and not is_quoted_empty_cell:
            if max(len(cells), 1) >= width:
                pending_empty.append(Record(where, {}))
            continue
        yield from pending_empty
        pending_empty = []
        if not _is_empty(cells[width:]):
            problem = f"it has {len(cells)} cells, but the header has {width}; {advice}"
            yield Record(where, {}, problem)
            continue
        # Files that were joined end to end repeat their header.
        keys = (column_key(str(cell)[:60]) for cell in cells)
        repeats_header = len(cells) >= width and all(map(operator.eq, keys, columns))
        if width == 1 or not repeats_header:
            yield Record(where, dict(zip(columns, cells, strict=False)))


def _open_workbook(path: epath.Path, expected: set[str]) -> TableFile:
    """Opens the one sheet of a workbook whose header has the most expected names."""
    sheets = workbooks.read(path)
    matches = {
        name: max(
            (_count_expected(row, expected) for row in rows[:_HEADER_SEARCH_LINES]), default=0
        )
        for name, rows in sheets.items()
    }
    name, *rivals = [name for name in sheets if matches[name] == max(matches.values())]
    header_index, columns = _find_header(path, sheets[name][:_HEADER_SEARCH_LINES], expected)
    if rivals:
        raise UserError(
            f"{path} has a table on sheet {name!r} and on {rivals[0]!r}. Give each its own file."
        )
    rows = [(f"{path}, row {number}", row) for number, row in enumerate(sheets[name], start=1)]
    body = rows[header_index + 1 :]
    unread = ", ".join(repr(other) for other, cells in sheets.items() if other != name and cells)
    note = f"read sheet {name!r}, and not {unread}" if unread else ""
    records = functools.partial(_grid_records, columns, body, "name every column")
    return TableFile(path, columns, records, note, spellings_of(sheets[name][header_index]))


def _open_delimited(path: epath.Path, expected: set[str], encoding: str) -> TableFile:
    """Opens a CSV or TSV file, with the header and separator that give the most expected names."""
    csv.field_size_limit(2**31 - 1)  # Long texts are refused later, with their row.
    separators = ",;\t|" if files.unpacked(path).suffix.lower() == ".csv" else "\t,;|"
    with files.open_text(path, encoding, "surrogateescape") as text:
        candidates = [
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            for line in itertools.islice(text, _HEADER_SEARCH_LINES)
            for separator in separators
        ]
    best, columns = _find_header(path, candidates, expected)
    header_line, separator_index = divmod(best, len(separators))
    separator = separators[separator_index]
    skip = header_line + 1
    quoted = True
    try:
        _check_quotes(path, encoding, separator, skip, len(columns))
    except UserError:
        if separator != "\t":
            raise
        quoted = False  # Spreadsheets quote a TSV file's cells; most other programs do not.

    def records() -> Iterator[Record]:
        rows = _delimited(path, encoding, separator, skip, quoted)
        return _grid_records(columns, rows, f"put quotes round text that holds {separator!r}")

    return TableFile(path, columns, records, spellings=spellings_of(candidates[best]))


def _check_quotes(path: epath.Path, encoding: str, separator: str, skip: int, width: int) -> None:
    """Raises a `UserError` at the first stray quote after `skip` lines.

    Two stray quotes can pair up into a valid cell that swallows the rows between them. That shows
    where every line by itself looks like a row of `width` cells.
    """
    with files.open_text(path, encoding, "surrogateescape") as text:
        lines = itertools.islice(text, skip, None)
        separator_counts = {line.count(separator) for line in lines if line.strip()}
    lines_are_rows = 0 not in separator_counts and (
        separator == "\t" or separator_counts == {width - 1}
    )
    holds_cells = re.compile(re.escape(separator) + r"\S")
    for where, cells in _delimited(path, encoding, separator, skip):
        if lines_are_rows and any("\n" in cell and holds_cells.search(cell) for cell in cells):
            raise _stray_quote(where)


def _stray_quote(where: str) -> UserError:
    """Returns the error for a quote that opens a cell and never closes it."""
    return UserError(
        f"{where}: a cell starts with a quote but does not end with one. "
        'Put the whole cell in quotes, and write a quote inside it as "".'
    )


def _delimited(
    path: epath.Path, encoding: str, separator: str, skip: int = 0, quoted: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and cells of each row after `skip` lines. Quotes count if `quoted`."""
    number = skip
    with files.open_text(path, encoding, "surrogateescape") as text:
        reader = csv.reader(
            itertools.islice(text, skip, None),
            delimiter=separator,
            quotechar='"' if quoted else None,
            strict=True,
            skipinitialspace=True,
        )
        try:
            for cells in reader:
                number += 1
                where = f"{path}, row {number}"
                files.require_decoded("".join(cells), where, encoding)
                yield where, cells
        except csv.Error:
            raise _stray_quote(f"{path}, row {number + 1}") from None


def delimited_rows(
    path: epath.Path, encoding: str = "", separator: str = ","
) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and cells of each row that is not empty, in a file without a header."""
    rows = _delimited(path, encoding or files.encoding_of(path), separator)
    return ((where, cells) for where, cells in rows if not _is_empty(cells))


def _open_json(path: epath.Path, encoding: str) -> TableFile:
    """Opens a JSON array of objects, or JSON lines. Every key that occurs is a column."""
    with files.open_text(path, encoding, "surrogateescape") as text:
        is_array = text.read(1000).lstrip().startswith("[")
    records = functools.partial(_json_array if is_array else _json_lines, path, encoding)
    spellings = spellings_of({name: None for record in records() for name in record.names})
    if not spellings:
        first = next((record for record in records() if record.problem), None)
        if first is None:
            raise UserError(f"{path} is empty.")
        raise UserError(
            f"{first.where}: {first.problem}. Give an array of objects, or one object on each line."
        )
    return TableFile(path, list(spellings), records, spellings=spellings)


def _json_array(path: epath.Path, encoding: str) -> Iterator[Record]:
    """Yields a record for each entry of a JSON array."""
    try:
        with files.open_text(path, encoding) as text:
            entries = _parse_json(text.read())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    for number, entry in enumerate(entries, start=1):
        yield _json_record(f"{path}, entry {number}", entry)


def _json_lines(path: epath.Path, encoding: str) -> Iterator[Record]:
    """Yields a record for each line that is not blank. Invalid JSON is that record's problem."""
    with files.open_text(path, encoding, "surrogateescape") as text:
        for number, line in enumerate(text, start=1):
            where = f"{path}, line {number}"
            files.require_decoded(line, where, encoding)
            try:
                if line.strip():
                    yield _json_record(where, _parse_json(line))
            except (ValueError, RecursionError) as error:
                yield Record(where, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _json_record(where: str, content: Any) -> Record:
    """Returns a parsed JSON object as a record, and any other value as a bad one."""
    if not isinstance(content, dict):
        return Record(where, {}, "it is not a JSON object")
    cells = {column_key(key): value for key, value in content.items()}
    if len(cells) < len(content):
        return Record(where, cells, "two of its keys differ only in case or spaces", content)
    return Record(where, cells, names=content)


def import_arrow(purpose: str) -> Any:
    """Returns the `pyarrow` module, or raises a `UserError` that says `purpose` needs it."""
    try:  # It is large, so an export's list of packages leaves it out.
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{purpose} needs: pip install pyarrow") from None
    return pyarrow


@contextlib.contextmanager
def _open_columnar(
    path: epath.Path, columns: Collection[str] = ()
) -> Iterator[tuple["pa.Schema", Iterator["pa.RecordBatch"]]]:
    """Opens a Parquet or Arrow file, and yields its schema and an iterator over its batches.

    If `columns` are named, an Arrow file's other columns may be left unread.
    """
    pa = import_arrow(f"Reading {path}")
    is_parquet = path.suffix.lower() == ".parquet"
    # An Arrow file may be one batch of gigabytes, which only a memory map can read piecemeal.
    mapped = files.is_local(path) and not is_parquet
    try:
        with pa.memory_map(os.fspath(path)) if mapped else path.open("rb") as file:
            if is_parquet:
                parquet = pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield parquet.schema_arrow, parquet.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            elif files.read_range(path, 0, 6) == b"ARROW1":
                names = pa.ipc.open_file(file).schema.names
                indices = [index for index, name in enumerate(names) if name in columns]
                options = pa.ipc.IpcReadOptions(included_fields=indices)
                arrow = pa.ipc.open_file(file, options=options)
                yield arrow.schema, map(arrow.get_batch, range(arrow.num_record_batches))
            else:
                stream = pa.ipc.open_stream(file)  # As Hugging Face's `save_to_disk` writes.
                yield stream.schema, iter(stream)
    except pa.ArrowException as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} is damaged, or is no {kind} file: {error}") from None


def columnar_records(path: epath.Path, columns: Collection[str] = ()) -> Iterator[Record]:
    """Yields the rows of a Parquet or Arrow file. Naming `columns` lets the others stay unread."""
    with files.reading(path), _open_columnar(path, columns) as (schema, batches):
        keys = [column_key(name) for name in schema.names]
        class_names = _hugging_face_classes(schema)
        for number, values in enumerate(_python_rows(batches), start=1):
            cells = dict(zip(keys, values, strict=True))
            for key, names in class_names.items():
                cell = cells.get(key)
                cells[key] = [*map(names.get, cell)] if isinstance(cell, list) else names.get(cell)
            yield Record(f"{path}, row {number}", cells)


def _python_rows(batches: Iterable["pa.RecordBatch"]) -> Iterator[tuple[Any, ...]]:
    """Yields each row of Arrow batches as Python values, converting only a few rows at a time."""
    for batch in batches:
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            columns = batch.slice(start, _ROWS_AT_ONCE).columns
            yield from zip(*(column.to_pylist() for column in columns), strict=True)


def _hugging_face_classes(schema: "pa.Schema") -> dict[str, dict[Any, str]]:
    """Returns the class names by number for each of a Hugging Face dataset's label columns.

    Such a dataset stores a label as a number, with -1 for none, and the names in its schema.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    classes = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            classes[column_key(column)] = dict(enumerate(feature["names"]))
    return classes
