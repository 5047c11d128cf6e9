"""Reads the table that `predict` is given. Needs no TensorFlow."""

from collections.abc import Callable, Iterator

from etils import epath

from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table_rows
from data_pipelines.sources.row_encoding import encode_rows
from data_pipelines.sources.rows import BadRows, mark_repeated_ids


def read_inputs(
    path: files.Location,
    settings: DataSettings,
    preprocessor: Preprocessor,
    split: str | None = None,
    open_rows: Callable[[epath.Path], table_rows.RowTable] | None = None,
) -> Iterator[tuple[str, Example | None]]:
    """Yields each row's id and example, or None for a row that `settings.bad_rows` skips.

    Under the default policy nothing more is yielded after a bad row; the rest are only checked,
    for one error that lists them all. `split` keeps the rows whose split column says so.
    """
    source = files.resolve(path)
    if source.is_dir():
        raise UserError(f"{source} is a folder. Give a table, such as {source / 'test.csv'}.")
    table = open_rows(source) if open_rows else table_rows.open_rows(source, settings, False)
    if split is not None and "split" not in table.columns:
        raise UserError(f"{source} has no split column to select the {split} rows by.")
    bad_rows = BadRows(settings.bad_rows)
    rows = mark_repeated_ids(table.rows(split=split and table_rows.SPLIT_NAMES.get(split, split)))
    result = None
    for result in encode_rows(rows, preprocessor, bad_rows, settings.workers):
        if not bad_rows.fatal:
            yield result.row.id, result.example
    bad_rows.settle()
    if result is None:
        raise UserError(f"{source} has no {f'{split} ' if split else ''}rows.")
