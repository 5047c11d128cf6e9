"""Guesses what a table's unread columns hold, only to say how they could be used."""

import collections
import itertools
import re
import shlex
from collections.abc import Mapping
from typing import Any

from data_pipelines import inputs
from data_pipelines.formats import image_folders, tables
from data_pipelines.formats.cells import BASE64
from data_pipelines.inputs import Input

SAMPLED_ROWS = 100
_PROSE = re.compile(r"[^\W\d][,.:;!?]? [^\W\d]|[^\x00-\x7f]{5}")  # Some scripts have no spaces.
_SUFFIXES = {
    "image": image_folders.SUFFIXES,
    "audio": (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".opus", ".aif", ".aiff", ".wma"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".3gp"),
    "features": (".npy",),
}


def kind_of(cell: Any) -> str:
    if isinstance(cell, dict) and "bytes" in cell:  # From Hugging Face.
        cell = cell.get("path") if kind_of(cell.get("path")) in _SUFFIXES else b""
    if isinstance(cell, list | bytes):
        return "features" if isinstance(cell, list) else "image"
    if not isinstance(cell, str):
        return "table"
    for kind, suffixes in _SUFFIXES.items():
        if cell.strip().lower().endswith(suffixes):
            return kind
    return "image" if BASE64.fullmatch(cell[:2000]) else "text" if _PROSE.search(cell) else "table"


def advice(table: tables.Table, columns: Mapping[str, str]) -> str:
    """Says how to use the unread columns too, if there are any. `columns` have a role already."""
    votes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    unread = [key for key in table.columns if key not in columns.values()]
    for record in itertools.islice(table.records(), SAMPLED_ROWS):
        for key in unread:
            if re.fullmatch(r"[^,+]+", key) and not tables.is_blank(record.cells.get(key)):
                votes[key][kind_of(record.cells[key])] += 1
    kinds = {key: votes[key].most_common(1)[0][0] for key in unread if key in votes}
    found = [Input(role, role, (columns[role],)) for role in ("text", "image") if role in columns]
    wanted = [Input(key, kind, (key,)) for key, kind in kinds.items() if kind != "table"]
    wanted += [Input(f"{x.name}-sound", "audio", x.columns) for x in wanted if x.kind == "video"]
    if facts := tuple(key for key, kind in kinds.items() if kind == "table"):
        wanted.append(Input("facts", "table", facts))
    for x in wanted:
        taken = (*inputs.RESERVED, "text", "image", *(y.name for y in found))
        is_usable = re.fullmatch(inputs.NAME, x.name) and x.name not in taken
        found.append(x if is_usable else x._replace(name=f"{x.kind}-{len(found) + 1}"))
    flag = shlex.quote(f"--config.data.inputs={','.join(map(str, found))}")
    return f"To use every column, give a config with towers, such as recipes/fast: {flag}" * bool(
        wanted
    )
