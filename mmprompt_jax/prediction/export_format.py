"""The files of an export. Its description is stored field by field, and names no code."""

import contextlib
import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers
from etils import epath

from data_pipelines.batching.collate import Layout
from data_pipelines.batching.second_inputs import SecondInputs
from data_pipelines.batching.square_layout import SquareLayout
from data_pipelines.batching.vilt_layout import ViltLayout
from data_pipelines.dataset import DataRules, FeatureSpec, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.feature_files import NamedFeatures
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import ImageRule, Picture
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.stand_ins import PictureOrWhite, TextOrEmpty
from data_pipelines.modalities.table import Table
from data_pipelines.modalities.text import Text, WordedText
from data_pipelines.modalities.video import Video
from data_pipelines.settings import Columns, DataSettings
from mmprompt_jax.prediction.description import Description
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.folder import RunFolder

VERSION = 1
MANIFEST = "export.json"  # Written last, so that a folder without it is no export.
WEIGHTS = "model.safetensors"

# All that opening an export can construct. Their names and fields are part of the format.
CLASSES = {
    x.__name__: x
    for x in (
        *(Description, Task, Calibration, DataSettings, Columns, DataRules, Preprocessor),
        *(Layout, ViltLayout, SquareLayout, SecondInputs, FeatureSpec, ImageRule),
        *(TextOrEmpty, PictureOrWhite),
        *(Text, WordedText, Picture, Audio, Video, Table, Features, NamedFeatures),
    )
}


def program_name(group: int, length: int) -> str:
    return f"forward-{group}-{length}.jaxexport"


def names_in(folder: epath.Path) -> list[str]:
    """Returns the files of the export in a folder, if there is one."""
    with contextlib.suppress(UserError, KeyError, TypeError):
        return [MANIFEST, *files.read_json_object(folder / MANIFEST)["crc32"]]
    return []


def to_json(value: Any, others: dict[str, bytes]) -> Any:
    """Adds the files of its tokenizers to `others`."""
    if isinstance(value, tokenizers.Tokenizer):
        content = value.to_str().encode()
        new = f"tokenizer-{len(others) + 1}.json" if others else "tokenizer.json"
        name = next((name for name, known in others.items() if known == content), new)
        others[name] = content
        return {"tokenizer": name}
    if dataclasses.is_dataclass(value):
        kind = type(value)
        if CLASSES.get(kind.__name__) is not kind:
            raise UserError(
                f"This run lays out its inputs with {kind.__module__}:{kind.__name__}, which is "
                "Python code that an export cannot hold. `serve` takes the run itself."
            )
        fields = {x.name: to_json(getattr(value, x.name), others) for x in dataclasses.fields(kind)}
        return {"class": kind.__name__, **fields}
    return [to_json(x, others) for x in value] if isinstance(value, list | tuple) else value


def _from_json(value: Any, tokenizer: Callable[[str], tokenizers.Tokenizer]) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(x, tokenizer) for x in value)
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        return tokenizer(value["tokenizer"])
    fields = {key: _from_json(x, tokenizer) for key, x in value.items() if key != "class"}
    return CLASSES[value["class"]](**fields)


class Export:
    def __init__(self, folder: RunFolder, manifest: bytes | None = None):
        """Takes the `manifest` of one that does not have it yet."""
        self.folder, path = folder, folder.path / MANIFEST
        tokenizer = functools.cache(lambda name: tokenizers.Tokenizer.from_buffer(self.read(name)))
        try:
            content = json.loads(manifest or path.read_bytes())
            if (version := content["format_version"]) != VERSION:
                raise UserError(
                    f"{path} has format version {version}, and this release reads {VERSION}. "
                    "Upgrade mmprompt-jax."
                )
            self.checksums: Mapping[str, int] = dict(content["crc32"])
            self.description: Description = _from_json(content["description"], tokenizer)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is of a newer release: {error!r}.") from None

    def read(self, name: str) -> bytes:
        path = self.folder.path / name
        with files.reading(path):
            content = path.read_bytes() if path.name == name else b""
        if zlib.crc32(content) != self.checksums.get(name):
            raise UserError(f"{path} is not as it was exported. Copy the whole folder again.")
        return content
