"""Opens a user's own data: a table for each split, one for all of them, or folders of images."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from etils import epath

from data_pipelines.dataset import Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.formats.image_folders import files_under, is_image
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.feature_files import FeatureFile
from data_pipelines.settings import DataSettings
from data_pipelines.sources import suggestion, table_rows
from data_pipelines.sources.extras import RowExtras, choice_task, count_choices
from data_pipelines.sources.rows import SPLITS, OpenedSource

_SHARD = re.compile(r"-(\d+)-of-(\d+)(?:-[0-9a-f]+)?(?=\.|$)")  # As in train-00000-of-00002.csv.
_SPLIT_LIKE = re.compile(r"(?<![a-z])(test|e?val(id(ation)?)?|dev|hold.?out)(set)?(?![a-z])", re.I)
_OUTPUT_LIKE = re.compile("pred|result|submission|score|output", re.I)
_DESCRIPTIONS = ("readme", "license", "dataset_info", "dataset_infos")  # Files that hold no rows.
_MAX_LISTED_NAMES = 10


def source(
    settings: DataSettings,
    open_rows: Callable[[RowExtras, epath.Path], table_rows.RowTable] = RowExtras.open_rows,
    split_files: Mapping[str, list[epath.Path]] | None = None,
    choices: int = 0,
) -> OpenedSource:
    """Opens the tables at `data.path`. Data without a training table can still be scored.

    Args:
        settings: Where the data is, and how it is read.
        open_rows: Opens one table. A benchmark may have its own way.
        split_files: Each split's files, if a benchmark has found them in its own way.
        choices: The candidates of each multiple-choice question. 0 counts the table's columns.
    """
    root = files.resolve(settings.path)
    split_files = split_files or find_tables(root)
    paths = [path for shards in split_files.values() for path in shards]
    extras = _find_extras(settings, paths, choices)

    @functools.cache
    def open_table(path: epath.Path) -> table_rows.RowTable:
        """Opens one table, and checks that it has the columns that its split needs."""
        table = open_rows(extras, path)
        _require_split_columns(table, settings)
        is_in_folds = settings.folds and "label" in table.columns
        if path in split_files.get("train", ()) or is_in_folds:
            table_rows.require(table, settings, ["label"])
        return table

    # Training files on their own may hold all the splits, told apart by a column.
    has_only_train = list(split_files) == ["train"]
    files_to_read = dict.fromkeys(SPLITS, paths) if has_only_train else {"train": [], **split_files}

    def rows(split: str) -> Iterator[Row]:
        if not files_to_read[split]:
            raise _no_training_table(root, paths)
        for path in files_to_read[split]:
            id_prefix = f"{files.unpacked(path).stem}:"
            yield from open_table(path).rows(id_prefix, split if has_only_train else None)

    def notes() -> list[str]:
        return _notes({path: open_table(path) for path in paths}, settings)

    watched_files: list[epath.Path] = []
    for path in paths:
        watched_files += files_under(path) if path.is_dir() else [path]
    if settings.template or extras.feature_files:
        watched_files += extras.files
    feature_names = tuple(file.name for file in extras.feature_files)
    opened = OpenedSource(
        {split: _describe(shards or paths) for split, shards in files_to_read.items()},
        rows,
        watched_files,
        choice_task(extras.choices) if extras.choices else None,
        feature_names if settings.finds_features else (),
        notes=notes,
    )

    unread = _unread_tables(root, paths)
    # To name one table, and not its folder, is to say that it is all the data.
    if root not in paths:
        if settings.name == "table" and "train" in split_files:
            _refuse_to_draw_beside(unread, opened, settings)
        if not settings.finds_features:
            unread += _unread_feature_files(root, extras.feature_files)
    if not unread:
        return opened
    names = ", ".join(str(path).removeprefix(f"{root}/") for path in unread)
    return dataclasses.replace(opened, unread=(f"These are not read: {names}.",))


def _require_split_columns(table: table_rows.RowTable, settings: DataSettings) -> None:
    """Raises if a table with labels lacks the groups or the times, or uses its labels twice."""
    if "label" not in table.columns:
        return
    if tables.column_key(settings.columns.weight) == table.columns["label"]:
        raise UserError(
            f"data.columns.weight names the labels' column, {settings.columns.weight!r}. Put the "
            "rows' weights in another column. To weigh classes instead, set loss.balance."
        )
    for role, name in {"group": settings.columns.group, "time": settings.columns.time}.items():
        key = tables.column_key(name)
        if name and key not in table.table.columns:
            present = table.quoted([column for column in table.table.columns if column])
            raise UserError(
                f"{table.table.path} has no column {name!r}, only {present}. Name the right one in "
                f"data.columns.{role}, or set that to nothing to leave the {role}s unchecked."
            )
        if name and key == table.columns["label"]:
            raise UserError(
                f"data.columns.{role} names the labels' column, {name!r}, so training would never "
                "see the labels that are scored."
            )


def _find_extras(settings: DataSettings, paths: Sequence[epath.Path], choices: int) -> RowExtras:
    """Finds the feature files that go with these tables, and counts the candidates if need be."""
    folder = tables.folder_of(paths[0])
    feature_paths = feature_files.find(settings, folder)
    features = [FeatureFile(name, path) for name, path in feature_paths.items()]
    extras = RowExtras(settings, folder, features, choices)
    if "choice" in settings.slots and not choices:
        first_table = extras.open_plain(paths[0]).table
        extras = dataclasses.replace(extras, choices=count_choices(first_table))
    if settings.name == "table" and features:
        _require_same_key_columns(paths, extras)
    return extras


def _require_same_key_columns(paths: Sequence[epath.Path], extras: RowExtras) -> None:
    """Raises if only some of the tables have a column with the keys of some features.

    The others would fall back on their ids, and could find other recordings' features under them.
    """
    key_columns = {path: extras.key_columns(extras.open_plain(path).table) for path in paths}
    for first, second in itertools.permutations(paths, 2):
        for name, column in key_columns[first].items():
            if name not in key_columns[second]:
                raise UserError(
                    f"{first} has the keys of its {name} features in a column {column!r}, "
                    f"and {second} has no such column. Add it, or rename the one that has them."
                )


def _notes(opened: Mapping[epath.Path, table_rows.RowTable], settings: DataSettings) -> list[str]:
    """Returns the tables' notes, each said once, and advice on using any unread columns."""
    paths_by_note = collections.defaultdict(list)
    for path, table in opened.items():
        for note in table.notes():
            paths_by_note[note].append(path)
    lines = [f"{_names(paths)}: {note}." for note, paths in paths_by_note.items()]
    if settings.inputs or settings.template:
        return lines
    first = next(iter(opened.values()))
    advice = suggestion.advice(first.table, first.columns)
    return [*lines, advice] if advice else lines


def find_tables(path: epath.Path) -> dict[str, list[epath.Path]]:
    """Returns each split's files, or its folder of images. A lone table counts as train."""
    if not path.is_dir():
        return {"train": [path]}
    candidates = tables_in(path) or tables_in(path / "data")
    shards_by_name = collections.defaultdict(list)
    for candidate in candidates:
        shards_by_name[_SHARD.sub("", candidate.name)].append(candidate)
    split_files = _by_split(path, list(shards_by_name.values()))
    if not split_files:
        likely_names = _likeliest_tables(shards_by_name)
        if len(likely_names) == 1:
            split_files = {"train": shards_by_name[likely_names[0]]}
        elif not likely_names and any(map(is_image, files_under(path))):
            folders = [[child] for child in files.visible(path) if child.is_dir()]
            split_files = _by_split(path, folders) or {"train": [path]}
        else:
            raise _no_training_table(path, candidates)
    for shards in split_files.values():
        _require_every_shard(shards)
    return split_files


def tables_in(folder: epath.Path) -> list[epath.Path]:
    """Returns a folder's files that may be tables, apart from a README and the like."""
    paths = filter(tables.is_table, files.visible(folder))
    return [path for path in paths if path.stem.casefold() not in _DESCRIPTIONS]


def _likeliest_tables(names: Collection[str]) -> list[str]:
    """Returns the names that likely hold rows: never a .txt, and a .json only if nothing else."""
    clear_names = [name for name in names if not name.lower().endswith((".txt", ".json"))]
    return clear_names or [name for name in names if name.lower().endswith(".json")]


def _by_split(folder: epath.Path, groups: list[list[epath.Path]]) -> dict[str, list[epath.Path]]:
    """Returns the groups of shards that are named after a split, in the order of `SPLITS`."""
    split_files: dict[str, list[epath.Path]] = {}
    for shards in groups:
        name = _SHARD.sub("", files.unpacked(shards[0]).stem).casefold()
        split = table_rows.SPLIT_NAMES.get(name)
        if split in split_files:
            names = f"{split_files[split][0].name} and {shards[0].name}"
            raise UserError(f"{folder} has {names} for the {split} split. Keep only one there.")
        if split:
            split_files[split] = shards
    return {split: split_files[split] for split in SPLITS if split in split_files}


def _require_every_shard(shards: list[epath.Path]) -> None:
    """Raises unless files named like "train-00000-of-00002" make up exactly one whole set."""
    matches = [match for path in shards if (match := _SHARD.search(path.name))]
    if not matches:
        return
    first = matches[0]
    total = int(first[2])
    numbers = {int(match[1]) for match in matches}
    stated_totals = {match[2] for match in matches}
    if len(numbers) < len(shards) or len(numbers) > total or len(stated_totals) > 1:
        raise UserError(f"{shards[0].parent} mixes two sets of shards: {_names(shards)}. Keep one.")
    if len(numbers) < total:
        start = 1 if total in numbers else 0  # Some programs count from 1.
        absent = next(number for number in range(start, start + total) if number not in numbers)
        digits = len(first[1])
        name = _SHARD.sub(f"-{absent:0{digits}}-of-{first[2]}", first.string)
        raise UserError(
            f"{shards[0].parent} has {len(numbers)} of {total} shards: {name} is absent."
        )


def _unread_tables(root: epath.Path, read: Sequence[epath.Path]) -> list[epath.Path]:
    """Returns the tables and image folders near `data.path` that a user may think are read."""
    if root in read:  # Whatever else is in its folder, such as Downloads, is no part of the data.
        nearby = [path for path in tables_in(root.parent) if _SPLIT_LIKE.search(path.name)]
    else:
        nearby = tables_in(root)
        folders = [path for path in files.visible(root) if not path.suffix and path.is_dir()]
        for folder in folders:
            if folder.name == "data" or _SPLIT_LIKE.search(folder.name):
                nearby += tables_in(folder)
        if read[0].is_dir():
            nearby += folders
    return [path for path in nearby if path not in read]


def _unread_feature_files(root: epath.Path, read: Sequence[FeatureFile]) -> list[epath.Path]:
    """Returns the files in the data's folder that could hold features, but are not read."""
    read_paths = [file.path for file in read]
    return [
        path
        for path in files.visible(root)
        if path.suffix.lower() in feature_files.SUFFIXES and path not in read_paths
    ]


def _refuse_to_draw_beside(
    unread: Sequence[epath.Path], source: OpenedSource, settings: DataSettings
) -> None:
    """Raises if a split would be drawn from the training rows while an unread table may be it."""
    if not unread:
        return
    absent = [split for split in ("val", "test") if not source.has(split)]
    if not absent:
        return
    likely = [path.name for path in unread if _may_be_a_split(path, settings)]
    if likely:
        raise UserError(
            f"{settings.path} has no {' or '.join(absent)} split, and none is drawn from the "
            f"training rows while one of these may be it: {', '.join(likely)}. "
            "Rename each split to train, val or test, and move the others away; or set data.path "
            "to the one table to use."
        )


def _may_be_a_split(path: epath.Path, settings: DataSettings) -> bool:
    """Returns whether a table is named like a split, or has both labels and inputs.

    A table of predictions has no inputs.
    """
    if _SPLIT_LIKE.search(path.name) and not _OUTPUT_LIKE.search(path.name):
        return True
    try:
        opened = table_rows.open_rows(path, settings)
    except UserError:
        return False
    return "label" in opened.columns and bool(opened.inputs)


def _no_training_table(folder: epath.Path, present: Sequence[epath.Path]) -> UserError:
    """Returns the error for a folder without training data, which lists the tables that it has."""
    contents = f" It has {_names(present)}." if present else ""
    return UserError(
        f"{folder} has no train.csv, train.xlsx, train.jsonl or train.parquet.{contents} "
        "Set data.path to a folder with such a file, to one table that holds all the rows, or to "
        "folders of images named by class."
    )


def _names(paths: Sequence[epath.Path]) -> str:
    """Returns the names of the first few files, between commas."""
    names = ", ".join(path.name for path in paths[:_MAX_LISTED_NAMES])
    return f"{names}, ..." if len(paths) > _MAX_LISTED_NAMES else names


def _describe(shards: list[epath.Path]) -> str:
    """Returns the name of a split's file, or the names of its first and last shard."""
    return shards[0].name if len(shards) == 1 else f"{shards[0].name} to {shards[-1].name}"
