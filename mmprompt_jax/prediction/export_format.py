"""The files of an export, and how its description is written to and read from `export.json`.

The description is stored field by field under the names in `export_names`, so it names no code.
"""

import contextlib
import dataclasses
import functools
import json
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tokenizers
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.export_names import STORED_CLASSES
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.prediction.tower_reuse import TowerReuse
from mmprompt_jax.runs.folder import RunFolder

# In version 1, the programs take a batch that has its inputs beside "case", not in "inputs".
VERSION = 2
ONNX_VERSION = 3  # It has graphs for ONNX Runtime, in place of the weights and the programs.
MANIFEST = "export.json"  # Written last, so that a folder without it is no export.
WEIGHTS = "model.safetensors"
ARCHITECTURE = "architecture.json"  # From version 2, unless the model has code of the user's.
STATISTICS = "statistics.json"  # From version 2. It is read only to explain, or for a coverage.
GRAPH = "model.onnx"
REUSE_GRAPH = "reuse.onnx"  # From the towers' outputs on. It is read only to explain.
TOWER_OUTPUTS = "tower_outputs/"  # In a graph, it begins the name of a tower's output.
DATA_SUFFIX = ".data"  # Added to a graph's name, for the file that holds its weights.
CARD = "README.md"
REQUIREMENTS = "requirements.txt"

_STORED_BY_NAME = {stored.name: stored for stored in STORED_CLASSES}


class Program(NamedTuple):
    """Names one of an export's programs, each of which is for one group of cases and one length.

    Attributes:
        group: The bits of the inputs that its batches leave out.
        length: What its batches are padded to.
        tower: The input whose tower is all that it runs, if any.
        reuses_towers: Whether it starts from the towers' outputs.
    """

    group: int
    length: int
    tower: str | None = None
    reuses_towers: bool = False

    @property
    def file_name(self) -> str:
        """The name of the file that holds it."""
        kind = "forward"
        if self.reuses_towers:
            kind = "reuse"
        elif self.tower is not None:
            kind = "tower"
        return f"{kind}-{self.group}-{self.length}.jaxexport"


def programs_of(description: ModelDescription, reuse: TowerReuse | None) -> list[Program]:
    """Returns the programs that an export for JAX has of a model."""
    if reuse and reuse.tower_lengths:
        programs = [
            Program(group, length, tower=description.only_input_of(group))
            for group, length in reuse.tower_lengths
        ]
    else:
        programs = [Program(group, length) for group, length in description.lengths]
    for group, length in reuse.lengths if reuse else ():
        programs.append(Program(group, length, reuses_towers=True))
    return programs


def names_in(folder: epath.Path) -> list[str]:
    """Returns the names of the files of the export in a folder, or none if it holds no export."""
    with contextlib.suppress(UserError, KeyError, TypeError):
        return [MANIFEST, *files.read_json_object(folder / MANIFEST)["crc32"]]
    return []


def to_json(value: Any, tokenizer_files: dict[str, bytes]) -> Any:
    """Returns a description, or any part of one, as the values that `export.json` holds.

    Args:
        value: A dataclass that `export_names` lists, a tokenizer, a sequence or a plain value.
        tokenizer_files: Receives the content of each tokenizer, by the name of its file.

    Raises:
        UserError: If the value holds an instance of a class that the format cannot store.
    """
    if isinstance(value, tokenizers.Tokenizer):
        return {"tokenizer": _add_tokenizer_file(value, tokenizer_files)}
    if isinstance(value, list | tuple):
        return [to_json(item, tokenizer_files) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    python_class = type(value)
    stored = next((entry for entry in STORED_CLASSES if entry.stores(value)), None)
    if stored is None:
        raise UserError(
            f"This run lays out its inputs with {python_class.__module__}:{python_class.__name__}, "
            "which is Python code that an export cannot hold. `serve` takes the run itself."
        )
    fields = {
        key: to_json(getattr(value, field_name), tokenizer_files)
        for key, field_name in stored.field_names.items()
    }
    return {"class": stored.name, **fields}


def _add_tokenizer_file(tokenizer: tokenizers.Tokenizer, tokenizer_files: dict[str, bytes]) -> str:
    """Adds a tokenizer to the files unless an equal one is there, and returns its file's name."""
    content = tokenizer.to_str().encode()
    for name, known_content in tokenizer_files.items():
        if known_content == content:
            return name
    name = f"tokenizer-{len(tokenizer_files) + 1}.json" if tokenizer_files else "tokenizer.json"
    tokenizer_files[name] = content
    return name


def _from_json(value: Any, load_tokenizer: Callable[[str], tokenizers.Tokenizer]) -> Any:
    """Rebuilds what `to_json` stored. An unknown class or field raises a KeyError."""
    if isinstance(value, list):
        return tuple(_from_json(item, load_tokenizer) for item in value)
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        return load_tokenizer(value["tokenizer"])
    stored = _STORED_BY_NAME[value["class"]]
    fields = {
        stored.field_names[key]: _from_json(item, load_tokenizer)
        for key, item in value.items()
        if key != "class"
    }
    build = stored.build or stored.python_class
    return build(**fields, **stored.implied)


class Export:
    """Holds an export's description, and reads its other files against their checksums."""

    def __init__(self, folder: RunFolder, manifest: bytes | None = None):
        """Opens the export. `manifest` is the content of an `export.json` not yet written."""
        self.folder = folder
        path = folder.path / MANIFEST
        try:
            content = json.loads(manifest or path.read_bytes())
            self.version: int = content["format_version"]
            if self.version not in (1, VERSION, ONNX_VERSION):
                raise UserError(
                    f"{path} has format version {self.version}, and this release reads up to "
                    f"{ONNX_VERSION}. Upgrade mmprompt-jax."
                )
            self.checksums: Mapping[str, int] = dict(content["crc32"])
            self.jax_version: str = content.get("jax") or self._pinned_jax()
            self.is_onnx = self.version == ONNX_VERSION
            # Whether the graphs take inputs of any length, or only those padded to the longest.
            self.takes_any_length: bool = self.is_onnx and content["onnx"]["any_length"]
            self.is_int8: bool = self.is_onnx and content["onnx"]["int8"]
            load_tokenizer = functools.cache(self._load_tokenizer)
            self.description: ModelDescription = _from_json(content["description"], load_tokenizer)
            if not isinstance(self.description, ModelDescription):
                raise TypeError("it describes no model")
            stored_reuse = content.get("tower_reuse")
            self.tower_reuse: TowerReuse | None = _from_json(stored_reuse, load_tokenizer)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is of a newer release: {error!r}.") from None

    def read(self, name: str) -> bytes:
        """Returns the content of one of the export's files, and refuses one that has changed."""
        path = self.folder.path / name
        is_in_folder = path.name == name  # A name such as "../x" must not lead elsewhere.
        with files.reading(path):
            content = path.read_bytes() if is_in_folder else b""
        if zlib.crc32(content) != self.checksums.get(name):
            raise UserError(f"{path} is not as it was exported. Copy the whole folder again.")
        return content

    def read_statistics(self) -> RowStatistics:
        """Returns what the export knows of its run's rows, which in format 1 is nothing."""
        if STATISTICS not in self.checksums:
            reason = "An earlier release exported it without held-out scores. Export its run again."
            return RowStatistics(why_not_fitted=reason)
        return RowStatistics.from_json(json.loads(self.read(STATISTICS)))

    def _pinned_jax(self) -> str:
        """Returns the version of JAX in the export's requirements, or "of an unknown version"."""
        with contextlib.suppress(OSError):  # Predicting does not depend on this file.
            if pin := re.search(r"(?m)^jax==(\S+)", (self.folder.path / REQUIREMENTS).read_text()):
                return pin[1]
        return "of an unknown version"

    def _load_tokenizer(self, name: str) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self.read(name))
