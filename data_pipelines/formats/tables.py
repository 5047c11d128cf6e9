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
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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

_Grid = Iterable[tuple[str, Sequence[Any]]]  # Each row's place and cells.


class JsonNumber(str):
    """As it was written, so that 1.10 stays so. Its point is known to be a decimal one."""


_parse_json = functools.partial(json.loads, parse_int=str, parse_float=JsonNumber)


@dataclasses.dataclass(frozen=True)
class Record:
    where: str  # Rows are counted as a spreadsheet counts them.
    cells: dict[str, Any]  # By `column_key`; an empty cell may be left out.
    problem: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    path: epath.Path
    columns: list[str]  # As `column_key` gives them.
    records: Callable[[], Iterator[Record]]  # Streams anew at each call. Some may be all blank.
    note: str = ""  # What was chosen in reading it.


def column_key(name: Any) -> str:
    """Makes "Image Path", "image_path" and " imagepath" the same."""
    return "".join(x for x in str(name).casefold() if x.isprintable() and x not in " _")


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if isinstance(cell, float | np.floating):
        return bool(np.isnan(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")  # Those of pandas.


def is_table(path: epath.Path) -> bool:
    is_text = files.unpacked(path).suffix.lower() in _DELIMITED + _JSON
    return is_text or path.suffix.lower() in _WORKBOOKS + _COLUMNAR


def folder_of(path: epath.Path) -> epath.Path:
    """Returns where a table's relative paths start."""
    if path.suffix != ".arrow":
        return path.parent
    with files.reading(path), _open_columnar(path) as (schema, _):
        return epath.Path(os.fsdecode((schema.metadata or {}).get(FOLDER, path.parent)))


def open_table(path: epath.Path, expected: Collection[str], encoding: str = "") -> Table:
    """The header of a grid is the early row that names most of the `expected` columns."""
    if not is_table(path):
        raise UserError(
            f"{path} is not a .csv, .tsv, .xlsx, .jsonl or .parquet file. Save it as one of those."
        )
    suffix, keys = files.unpacked(path).suffix.lower(), {column_key(x) for x in expected if x}
    if suffix in _WORKBOOKS:
        return _open_workbook(path, keys)
    if suffix in _COLUMNAR:
        with files.reading(path), _open_columnar(path) as (schema, _):
            return Table(path, [*map(column_key, schema.names)], lambda: columnar_records(path))
    encoding = encoding or files.encoding_of(path)
    table = _open_json(path, encoding) if suffix in _JSON else _open_delimited(path, keys, encoding)
    return dataclasses.replace(table, note=f"read as {encoding} text (data.encoding)")


def _header(
    path: epath.Path, rows: Sequence[Sequence[Any]], expected: set[str]
) -> tuple[int, list[str]]:
    """Returns which of the rows is the header, and its columns."""
    filled = [row for row in rows if not all(map(is_blank, row))]
    if not filled:
        raise UserError(f"{path} is empty.")
    best = max(filled, key=lambda row: len(expected.intersection(map(column_key, row))))
    columns = list(map(column_key, best))
    if not expected.intersection(columns):
        raise UserError(
            f"{path} has no header with any of the columns {', '.join(sorted(expected))}: it "
            f"starts with {','.join(map(str, best))[:100]!r}. Add one, or give your names in "
            "data.columns."
        )
    while not columns[-1]:
        columns.pop()
    return rows.index(best), columns


def _under_header(columns: list[str], rows: _Grid, advice: str) -> Iterator[Record]:
    """An empty line is a row only where it has every column, and is not padding at the end."""
    width, empty = len(columns), []
    for where, cells in rows:
        if all(map(is_blank, cells)) and not (width == 1 and cells == [""]):
            empty += [Record(where, {})] * (max(len(cells), 1) >= width)
            continue
        yield from empty
        empty = []
        if not all(map(is_blank, cells[width:])):
            yield Record(
                where, {}, f"it has {len(cells)} cells, but the header has {width}; {advice}"
            )
        elif width == 1 or [column_key(str(cell)[:60]) for cell in cells[:width]] != columns:
            # Files that were joined end to end repeat their header.
            yield Record(where, dict(zip(columns, cells, strict=False)))


def _open_workbook(path: epath.Path, expected: set[str]) -> Table:
    sheets = workbooks.read(path)
    matches = {
        name: max(
            (len(expected & {*map(column_key, row)}) for row in rows[:_HEADER_SEARCH_LINES]),
            default=0,
        )
        for name, rows in sheets.items()
    }
    name, *rivals = [name for name in sheets if matches[name] == max(matches.values())]
    above, columns = _header(path, sheets[name][:_HEADER_SEARCH_LINES], expected)
    if rivals:
        raise UserError(
            f"{path} has a table on sheet {name!r} and on {rivals[0]!r}. Give each its own file."
        )
    rows = [(f"{path}, row {number}", row) for number, row in enumerate(sheets[name], start=1)]
    records = functools.partial(_under_header, columns, rows[above + 1 :], "name every column")
    others = ", ".join(repr(other) for other, cells in sheets.items() if other != name and cells)
    return Table(path, columns, records, others and f"read sheet {name!r}, and not {others}")


def _open_delimited(path: epath.Path, expected: set[str], encoding: str) -> Table:
    csv.field_size_limit(2**31 - 1)  # Long texts are refused later, with their row.
    separators = ",;\t|" if files.unpacked(path).suffix.lower() == ".csv" else "\t,;|"
    with files.open_text(path, encoding, "surrogateescape") as text:
        head = itertools.product(itertools.islice(text, _HEADER_SEARCH_LINES), separators)
        candidates = [next(csv.reader([x], delimiter=y, skipinitialspace=True)) for x, y in head]
    best, columns = _header(path, candidates, expected)
    above, separator = best // len(separators), separators[best % len(separators)]
    rows = functools.partial(_delimited, path, encoding, separator, above + 1)
    quoted = True
    try:
        _check_quotes(path, encoding, separator, above + 1, len(columns))
    except UserError:
        if separator != "\t":
            raise
        quoted = False  # Spreadsheets quote a TSV file's cells; most other programs do not.
    advice = f"put quotes round text that holds {separator!r}"
    return Table(path, columns, lambda: _under_header(columns, rows(quoted), advice))


def _check_quotes(path: epath.Path, encoding: str, separator: str, skip: int, width: int) -> None:
    """Two stray quotes can pair up, and make one cell of lines that are each a whole row."""
    with files.open_text(path, encoding, "surrogateescape") as text:
        counts = {x.count(separator) for x in itertools.islice(text, skip, None) if x.strip()}
    lines_are_rows = 0 not in counts and (separator == "\t" or counts == {width - 1})
    holds_cells = re.compile(re.escape(separator) + r"\S")
    for where, cells in _delimited(path, encoding, separator, skip):
        if lines_are_rows and any("\n" in cell and holds_cells.search(cell) for cell in cells):
            raise _stray_quote(where)


def _stray_quote(where: str) -> UserError:
    return UserError(
        f"{where}: a cell starts with a quote but does not end with one. "
        'Put the whole cell in quotes, and write a quote inside it as "".'
    )


def _delimited(
    path: epath.Path, encoding: str, separator: str, skip: int = 0, quoted: bool = True
) -> Iterator[tuple[str, list[str]]]:
    number, quote = skip, '"' if quoted else None
    with files.open_text(path, encoding, "surrogateescape") as text:
        lines = itertools.islice(text, skip, None)
        try:
            for cells in csv.reader(
                lines, delimiter=separator, quotechar=quote, strict=True, skipinitialspace=True
            ):
                number += 1
                files.require_decoded("".join(cells), f"{path}, row {number}", encoding)
                yield f"{path}, row {number}", cells
        except csv.Error:
            raise _stray_quote(f"{path}, row {number + 1}") from None


def delimited_rows(
    path: epath.Path, encoding: str = "", separator: str = ","
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row that is not empty, for a file without a header."""
    rows = _delimited(path, encoding or files.encoding_of(path), separator)
    return (row for row in rows if not all(map(is_blank, row[1])))


def _open_json(path: epath.Path, encoding: str) -> Table:
    with files.open_text(path, encoding, "surrogateescape") as text:
        is_array = text.read(1000).lstrip().startswith("[")
    records = functools.partial(_json_array if is_array else _json_lines, path, encoding)
    columns = list({key: None for record in records() for key in record.cells})
    if not columns:
        first = next((record for record in records() if record.problem), None)
        if first is None:
            raise UserError(f"{path} is empty.")
        raise UserError(
            f"{first.where}: {first.problem}. Give an array of objects, or one object on each line."
        )
    return Table(path, columns, records)


def _json_array(path: epath.Path, encoding: str) -> Iterator[Record]:
    try:
        with files.open_text(path, encoding) as text:
            entries = _parse_json(text.read())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    return (_json_record(f"{path}, entry {n}", x) for n, x in enumerate(entries, start=1))


def _json_lines(path: epath.Path, encoding: str) -> Iterator[Record]:
    with files.open_text(path, encoding, "surrogateescape") as text:
        for number, line in enumerate(text, start=1):
            files.require_decoded(line, where := f"{path}, line {number}", encoding)
            try:
                if line.strip():
                    yield _json_record(where, _parse_json(line))
            except (ValueError, RecursionError) as error:
                yield Record(where, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _json_record(where: str, content: Any) -> Record:
    if not isinstance(content, dict):
        return Record(where, {}, "it is not a JSON object")
    cells = {column_key(key): value for key, value in content.items()}
    if len(cells) < len(content):
        return Record(where, cells, "two of its keys differ only in case or spaces")
    return Record(where, cells)


def import_arrow(purpose: str) -> Any:
    try:  # It is large, so an export's list of packages leaves it out.
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{purpose} needs: pip install pyarrow") from None
    return pyarrow


@contextlib.contextmanager
def _open_columnar(
    path: epath.Path, columns: Collection[str] = ()
) -> Iterator[tuple["pa.Schema", Iterator["pa.RecordBatch"]]]:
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
                wanted = [i for i, name in enumerate(names) if name in columns]
                arrow = pa.ipc.open_file(
                    file, options=pa.ipc.IpcReadOptions(included_fields=wanted)
                )
                yield arrow.schema, map(arrow.get_batch, range(arrow.num_record_batches))
            else:
                stream = pa.ipc.open_stream(file)  # As Hugging Face's `save_to_disk` writes.
                yield stream.schema, iter(stream)
    except pa.ArrowException as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} is damaged, or is no {kind} file: {error}") from None


def columnar_records(path: epath.Path, columns: Collection[str] = ()) -> Iterator[Record]:
    """Naming `columns` allows the others to be left unread."""
    numbers = itertools.count(1)
    with files.reading(path), _open_columnar(path, columns) as (schema, batches):
        keys = [column_key(name) for name in schema.names]
        class_names = _hugging_face_classes(schema)
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                part = [column.to_pylist() for column in batch.slice(start, _ROWS_AT_ONCE).columns]
                for values in zip(*part, strict=True):
                    where, cells = (
                        f"{path}, row {next(numbers)}",
                        dict(zip(keys, values, strict=True)),
                    )
                    for key, names in class_names.items():
                        cell = cells.get(key)
                        cells[key] = (
                            [*map(names.get, cell)] if isinstance(cell, list) else names.get(cell)
                        )
                    yield Record(where, cells)


def _hugging_face_classes(schema: "pa.Schema") -> dict[str, dict[Any, str]]:
    """Hugging Face datasets store a label as a number (-1 for none) and its names in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    classes = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            classes[column_key(column)] = dict(enumerate(feature["names"]))
    return classes
