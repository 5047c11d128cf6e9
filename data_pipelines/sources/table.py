"""A user's own data: a table for each split, one for all of them, or folders of images."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from etils import epath

from data_pipelines.dataset import Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.formats.image_folders import files_under, is_image
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.feature_files import FeatureFile
from data_pipelines.settings import DataSettings
from data_pipelines.sources import suggestion, table_rows
from data_pipelines.sources.extras import Extras, choice_task, count_choices
from data_pipelines.sources.rows import SPLITS, Opened

_SHARD = re.compile(r"-(\d+)-of-(\d+)(?:-[0-9a-f]+)?(?=\.|$)")  # As in train-00000-of-00002.csv.
_SPLIT_LIKE = re.compile(r"(?<![a-z])(test|e?val(id(ation)?)?|dev|hold.?out)(set)?(?![a-z])", re.I)
_OUTPUT_LIKE = re.compile("pred|result|submission|score|output", re.I)
_DESCRIPTIONS = ("readme", "license", "dataset_info", "dataset_infos")


def source(
    settings: DataSettings,
    open_rows: Callable[[Extras, epath.Path], table_rows.RowTable] = Extras.open_rows,
    found: Mapping[str, list[epath.Path]] | None = None,
    choices: int = 0,
) -> Opened:
    """A benchmark may open and find its tables in its own way. Without train, it can be scored."""
    root = files.resolve(settings.path)
    found = found or find_tables(root)
    paths = [path for shards in found.values() for path in shards]
    folder = tables.folder_of(paths[0])
    located = feature_files.find(settings, folder)
    extras = Extras(settings, folder, [FeatureFile(*x) for x in located.items()], choices)
    if "choice" in settings.slots and not choices:
        choices = count_choices(extras.open_plain(paths[0]).table)
        extras = dataclasses.replace(extras, choices=choices)
    if settings.name == "table" and located:
        _check_key_columns(paths, extras)

    @functools.cache
    def opened(path: epath.Path) -> table_rows.RowTable:
        table = open_rows(extras, path)
        if path in found.get("train", ()):
            table_rows.require(table, settings, ["label"])
        return table

    is_lone = list(found) == ["train"]
    by_split = dict.fromkeys(SPLITS, paths) if is_lone else {"train": [], **found}

    def rows(split: str) -> Iterator[Row]:
        if not by_split[split]:
            raise _no_training_table(root, paths)
        for path in by_split[split]:
            yield from opened(path).rows(
                f"{files.unpacked(path).stem}:", split if is_lone else None
            )

    def notes() -> list[str]:
        named = collections.defaultdict(list)
        for path in paths:
            for note in opened(path).notes():
                named[note].append(path)
        lines, first = [f"{_names(same)}: {x}." for x, same in named.items()], opened(paths[0])
        if settings.inputs or settings.template:
            return lines
        return [*lines, *filter(None, [suggestion.advice(first.table, first.columns)])]

    read = [x for path in paths for x in (files_under(path) if path.is_dir() else [path])]
    made = Opened(
        {split: _describe(shards or paths) for split, shards in by_split.items()},
        rows,
        read + extras.files * bool(settings.template or located),
        choice_task(choices) if choices else None,
        tuple(located) * settings.finds_features,
        notes=notes,
    )
    unread = _passed_over(root, paths)
    # To name one table, and not its folder, is to say that it is all the data.
    if settings.name == "table" and "train" in found and root not in paths:
        _refuse_to_draw_beside(unread, made, settings)
    if not settings.finds_features and root not in paths:
        arrays = [x for x in files.visible(root) if x.suffix.lower() in feature_files.SUFFIXES]
        unread += [path for path in arrays if path not in located.values()]
    names = ", ".join(str(path).removeprefix(f"{root}/") for path in unread)
    return dataclasses.replace(made, unread=(f"These are not read: {names}.",) * bool(unread))


def _check_key_columns(paths: Sequence[epath.Path], extras: Extras) -> None:
    """A table that fell back on its ids could find the features of other recordings under them."""
    keyed = {x: extras.key_columns(extras.open_plain(x).table) for x in paths}
    for first, second in itertools.permutations(paths, 2):
        for name in keyed[first].keys() - keyed[second]:
            raise UserError(
                f"{first} has the keys of its {name} features in a column {keyed[first][name]!r}, "
                f"and {second} has no such column. Add it, or rename the one that has them."
            )


def find_tables(path: epath.Path) -> dict[str, list[epath.Path]]:
    """Returns each split's files, or its folder of images. A lone table counts as train."""
    if not path.is_dir():
        return {"train": [path]}
    candidates = tables_in(path) or tables_in(path / "data")
    groups = collections.defaultdict(list)
    for candidate in candidates:
        groups[_SHARD.sub("", candidate.name)].append(candidate)
    lone = [x for name, x in groups.items() if not name.lower().endswith((".txt", ".json"))]
    lone = lone or [x for name, x in groups.items() if name.lower().endswith(".json")]
    found = _by_split(path, list(groups.values()))
    if not found and len(lone) == 1:
        found = {"train": lone[0]}
    elif not (found or lone) and any(map(is_image, files_under(path))):
        folders = [[x] for x in files.visible(path) if x.is_dir()]
        found = _by_split(path, folders) or {"train": [path]}
    if not found:
        raise _no_training_table(path, candidates)
    for shards in found.values():
        _require_every_shard(shards)
    return found


def tables_in(folder: epath.Path) -> list[epath.Path]:
    paths = filter(tables.is_table, files.visible(folder))
    return [path for path in paths if path.stem.casefold() not in _DESCRIPTIONS]


def _by_split(folder: epath.Path, groups: list[list[epath.Path]]) -> dict[str, list[epath.Path]]:
    found: dict[str, list[epath.Path]] = {}
    for shards in groups:
        name = _SHARD.sub("", files.unpacked(shards[0]).stem).casefold()
        if (split := table_rows.SPLIT_NAMES.get(name)) in found:
            names = f"{found[split][0].name} and {shards[0].name}"
            raise UserError(f"{folder} has {names} for the {split} split. Keep only one there.")
        if split:
            found[split] = shards
    return {split: found[split] for split in SPLITS if split in found}


def _require_every_shard(shards: list[epath.Path]) -> None:
    matches = [match for path in shards if (match := _SHARD.search(path.name))]
    if not matches:
        return
    first, numbers = matches[0], {int(match[1]) for match in matches}
    total = int(first[2])
    if len(numbers) < len(shards) or len(numbers) > total or len({x[2] for x in matches}) > 1:
        raise UserError(f"{shards[0].parent} mixes two sets of shards: {_names(shards)}. Keep one.")
    if len(numbers) < total:
        start = int(total in numbers)  # Some programs count from 1.
        absent = next(number for number in range(start, start + total) if number not in numbers)
        name = _SHARD.sub(f"-{absent:0{len(first[1])}}-of-{first[2]}", first.string)
        raise UserError(
            f"{shards[0].parent} has {len(numbers)} of {total} shards: {name} is absent."
        )


def _passed_over(root: epath.Path, read: Sequence[epath.Path]) -> list[epath.Path]:
    if root in read:  # Whatever else is in its folder, such as Downloads, is no part of the data.
        others = [path for path in tables_in(root.parent) if _SPLIT_LIKE.search(path.name)]
    else:
        folders = [path for path in files.visible(root) if not path.suffix and path.is_dir()]
        near = [path for path in folders if path.name == "data" or _SPLIT_LIKE.search(path.name)]
        others = [path for folder in (root, *near) for path in tables_in(folder)]
        others += folders if read[0].is_dir() else []
    return [path for path in others if path not in read]


def _refuse_to_draw_beside(
    unread: Sequence[epath.Path], source: Opened, settings: DataSettings
) -> None:
    absent = [s for s in SPLITS[1:] if unread and not source.has(s)]
    likely = [path for path in unread if absent and _may_be_a_split(path, settings)]
    if likely:
        raise UserError(
            f"{settings.path} has no {' or '.join(absent)} split, and none is drawn from the "
            f"training rows while one of these may be it: {', '.join(x.name for x in likely)}. "
            "Rename each split to train, val or test, and move the others away; or set data.path "
            "to the one table to use."
        )


def _may_be_a_split(path: epath.Path, settings: DataSettings) -> bool:
    """Goes by the name, or else by labels beside inputs. A table of predictions has no inputs."""
    if _SPLIT_LIKE.search(path.name) and not _OUTPUT_LIKE.search(path.name):
        return True
    try:
        opened = table_rows.open_rows(path, settings)
    except UserError:
        return False
    return "label" in opened.columns and bool(opened.inputs)


def _no_training_table(folder: epath.Path, present: Sequence[epath.Path]) -> UserError:
    return UserError(
        f"{folder} has no train.csv, train.xlsx, train.jsonl or train.parquet."
        f"{f' It has {_names(present)}.' if present else ''} Set data.path to a folder with such a "
        "file, to one table that holds all the rows, or to folders of images named by class."
    )


def _names(paths: Sequence[epath.Path]) -> str:
    return ", ".join(path.name for path in paths[:10]) + ", ..." * (len(paths) > 10)


def _describe(shards: list[epath.Path]) -> str:
    return shards[0].name if len(shards) == 1 else f"{shards[0].name} to {shards[-1].name}"
