"""Streams the records of CSV, TSV, JSON Lines, Parquet and Arrow files.

PyArrow reads the binary formats. Text goes through `csv` and `json`, since PyArrow's parsers let
one stray quote swallow the rows after it, and refuse a column that mixes 7 and "007".
"""

import contextlib
import csv
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_DELIMITED, *_JSON_LINES, ".parquet", ".arrow")
_HEADER_SEARCH_LINES = 50
_ROWS_AT_ONCE = 64  # Few, since they may hold images.


@dataclasses.dataclass(frozen=True)
class Record:
    where: str  # Rows are counted as a spreadsheet counts them.
    cells: dict[str, Any]  # By `column_key`; an empty cell may be left out.
    problem: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    path: epath.Path
    columns: list[str]  # As `column_key` gives them.
    records: Callable[[], Iterator[Record]]  # Streams anew at each call, without empty rows.


def column_key(name: str) -> str:
    """Makes "Image Path", "image_path" and " imagepath" the same."""
    return "".join(name.casefold().replace("_", " ").replace("\ufeff", "").split())


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def open_table(path: epath.Path, expected: Collection[str], encoding: str = "") -> Table:
    """The header of a CSV file is the early line that names most of the `expected` columns."""
    suffix = path.suffix.lower()
    with files.reading(path):
        if suffix in _DELIMITED:
            keys = {column_key(name) for name in expected if name}
            return _open_delimited(path, keys, encoding or files.encoding_of(path))
        if suffix in _JSON_LINES:
            return _open_json_lines(path, encoding or files.encoding_of(path))
        if suffix in SUFFIXES:
            with _open_columnar(path) as (schema, _):
                columns = [column_key(name) for name in schema.names]
            return Table(path, columns, lambda: columnar_records(path))
    raise UserError(
        f"{path} is not a .csv, .tsv, .jsonl or .parquet file. Save it as one of those."
    )


def _open_delimited(path: epath.Path, expected: set[str], encoding: str) -> Table:
    csv.field_size_limit(2**31 - 1)  # Long texts are refused later, with their row.
    with files.open_text(path, encoding) as text:
        head = list(itertools.islice(text, _HEADER_SEARCH_LINES))
    if not "".join(head).strip("\ufeff \t\n"):
        raise UserError(f"{path} is empty.")
    candidates = [
        (above, separator, list(map(column_key, next(_split([line], separator, strict=False)))))
        for above, line in enumerate(head)
        for separator in (",;\t|" if path.suffix.lower() == ".csv" else "\t,;|")
    ]
    above, separator, columns = max(candidates, key=lambda c: len(expected.intersection(c[2])))
    if not expected.intersection(columns):
        raise UserError(
            f"{path} has no header with any of the columns {', '.join(sorted(expected))}: it "
            f"starts with {head[0].strip()[:100]!r}. Add one, or give your names in data.columns."
        )
    while not columns[-1]:
        columns.pop()
    quoted = separator != "\t" or _is_well_quoted(path, encoding, above)

    def records() -> Iterator[Record]:
        for where, cells in delimited_rows(path, encoding, separator, above + 1, quoted):
            if any(cell.strip() for cell in cells[len(columns) :]):
                cause = f"it has {len(cells)} cells, but the header has {len(columns)}"
                yield Record(where, {}, f"{cause}; put quotes round text that holds {separator!r}")
            elif not _repeats_header(cells, columns):
                yield Record(where, dict(zip(columns, cells, strict=False)))

    return Table(path, columns, records)


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """As in files that were joined end to end."""
    return len(columns) > 1 and list(map(column_key, cells[: len(columns)])) == columns


def _split(
    lines: Iterable[str], separator: str, strict: bool = True, quoted: bool = True
) -> Iterator[list[str]]:
    quote = '"' if quoted else None
    return csv.reader(
        lines, delimiter=separator, quotechar=quote, strict=strict, skipinitialspace=True
    )


def _is_well_quoted(path: epath.Path, encoding: str, above: int) -> bool:
    """Spreadsheets quote the cells of a TSV file; most other programs write quotes as they are."""
    try:
        with files.open_text(path, encoding) as text:
            for _ in _split(itertools.islice(text, above, None), "\t"):
                pass
    except csv.Error:
        return False
    return True


def delimited_rows(
    path: epath.Path, encoding: str = "", separator: str = ",", skip: int = 0, quoted: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row that is not empty, after `skip` lines."""
    number = skip
    with files.reading(path), files.open_text(path, encoding) as text:
        try:
            for cells in _split(itertools.islice(text, skip, None), separator, quoted=quoted):
                number += 1
                if any(cell.strip(" \t\n\xa0\x1a") for cell in cells):  # DOS ends a file in 1A.
                    yield f"{path}, row {number}", cells
        except csv.Error:
            raise UserError(
                f"{path}, row {number + 1}: a cell starts with a quote but does not end with one. "
                'Put the whole cell in quotes, and write a quote inside it as "".'
            ) from None


def _open_json_lines(path: epath.Path, encoding: str) -> Table:
    def records() -> Iterator[Record]:
        with files.reading(path), files.open_text(path, encoding) as text:
            for number, line in enumerate(text, start=1):
                if line := line.strip("\ufeff\x1a \t\n"):
                    record = _parse_json_line(f"{path}, line {number}", line)
                    if record.problem or not all(map(is_blank, record.cells.values())):
                        yield record

    columns = list({key: None for record in records() for key in record.cells})
    if not columns:
        first = next(records(), None)
        if first is None:
            raise UserError(f"{path} is empty.")
        raise UserError(f"{first.where}: {first.problem}. JSON Lines has one object on each line.")
    return Table(path, columns, records)


def _parse_json_line(where: str, line: str) -> Record:
    try:
        content = json.loads(line, parse_int=str, parse_float=str)  # Numbers stay as written.
    except (ValueError, RecursionError) as error:
        return Record(where, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")
    if not isinstance(content, dict):
        return Record(where, {}, "it is not a JSON object")
    cells = {column_key(key): value for key, value in content.items()}
    if len(cells) < len(content):
        return Record(where, cells, "two of its keys differ only in case or spaces")
    return Record(where, cells)


@contextlib.contextmanager
def _open_columnar(
    path: epath.Path, columns: Collection[str] = ()
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    is_parquet = path.suffix.lower() == ".parquet"
    # An Arrow file may be one batch of gigabytes, which only a memory map can read piecemeal.
    mapped = files.is_local(path) and not is_parquet
    try:
        with pa.memory_map(os.fspath(path)) if mapped else path.open("rb") as file:
            if is_parquet:
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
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
                    if not all(map(is_blank, cells.values())):
                        yield Record(where, cells)


def _hugging_face_classes(schema: pa.Schema) -> dict[str, dict[Any, str]]:
    """Hugging Face datasets store a label as a number (-1 for none) and its names in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    classes = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            classes[column_key(column)] = dict(enumerate(feature["names"]))
    return classes
