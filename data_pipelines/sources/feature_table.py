"""Tables whose rows have features by id: a user's own, and CMU-MOSEI's label.csv."""

import dataclasses
from collections.abc import Collection, Sequence

from etils import epath

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.modalities.feature_files import Place
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources import table_rows
from data_pipelines.sources.feature_rows import Cells, Extras
from data_pipelines.sources.rows import Row
from data_pipelines.sources.table_rows import BadCell, RowTable, name_in

MOSEI_TASK = Task("regression", ("value",), "mae")


def open_plain(path: epath.Path, settings: DataSettings, labelled: bool = True) -> RowTable:
    columns = dataclasses.replace(settings.columns, image="")
    return table_rows.open_rows(path, dataclasses.replace(settings, columns=columns), labelled)


def check_key_columns(paths: Sequence[epath.Path], extras: Extras) -> None:
    """A table that fell back on its ids could find the features of other recordings under them."""
    columns = {path: open_plain(path, extras.settings).table.columns for path in paths}
    for file in extras.feature_files:
        keyed = [path for path in paths if tables.column_key(file.name) in columns[path]]
        if keyed and (others := [path for path in paths if path not in keyed]):
            raise UserError(
                f"{keyed[0]} has the keys of its {file.name} features in a column {file.name!r}, "
                f"and {others[0]} has no such column. Add it, or rename the one that has them."
            )


def open_rows(path: epath.Path, extras: Extras, labelled: bool = True) -> RowTable:
    """Features go by a row's id or, if the table has one, by the column named after them."""
    opened = open_plain(path, extras.settings, labelled)
    extras.check(opened.table)
    own_columns = {
        file.name: tables.column_key(file.name)
        for file in extras.feature_files
        if tables.column_key(file.name) in opened.table.columns
    }
    _refuse_images(opened.table, extras.settings, own_columns.values())
    by_id = [file.name for file in extras.feature_files if file.name not in own_columns]
    if by_id and "id" not in opened.columns:
        raise UserError(
            f"{path} has no id column to find the {by_id[0]} features by. "
            "Add one, or name it in data.columns.id."
        )

    def extend(row: Row, cells: Cells) -> Row:
        if by_id and tables.is_blank(cells.get(opened.columns["id"])):
            raise BadCell("it has no id to find its features by")
        keys = {
            name: name_in(opened.cell(row, cells, key), name) for name, key in own_columns.items()
        }
        places = {name: [Place(key)] if key else [] for name, key in keys.items()}
        recordings = tuple(f"{name} key {key!r}" for name, key in keys.items() if key)
        item = next(filter(None, keys.values()), "")
        row = dataclasses.replace(row, item=item, recordings=recordings)
        row = extras.with_cells(row, cells)
        return extras.with_features(row, places | {name: [Place(row.id)] for name in by_id})

    also_read = [*own_columns.values(), *extras.columns]
    return dataclasses.replace(opened, extend=extend, also_read=also_read)


def _refuse_images(table: tables.Table, settings: DataSettings, read: Collection[str]) -> None:
    names = [settings.columns.image, "image", "img"] if settings.columns.image else []
    for key in {*map(tables.column_key, names)}.intersection(table.columns).difference(read):
        if not all(tables.is_blank(record.cells.get(key)) for record in table.records()):
            raise UserError(
                f"{table.path} has images in its column {key!r}, and a config with data.template "
                "cannot use them. Choose a config for images, such as recipes/best, or leave them "
                "out by setting data.columns.image to nothing."
            )


def open_mosei(path: epath.Path, extras: Extras, labelled: bool = True) -> RowTable:
    settings = dataclasses.replace(extras.settings, columns=Columns(id="clip_id", split="mode"))
    opened = open_plain(path, settings, labelled)
    extras.check(opened.table)
    for column in ("video_id", "clip_id", *["text"] * labelled):
        if tables.column_key(column) not in opened.table.columns:
            raise UserError(f"{path} is not CMU-MOSEI's label.csv: it has no column {column}.")

    def extend(row: Row, cells: Cells) -> Row:
        video, clip = (name_in(cells.get(key), key) for key in ("videoid", "clipid"))
        places = [Place(f"{video}_{clip}"), Place(f"{video}$_${clip}")]  # The second is MMSA's.
        row = dataclasses.replace(row, id=places[0].key, recordings=(f"video {video!r}",))
        return extras.with_features(row, {file.name: places for file in extras.feature_files})

    return dataclasses.replace(opened, markers=(), extend=extend, also_read=opened.table.columns)
