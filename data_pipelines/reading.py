"""Opens the data that the settings name, and reads rows to predict. It needs no TensorFlow."""

import dataclasses
import functools
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from data_pipelines.dataset import RULES_VERSION, DataRules, FeatureSpec
from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.inputs import Input
from data_pipelines.modalities import data_frames, feature_files
from data_pipelines.modalities.feature_files import FeatureFile
from data_pipelines.modalities.kinds import KINDS
from data_pipelines.modalities.preprocess import EncodedRow, Preprocessor
from data_pipelines.settings import WITH_FEATURES, DataSettings
from data_pipelines.sources import demo, table, table_rows, user_source
from data_pipelines.sources.benchmarks import food101, hateful_memes, mmimdb, mosei, video_qa
from data_pipelines.sources.extras import RowExtras
from data_pipelines.sources.row_reader import MissingCells, RowReader, TrainingValues
from data_pipelines.sources.rows import BadRows, OpenedSource, mark_repeated_ids

logger = logging.getLogger(__name__)

# By `data.name`, the module whose `source` opens data of that form.
_SOURCE_MODULES = {
    "table": table,
    "mmimdb": mmimdb,
    "food101": food101,
    "hateful_memes": hateful_memes,
    "mosei": mosei,
    **dict.fromkeys(video_qa.CHOICES, video_qa),
}


def open_source(settings: DataSettings, rules_version: int = RULES_VERSION) -> OpenedSource:
    """Opens the dataset that the settings name, without reading its rows yet.

    Args:
        settings: The `data.*` settings.
        rules_version: The version of the data rules of the run that the rows are for.

    Raises:
        UserError: If a setting would be ignored, or the path does not hold such data.
    """
    settings.refuse_unused()
    if settings.name == "demo":
        return demo.source(settings)
    if settings.name not in _SOURCE_MODULES:
        return user_source.source(settings)
    if not settings.path:
        raise UserError("Say where the data is, with --config.data.path=FOLDER.")
    path = files.resolve(settings.path)
    with files.reading(path):
        if not path.exists():
            raise UserError(f"data.path is {path}, which does not exist.")
        if settings.name == "table":
            return table.source(settings, functools.partial(_open_rows, version=rules_version))
        return _SOURCE_MODULES[settings.name].source(settings)


def match_columns(
    settings: DataSettings, rules_version: int
) -> tuple[dict[str, list[str]], list[str]]:
    """Finds out which columns of the tables at `data.path` training would read.

    Returns:
        The keys of the columns that are read, by the name of each table's file, and the notes on
        the columns that are unread or absent.

    Raises:
        UserError: If a table lacks columns that it needs, or seems to have them by other names.
    """
    read_columns = {}

    def open_rows(extras: RowExtras, path: epath.Path) -> table_rows.RowTable:
        opened = _open_rows(extras, path, rules_version)
        read_columns[path.name] = opened.read_columns
        return opened

    notes = table.source(settings, open_rows).notes()  # This opens every table.
    return read_columns, notes


def _open_rows(extras: RowExtras, path: epath.Path, version: int) -> table_rows.RowTable:
    """Opens one of the user's tables to train on or to score, under this version of the rules."""
    opened = extras.open_rows(path)
    if version < 3:
        return dataclasses.replace(opened, rules_version=version, training_values=None)
    table_rows.refuse_lost_columns(opened)
    return opened


def open_inputs(
    location: files.Location,
    settings: DataSettings,
    specs: Sequence[FeatureSpec] = (),
    choices: int = 0,
    features: str | None = None,
) -> table_rows.RowTable:
    """Opens a table to predict, together with its feature files.

    Args:
        location: The table, or a folder of images.
        settings: The data settings of the trained model.
        specs: The features that the model reads.
        choices: The number of candidates of a multiple-choice task, and otherwise 0.
        features: The feature files, as NAME=PATH between commas. None looks beside the table.
    """
    path = files.resolve(location)
    if tables_within := table.tables_in(path):
        raise UserError(f"{path} is a folder. Give a table, such as {tables_within[0]}.")
    folder = tables.folder_of(path)
    widths = {spec.name: spec.width for spec in specs}
    if features is None:
        names = list(widths)
        if settings.inputs:  # Features for which there is no file are in the table's own cells.
            in_files = settings.feature_paths | feature_files.present_in(folder, names)
            names = [name for name in names if name in in_files]
        paths = feature_files.beside(folder / path.name, settings.features, names)
    else:
        paths = feature_files.paths_in_flag(features, widths)
    opened_files = [FeatureFile(name, paths[name], widths[name]) for name in paths]
    extras = RowExtras(settings, folder, opened_files, choices)
    # A benchmark may have its own way to open a table.
    open_rows = getattr(_SOURCE_MODULES.get(settings.name), "open_rows", RowExtras.open_rows)
    return open_rows(extras, path, labelled=False)


def read_inputs(
    opened: table_rows.RowTable,
    settings: DataSettings,
    preprocessor: Preprocessor,
    split: str | None = None,
) -> Iterator[tuple[str, EncodedRow]]:
    """Yields the id of each row of a table to predict, with its example and its notes.

    With `data.bad_rows=error`, nothing more is yielded after a bad row. The later rows are only
    checked, so that one error can list all the bad ones.

    Args:
        opened: The table to predict, from `open_inputs`.
        settings: The data settings of the trained model.
        preprocessor: The model's preprocessor.
        split: Keeps only the rows whose split column names this split.
    """
    path = opened.table.path
    if split is not None and "split" not in opened.columns:
        raise UserError(f"{path} has no split column to select the {split} rows by.")
    rules = preprocessor.rules or DataRules()
    training_values = _training_values(settings, rules)
    opened = dataclasses.replace(
        opened, rules_version=rules.version, training_values=training_values
    )
    if rules.version >= 3:
        table_rows.refuse_lost_columns(opened)
    elif opened.absent_columns:
        absent = opened.quoted(opened.absent_columns)
        logger.warning("There is no column %s, so its cells count as empty.", absent)
    rows = opened.rows(split=table_rows.SPLIT_NAMES.get(split, split) if split else None)
    if not opened.by_position:
        rows = mark_repeated_ids(rows)

    bad_rows = BadRows(settings.bad_rows)
    has_rows = False
    bad_is_missing = settings.bad_rows == "missing"
    for row, encoded in preprocessor.interpret_all(rows, bad_is_missing, settings.workers):
        bad_rows.add(row.where, encoded.problem)
        has_rows = has_rows or not row.is_empty
        if not bad_rows.fatal:
            yield row.id, encoded
    for note in opened.notes():
        logger.info("%s: %s.", path.name, note)
    bad_rows.settle()
    if not (has_rows or opened.by_position):
        raise UserError(f"{path} has no {split} rows." if split else f"{path} has no rows.")


def read_frame(
    frame: Any,
    settings: DataSettings,
    preprocessor: Preprocessor,
    specs: Sequence[FeatureSpec] = (),
    choices: int = 0,
    folder: files.Location = ".",
) -> Iterator[EncodedRow]:
    """Yields the example and the notes of each row of a data frame, in order.

    The frame is written to an Arrow file and read as any other table is. Its relative paths start
    from `folder`. The other arguments are those of `open_inputs` and `read_inputs`.
    """
    with tempfile.TemporaryDirectory() as scratch, data_frames.naming_frames(scratch):
        path = files.resolve(scratch) / "given.arrow"
        rules = preprocessor.rules or DataRules()
        data_frames.write(frame, path, settings, files.resolve(folder), rules.version)
        opened = dataclasses.replace(open_inputs(path, settings, specs, choices), by_position=True)
        for _, encoded in read_inputs(opened, settings, preprocessor):
            yield encoded


def row_reader(
    settings: DataSettings, preprocessor: Preprocessor, inputs: Iterable[Input]
) -> RowReader:
    """Returns the reader for rows to predict that come one by one, and not in a table.

    Args:
        settings: The data settings of the trained model.
        preprocessor: The model's preprocessor, whose rules say what training read.
        inputs: The model's inputs. One that has no column is read from a column of its own name.
    """
    input_columns = {
        entry.name: (KINDS[entry.kind], entry.columns or (entry.name,)) for entry in inputs
    }
    # These benchmarks' tables have no markers, so rows that come in another way have none either.
    markers = () if settings.name in WITH_FEATURES else settings.markers
    rules = preprocessor.rules or DataRules()
    missing = MissingCells(markers, _training_values(settings, rules))
    return RowReader(input_columns, missing, rules_version=rules.version, is_predicting=True)


def _training_values(settings: DataSettings, rules: DataRules) -> TrainingValues:
    """Returns the categories and the quantiles that training kept of each table input's columns.

    A number that stands for a gap is the least or the greatest of its column, or a common one, so
    it is among the quantiles if training read it as a value. From version 3 it never does.
    """
    fitted = dict(rules.fitted) if rules.version < 3 else {}
    values = {}
    for entry in settings.modalities:
        if entry.kind == "table" and entry.name in fitted:
            for column in json.loads(fitted[entry.name])["columns"]:
                key = tables.column_key(column["name"])
                values[key] = {*column["knots"], *column["categories"]}
    return values
