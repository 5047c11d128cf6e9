"""Guesses what a table's columns hold, and which inputs would read them."""

import collections
import itertools
import os
import re
import shlex
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from data_pipelines import inputs
from data_pipelines.dataset import IMAGE_TEXT
from data_pipelines.formats import image_folders, tables
from data_pipelines.formats.cells import BASE64
from data_pipelines.inputs import Input
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.text import Text

SAMPLED_ROWS = 100
_PROSE = re.compile(r"[^\W\d][,.:;!?]? [^\W\d]|[^\x00-\x7f]{5}")  # Some scripts have no spaces.
_WRITTEN_NUMBERS = re.compile(r"\s*\[[\[\s]*[-+.]?\d[-+\deE.,\s\[\]]*")  # As in "[0.5, 1e-3]".
_MIN_PROSE_SHARE = 0.25  # A column of titles is a text though many are a single word.
_MAX_CATEGORY_WORDS = 4
_SUFFIXES = {
    "image": image_folders.SUFFIXES,
    "audio": (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".opus", ".aif", ".aiff", ".wma"),
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".3gp"),
    "features": (".npy",),
}


def kind_of(cell: Any) -> str:
    """Returns the kind of input that a cell looks like. Any number or single word is "table"."""
    if isinstance(cell, dict) and "bytes" in cell:  # A file, as Hugging Face stores one.
        kind_by_path = kind_of(cell.get("path"))
        return kind_by_path if kind_by_path in _SUFFIXES else "image"
    if _is_sound_in_memory(cell):
        return "audio"
    is_pixels = isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim > 1
    if is_pixels or isinstance(cell, bytes | bytearray | Image.Image):
        return "image"
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return "features"
    if isinstance(cell, os.PathLike):
        cell = os.fspath(cell)
    if not isinstance(cell, str):
        return "table"
    for kind, suffixes in _SUFFIXES.items():
        if cell.strip().lower().endswith(suffixes):
            return kind
    if BASE64.fullmatch(cell[:2000]):
        return "image"
    if _WRITTEN_NUMBERS.fullmatch(cell):
        return "features"
    return "text" if _PROSE.search(cell) else "table"


def _is_sound_in_memory(cell: Any) -> bool:
    """Returns whether a cell of a data frame holds samples together with their rate."""
    if isinstance(cell, tuple) and len(cell) == 2:
        return isinstance(cell[0], np.ndarray) != isinstance(cell[1], np.ndarray)
    return isinstance(cell, dict) and "sampling_rate" in cell


def kind_of_column(cells: Sequence[Any]) -> str | None:
    """Returns the kind of input that a sample of a column's cells suggests, or None if all blank.

    Short phrases that recur, such as "New York", are a table's categories and not texts.
    """
    filled = [cell for cell in cells if not tables.is_blank(cell)]
    if not filled:
        return None
    votes = collections.Counter(map(kind_of, filled))
    kind, _ = votes.most_common(1)[0]
    if kind not in ("text", "table"):
        return kind
    if votes["text"] < _MIN_PROSE_SHARE * len(filled):
        return "table"
    texts = list(map(str, filled))
    is_short = statistics.median(len(text.split()) for text in texts) <= _MAX_CATEGORY_WORDS
    recurs = len(set(texts)) <= len(texts) / 2
    return "table" if is_short and recurs else "text"


def column_that_fits(
    table: tables.TableFile, columns: Sequence[str], kind: type[Modality]
) -> str | None:
    """Returns one of these columns whose first cells could be an input of this kind, or None."""
    # pandas gives this name to the row numbers that it wrote into a CSV file.
    named_columns = [column for column in columns if column != "unnamed:0"]
    if not named_columns:
        return None
    for record in itertools.islice(table.records(), SAMPLED_ROWS):
        for column in named_columns:
            cell = record.cells.get(column)
            if not tables.is_blank(cell) and _could_hold(cell, kind):
                return column
    return None


def _could_hold(cell: Any, kind: type[Modality]) -> bool:
    """Returns whether a filled cell could be a value of this kind of input."""
    is_media = kind_of(cell) in _SUFFIXES
    if issubclass(kind, Media):
        return is_media or (isinstance(cell, str) and cell.startswith("["))  # A list, written out.
    if issubclass(kind, Text):
        return not is_media and isinstance(cell, str) and any(map(str.isalpha, cell))
    return not is_media


def advice(table: tables.TableFile, columns: Mapping[str, str]) -> str:
    """Returns a sentence with the flag that would use all of a table's columns, or "" if all are.

    Args:
        table: The table.
        columns: The columns that are read already, by their role, such as "text" or "label".
    """
    # `data.inputs` could not spell a name with a comma or a plus.
    unread = [
        key for key in table.columns if key not in columns.values() and re.fullmatch(r"[^,+]+", key)
    ]
    records = list(itertools.islice(table.records(), SAMPLED_ROWS)) if unread else []
    kinds = {}
    for key in unread:
        if kind := kind_of_column([record.cells.get(key) for record in records]):
            kinds[key] = kind
    if not kinds:
        return ""
    read = [Input(role, role, (columns[role],)) for role in IMAGE_TEXT if role in columns]
    suggested = [
        entry._replace(columns=tuple(map(table.spelling, entry.columns)))
        for entry in inputs_for(kinds, read)
    ]
    flag = shlex.quote(f"--config.data.inputs={','.join(map(str, suggested))}")
    return f"To use every column, give a config with towers, such as recipes/fast: {flag}"


def inputs_for(
    kinds: Mapping[str, str], earlier: Sequence[Input] = (), silent: Collection[str] = ()
) -> list[Input]:
    """Returns an input for each column, one for each video's sound, and one table for the rest.

    If that makes more inputs than a model can have, the texts are joined into one.

    Args:
        kinds: The kind of each column.
        earlier: Inputs that the result starts with, and whose names the others avoid.
        silent: The columns of videos that have no sound.
    """

    def columns_of(kind: str) -> tuple[str, ...]:
        return tuple(column for column in kinds if kinds[column] == kind)

    additions = [
        Input(column, kind, (column,)) for column, kind in kinds.items() if kind != "table"
    ]
    for column in columns_of("video"):
        if column not in silent:
            additions.append(Input(f"{column}-sound", "audio", (column,)))
    if columns_of("table"):
        additions.append(Input("facts", "table", columns_of("table")))
    if len(earlier) + len(additions) > inputs.MAX_INPUTS and columns_of("text"):
        others = [entry for entry in additions if entry.kind != "text"]
        additions = [Input("words", "text", columns_of("text")), *others]

    named = list(earlier)
    for addition in additions:
        name = re.sub("[ _]+", "-", addition.name.casefold())
        is_taken = name in (*inputs.MISSING_TYPES, *(entry.name for entry in named))
        is_other_kind = name in IMAGE_TEXT and name != addition.kind
        if is_taken or is_other_kind or not re.fullmatch(inputs.NAME, name):
            name = f"{addition.kind}-{len(named) + 1}"
        named.append(addition._replace(name=name))
    return named
