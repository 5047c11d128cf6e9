"""A user's own tables: a file for each split, or one file for all of them."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table_rows
from data_pipelines.sources.rows import SPLITS, Part, Row, Source

_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")  # As in train-00000-of-00002.parquet.


def source(settings: DataSettings) -> Source:
    open_rows = functools.partial(table_rows.open_rows, settings=settings)
    return source_of(find_tables(files.resolve(settings.path)), settings, open_rows)


def source_of(
    found: Mapping[str, list[epath.Path]],
    settings: DataSettings,
    open_rows: Callable[[epath.Path], table_rows.RowTable],
) -> Source:
    paths = [path for shards in found.values() for path in shards]

    @functools.cache
    def opened(path: epath.Path) -> table_rows.RowTable:
        table = open_rows(path)
        if path in found["train"]:
            table_rows.require(table, settings, ["label"])
        return table

    def rows(shards: list[epath.Path], split: str | None = None) -> Iterator[Row]:
        for path in shards:
            yield from opened(path).rows(f"{path.stem}:", split)

    if len(found) > 1:
        parts = {
            split: Part(_describe(shards), functools.partial(rows, shards))
            for split, shards in found.items()
        }
    else:
        parts = {s: Part(_describe(paths), functools.partial(rows, paths, s)) for s in SPLITS}
    return Source(parts, paths)


def find_tables(path: epath.Path) -> dict[str, list[epath.Path]]:
    """Returns each split's files. A lone table counts as train, whatever its name."""
    if not path.is_dir():
        return {"train": [path]}
    candidates = _tables_in(path) or _tables_in(path / "data")
    found = collections.defaultdict(list)
    for candidate in candidates:
        if split := table_rows.SPLIT_NAMES.get(_SHARD.sub("", candidate.stem).casefold()):
            found[split].append(candidate)
    for split, shards in found.items():
        if len({_SHARD.sub("", shard.stem) + shard.suffix for shard in shards}) > 1:
            names = " and ".join(shard.name for shard in shards)
            raise UserError(f"{path} has {names} for the {split} split. Keep only one there.")
    if "train" in found:
        return {split: found[split] for split in SPLITS if split in found}
    lone = [x for x in candidates if x.suffix.lower() not in (".txt", ".json")]
    if len(lone) == 1 and not found:
        return {"train": lone}
    present = f" It has {', '.join(x.name for x in candidates[:10])}." if candidates else ""
    raise UserError(
        f"{path} has no train.csv, train.tsv, train.jsonl or train.parquet.{present} "
        "Set data.path to a folder with such a file, or to one table that holds all the rows."
    )


def _tables_in(folder: epath.Path) -> list[epath.Path]:
    with files.reading(folder):
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    # Excel and macOS leave ~$ and ._ files behind, and some downloads hold only a description.
    paths = [x for x in paths if x.suffix.lower() in tables.SUFFIXES and x.name[0] not in ".~"]
    return [x for x in paths if x.stem.casefold() not in ("readme", "license", "dataset_infos")]


def _describe(shards: list[epath.Path]) -> str:
    return shards[0].name if len(shards) == 1 else f"{shards[0].name} to {shards[-1].name}"
