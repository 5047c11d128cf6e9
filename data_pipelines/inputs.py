"""Reads `data.inputs`: the modalities, each with its kind and its columns."""

import functools
import re
from typing import NamedTuple

from data_pipelines.errors import UserError, suggest

# Each kind, with the `backbone.*` setting that names its encoder.
TOWERS = {"text": "text", "image": "image", "audio": "audio", "video": "image"}
KINDS = (*TOWERS, "table", "features")
MAX_INPUTS = 12  # Each one doubles the number of cases, and every case has a name.
NAME = r"[a-z][a-z0-9_-]*"
# Missing types, and the other keys of a table's row or of a batch.
RESERVED = (
    "both", "one", "id", "label", "split", "choices", "subtitles", "case", "weight", "slots",
    "pooled", "dropout_key", "item", "whole", "slot", "consulted",
)  # fmt: skip


class Input(NamedTuple):
    name: str
    kind: str
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}={self.kind}:{'+'.join(self.columns)}".removesuffix(f":{self.name}")


@functools.cache
def parse(listed: str) -> tuple[Input, ...]:
    found = tuple(map(_input, filter(str.strip, listed.split(","))))
    names = [x.name for x in found]
    if not 0 < len(found) <= MAX_INPUTS:
        raise UserError(f"data.inputs must name 1 to {MAX_INPUTS} inputs, not {len(found)}.")
    subsets = [""]
    for name in names:
        subsets += [f"{subset}_{name}" for subset in subsets]
    if len(set(subsets)) < len(subsets):  # They make up the names of the cases.
        raise UserError(
            f"data.inputs has the names {', '.join(names)}. Each must differ from the others, "
            "and from any of them joined by _."
        )
    return found


def _input(entry: str) -> Input:
    name, is_named, rest = (part.strip() for part in entry.partition("="))
    kind, has_columns, joined = (part.strip() for part in rest.partition(":"))
    columns = tuple(map(str.strip, joined.split("+"))) if has_columns else (name,)
    if not (is_named and all(columns)):
        cause = "Write each input as NAME=KIND or NAME=KIND:COLUMN+COLUMN, between commas."
    elif kind not in KINDS:
        cause = f"The kinds are {', '.join(KINDS)}. {suggest(kind, KINDS)}"
    elif not re.fullmatch(NAME, name) or name in RESERVED:
        cause = f"A name is a lower-case word, and none of {', '.join(RESERVED)}."
    elif name in ("text", "image") and name != kind:
        cause = f"Only an input of the kind {name} can be called {name}."
    elif columns[1:] and kind not in ("text", "table"):
        cause = "Only a text or a table joins columns. Give each of these an input of its own."
    elif len(set(columns)) < len(columns):
        cause = "It has a column twice."
    else:
        return Input(name, kind, columns)
    raise UserError(f"data.inputs cannot have {entry.strip()!r}. {cause}")
