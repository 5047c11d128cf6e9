"""Reads the table that `predict` is given. Needs no TensorFlow."""

import logging
import os
from collections.abc import Callable, Iterator

from etils import epath

from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.formats import files, image_folders
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table, table_rows
from data_pipelines.sources.row_encoding import encode_rows
from data_pipelines.sources.rows import MAX_NAME_CHARACTERS, BadRows, mark_repeated_ids

Opener = Callable[[epath.Path], table_rows.RowTable]


def read_inputs(
    path: files.Location,
    settings: DataSettings,
    preprocessor: Preprocessor,
    split: str | None = None,
    open_rows: Opener | None = None,
) -> Iterator[tuple[str, Example | None]]:
    """Yields each row's id and example, or None for a row that is empty or skipped.

    Under the default policy nothing more is yielded after a bad row; the rest are only checked,
    for one error that lists them all. `split` keeps the rows whose split column says so.
    """
    source = files.resolve(path)
    opened = _open(source, settings, open_rows)
    if split is not None and "split" not in opened.columns:
        raise UserError(f"{source} has no split column to select the {split} rows by.")
    bad_rows = BadRows(settings.bad_rows)
    rows = mark_repeated_ids(opened.rows(split=split and table_rows.SPLIT_NAMES.get(split, split)))
    has_rows = False
    for result in encode_rows(rows, preprocessor, bad_rows, settings.workers):
        has_rows |= not result.row.is_empty
        if not bad_rows.fatal:
            yield result.row.id, result.example
    for note in opened.notes():
        logging.getLogger(__name__).info("%s: %s.", source.name, note)
    bad_rows.settle()
    if not has_rows:
        raise UserError(f"{source} has no {f'{split} ' if split else ''}rows.")


def files_named(
    path: files.Location, settings: DataSettings, open_rows: Opener | None = None
) -> Iterator[str]:
    """Yields the table, the files read with it, and what each cell would be as a path."""
    source = files.resolve(path)
    opened, folder = _open(source, settings, open_rows), os.fspath(source.parent)
    for file in (source, *opened.files):
        yield from map(str, image_folders.files_under(file) if file.is_dir() else [file])
    for record in opened.table.records():
        for cell in record.cells.values():
            name = cell.get("path") if isinstance(cell, dict) else cell
            if isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS and "\0" not in name:
                named = table_rows.path_in(name, folder)
                yield from [named] if files.is_local(named) or named.startswith("gs://") else []


def _open(
    source: epath.Path, settings: DataSettings, open_rows: Opener | None
) -> table_rows.RowTable:
    if within := table.tables_in(source):
        raise UserError(f"{source} is a folder. Give a table, such as {within[0]}.")
    return open_rows(source) if open_rows else table_rows.open_rows(source, settings, False)
