"""Finds a pretrained model's files, and reads its config, its tokenizer and its tensors."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from etils import epath

from data_pipelines import notices
from data_pipelines.errors import UserError
from data_pipelines.formats import safetensors_file, torch_file
from mmprompt_jax.pretrained import hub
from mmprompt_jax.pretrained.revisions import Revisions

_VOCABULARIES = ("vocab.txt", "vocab.json", "spm.model")
_TOKENIZER_SETTINGS = ("config.json", "tokenizer_config.json", "merges.txt")
_ALIGNMENT = 64  # In bytes. JAX's CPU backend copies an array unless it starts at a multiple of it.


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """Returns a copy in row order, which JAX can use on a CPU without making another."""
    memory = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclasses.dataclass(frozen=True)
class Tensors:
    """Holds a checkpoint's named tensors, and checks the shape of each that is taken."""

    origin: str  # Names the file in error messages.
    arrays: Mapping[str, Any]

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Returns a float32 copy of a tensor, or raises a `UserError` if it is absent or unfit.

        It must be finite and have the given `shape`, in which -1 stands for any size.
        """
        return aligned_copy(self._checked(name, *shape))

    def _checked(self, name: str, *shape: int) -> np.ndarray:
        """Returns what `take` does, but perhaps as a view of the checkpoint's file."""
        if not isinstance(self.arrays.get(name), np.ndarray):
            raise UserError(f"{self.origin} lacks the tensor {name}.")
        array = self.arrays[name]
        if len(shape) != array.ndim or any(
            size not in (-1, actual) for size, actual in zip(shape, array.shape, strict=True)
        ):
            expected = ["any" if size == -1 else size for size in shape]
            raise UserError(
                f"{self.origin}: the tensor {name} has shape {list(array.shape)}, not {expected}."
            )
        array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise UserError(f"{self.origin}: the tensor {name} has values that are not finite.")
        return array

    def dense(self, name: str, inputs: int, outputs: int) -> dict[str, np.ndarray]:
        """Returns a PyTorch linear layer's parameters as a Flax `Dense` has them."""
        kernel = self._checked(f"{name}.weight", outputs, inputs).T
        return {"kernel": aligned_copy(kernel), "bias": self.take(f"{name}.bias", outputs)}

    def norm(self, name: str, width: int) -> dict[str, np.ndarray]:
        """Returns a PyTorch LayerNorm's parameters under Flax's names."""
        scale = self.take(f"{name}.weight", width)
        bias = self.take(f"{name}.bias", width)
        return {"scale": scale, "bias": bias}

    def plus(self, arrays: Mapping[str, np.ndarray]) -> "Tensors":
        """Returns these tensors with others added, which our layers have and the model lacks."""
        return Tensors(self.origin, {**self.arrays, **arrays})

    def without_prefix(self, prefix: str) -> "Tensors":
        """Returns the tensors without a prefix that saving with a task's head puts on names."""
        arrays = {name.removeprefix(prefix): array for name, array in self.arrays.items()}
        return Tensors(self.origin, arrays)


class ModelConfig(dict[str, Any]):
    """Holds a model's JSON settings. A missing key raises a `UserError`, not a `KeyError`."""

    def __init__(self, origin: str, values: Mapping[str, Any]):
        super().__init__(values)
        self.origin = origin

    def __missing__(self, key: str) -> Any:
        raise UserError(f"{self.origin} does not say what the model's {key} is.")

    def section(self, name: str, defaults: Mapping[str, Any]) -> "ModelConfig":
        """Returns one tower's settings, with the `defaults` that transformers does not store."""
        return ModelConfig(self.origin, {**defaults, **self[name]})

    def renamed(self, **family_names: str) -> "ModelConfig":
        """Returns the settings with BERT's names added, as in `renamed(hidden_size="dim")`."""
        aliases = {name: self[family_name] for name, family_name in family_names.items()}
        return ModelConfig(self.origin, {**self, **aliases})

    def require(self, key: str, *supported: Any) -> Any:
        """Returns a setting, by default the first supported value, and refuses any other."""
        value = self.get(key, supported[0])
        if value not in supported:
            choices = " or ".join(map(str, supported))
            raise UserError(f"{self.origin} has {key}={value}, but only {choices} is supported.")
        return value


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """Reads a model from a folder in transformers' layout, or by its id on the Hugging Face hub."""

    name: str
    # The config key that names this model, for error messages.
    setting: str = dataclasses.field(default="backbone.name", kw_only=True)
    revisions: Revisions = dataclasses.field(default_factory=Revisions, compare=False, kw_only=True)
    # The JSON files that have been read, by name. An export keeps them, to rebuild the model from.
    json_read: dict[str, ModelConfig] = dataclasses.field(
        default_factory=dict, compare=False, init=False, repr=False
    )

    @property
    def rules_version(self) -> int:
        """Which of the model's files are followed; see `revisions.BACKBONE_RULES_VERSION`."""
        return self.revisions.rules_version

    @property
    def commit(self) -> str | None:
        """The commit that a hub model is read from, or None for a local one."""
        if not hub.is_hub_name(self.name):
            return None
        return self.revisions.commit_of(self.name, self.setting)

    @functools.cached_property
    def config(self) -> ModelConfig:
        """Returns the settings in config.json."""
        config = self.json("config.json")
        if config is None:
            raise UserError(f"{self.name} has no config.json, so it is not a pretrained model.")
        return config

    def json(self, filename: str) -> ModelConfig | None:
        """Returns the settings in one of the model's JSON files, or None if it has none such."""
        path = self.file(filename)
        if path is None:
            return None
        try:
            values = ModelConfig(f"{self.name}/{filename}", json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from error
        self.json_read[filename] = values
        return values

    def image_processor(self) -> Mapping[str, Any]:
        """Returns the settings of the model's image processor, which are empty if it has none."""
        processor = self.json("processor_config.json") if self.rules_version >= 2 else None
        if processor and processor.get("image_processor"):
            return processor["image_processor"]
        return self.json("preprocessor_config.json") or {}

    def tensors(self) -> Tensors:
        """Reads all the model's tensors, from safetensors or PyTorch files."""
        arrays: dict[str, Any] = {}
        paths = self._weight_files()
        for path in paths:
            is_safetensors = path.suffix == ".safetensors"
            part = safetensors_file.load_lazily(path) if is_safetensors else torch_file.load(path)
            if not isinstance(part, Mapping):
                raise UserError(f"{path} does not hold named tensors.")
            arrays |= part
        # The first BERT checkpoints kept TensorFlow's names for a LayerNorm's parameters.
        renamed = {
            name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): array
            for name, array in arrays.items()
        }
        return Tensors(str(paths[0]) if len(paths) == 1 else self.name, renamed)

    def _weight_files(self) -> list[epath.Path]:
        """Returns the one file that holds the weights, or all their shards."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if whole := self.file(name):
                return [whole]
            if index := self.json(f"{name}.index.json"):
                shards = sorted(set(map(str, index["weight_map"].values())))
                return [self._shard(shard, index) for shard in shards]
        raise UserError(f"{self.name} has neither model.safetensors nor pytorch_model.bin.")

    def _shard(self, name: str, index: ModelConfig) -> epath.Path:
        """Returns a file that an index lists, which must be in the model's own folder."""
        is_plain_name = name == epath.Path(name).name
        path = self.file(name) if is_plain_name else None
        if path is None:
            raise UserError(f"{index.origin} lists {name}, which is not beside it.")
        return path

    def has_tokenizer(self) -> bool:
        """Returns whether the model has a tokenizer's files, in any format."""
        return any(map(self.file, ("tokenizer.json", *_VOCABULARIES)))

    def tokenizer(self) -> tokenizers.Tokenizer:
        """Reads the model's tokenizer."""
        if not self.has_tokenizer():
            raise UserError(f"{self.name} has no tokenizer files; name one in backbone.tokenizer.")
        try:
            # transformers takes seconds to import, so it only converts the older formats.
            if ready := self.file("tokenizer.json"):
                return tokenizers.Tokenizer.from_buffer(ready.read_bytes())
            files = map(self.file, _VOCABULARIES + _TOKENIZER_SETTINGS)
            return _convert_tokenizer([path for path in files if path])
        except hub.Unavailable:
            raise
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise UserError(f"The tokenizer of {self.name} cannot be read: {error}") from error

    def file(self, filename: str) -> epath.Path | None:
        """Returns the path of one of the model's files, or None if it has no such file.

        Raises:
            hub.Unavailable: If the file is not in the cache, and the hub does not tell either way.
        """
        folder = epath.Path(self.name).expanduser()
        if folder.is_dir():
            return folder / filename if (folder / filename).exists() else None
        commit = self.commit
        if commit is None:
            raise UserError(f"{self.name} is neither a folder nor a hub id.")
        try:
            return hub.fetch(self.name, commit, filename, self.setting)
        except hub.Unavailable:
            # A run of an earlier release was trained on just the files that are now cached beside
            # the weights. That release did not always note which others the hub lacks.
            if self.rules_version < 3 and commit in hub.commits_with_weights(self.name):
                return None
            raise


def _convert_tokenizer(files: list[epath.Path]) -> tokenizers.Tokenizer:
    """Returns the tokenizer that transformers builds from vocabulary files of an older format."""
    with notices.quiet_import():
        from transformers import AutoTokenizer

    # Through a local copy, since transformers cannot read gs:// folders.
    with tempfile.TemporaryDirectory() as folder:
        for path in files:
            (epath.Path(folder) / path.name).write_bytes(path.read_bytes())
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
