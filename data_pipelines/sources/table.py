"""A user's own data: a table for each split, one for all of them, or folders of images."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files, image_folders, tables
from data_pipelines.modalities import feature_files
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table_rows
from data_pipelines.sources.rows import SPLITS, Part, Row, Source

_SHARD = re.compile(
    r"-(\d+)-of-(\d+)(?:-[0-9a-f]+)?(?=\.|$)"
)  # As in train-00000-of-00002.parquet.
_SPLIT_LIKE = re.compile(r"(?<![a-z])(test|e?val(id(ation)?)?|dev|hold.?out)(set)?(?![a-z])", re.I)
_OUTPUT_LIKE = re.compile("pred|result|submission|score|output", re.I)
_DESCRIPTIONS = ("readme", "license", "dataset_info", "dataset_infos")


def source(settings: DataSettings) -> Source:
    open_rows = functools.partial(table_rows.open_rows, settings=settings)
    return source_of(find_tables(files.resolve(settings.path)), settings, open_rows)


def source_of(
    found: Mapping[str, list[epath.Path]],
    settings: DataSettings,
    open_rows: Callable[[epath.Path], table_rows.RowTable],
) -> Source:
    """Data without a training table can still be scored."""
    root, paths = files.resolve(settings.path), [x for shards in found.values() for x in shards]

    @functools.cache
    def opened(path: epath.Path) -> table_rows.RowTable:
        table = open_rows(path)
        if path in found.get("train", ()):
            table_rows.require(table, settings, ["label"])
        return table

    def rows(shards: list[epath.Path], split: str | None = None) -> Iterator[Row]:
        if not shards:
            raise _no_training_table(root, paths)
        for path in shards:
            yield from opened(path).rows(f"{files.unpacked(path).stem}:", split)

    def notes() -> list[str]:
        named = collections.defaultdict(list)
        for path in paths:
            for note in opened(path).notes():
                named[note].append(path)
        return [f"{_names(same)}: {note}." for note, same in named.items()]

    if list(found) == ["train"]:
        parts = {s: Part(_describe(paths), functools.partial(rows, paths, s)) for s in SPLITS}
    else:
        parts = {
            split: Part(_describe(shards or paths), functools.partial(rows, shards))
            for split, shards in {"train": [], **found}.items()
        }
    unread = _passed_over(root, paths)
    # To name one table, and not its folder, is to say that it is all the data.
    if settings.name == "table" and "train" in found and root not in paths:
        _refuse_to_draw_beside(unread, parts, settings)
    if not settings.template and root not in paths:
        unread += [x for x in files.visible(root) if x.suffix.lower() in feature_files.SUFFIXES]
    names = ", ".join(str(path).removeprefix(f"{root}/") for path in unread)
    return Source(
        parts,
        [
            x
            for path in paths
            for x in (image_folders.files_under(path) if path.is_dir() else [path])
        ],
        notes=notes,
        unread=(f"These are not read: {names}.",) if unread else (),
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
    elif not (found or lone) and any(map(image_folders.is_image, image_folders.files_under(path))):
        found = _by_split(path, [[x] for x in files.visible(path) if x.is_dir()]) or {
            "train": [path]
        }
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
    unread: Sequence[epath.Path], parts: Mapping[str, Part], settings: DataSettings
) -> None:
    absent = [s for s in SPLITS[1:] if unread and not (s in parts and next(parts[s].rows(), None))]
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
        roles = table_rows.open_rows(path, settings).columns.keys()
    except UserError:
        return False
    return "label" in roles and bool(roles & {"text", "image"})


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
