"""Reads the settings and weights of the parts that many families of models share."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from data_pipelines import parallel
from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule, ImageShape
from data_pipelines.settings import DataSettings
from mmprompt_jax.models.embeddings import ImageSpec, TextSpec
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.network import Fusion
from mmprompt_jax.models.towers import Pooling, Tower
from mmprompt_jax.pretrained.revisions import Revisions
from mmprompt_jax.pretrained.source import ModelConfig, ModelFiles, Tensors, aligned_copy

Params = dict[str, Any]
# A tower, its weight map, and what preparing its input needs, as in `towers.Loaded`.
MappedTower = tuple[Tower, Callable[[Tensors], Params], Any]

# Our name for each part of a layer, and the name that ViT's checkpoints have for it.
VIT_LAYER = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "output": "attention.output.dense",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
}
# By the names that sentence-transformers has had for them. A vector's length does not matter here.
POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("mean", "mean_tokens", "mean_sqrt_len_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean"),
    "lasttoken": "last",
}
# The e5 models state their prefix only in their cards, which ask for this one where embeddings
# serve as features. Those called "instruct" take a description of the task in its place.
E5_PREFIX = "query: "
_E5_NAME = re.compile(r"\be5-(small|base|large)\b(?!.*instruct)", re.IGNORECASE)
_E5_CARD = b'Each input text should start with "query: "'


@dataclasses.dataclass(frozen=True)
class Backbone:
    """Holds a pretrained model as its config describes it. Its weights are read on request."""

    module: Fusion
    text_spec: TextSpec
    image_rule: ImageRule | None
    tokenizer_files: ModelFiles | None  # None if it reads no text.
    # Returns {"backbone": ...}, and any other part of the classifier that starts pretrained.
    read_weights: Callable[[], Params]
    rules: str = ""  # How it pools and takes its pixels, as the model's own files say.
    data: DataSettings = dataclasses.field(default_factory=DataSettings)  # For its inputs.
    # The same model with the pooling and pixel statistics of 0.1.0, if those differ.
    former: "Backbone | None" = None
    text_prefix: str = ""  # What goes before each text.
    revisions: Revisions = dataclasses.field(default_factory=Revisions)  # How it was read.
    sources: tuple[ModelFiles, ...] = ()  # The models that its weights come from.


def pooling(source: ModelFiles) -> Pooling:
    """Returns the pooling that a sentence-transformers model states, and for any other the mean."""
    stated = source.json("1_Pooling/config.json") if source.rules_version >= 2 else None
    if not stated:
        return "mean"
    # Older files have a flag for each mode, and newer ones name the mode or a list of modes.
    flags = [key.removeprefix("pooling_mode_") for key in stated if stated[key] is True]
    modes = stated.get("pooling_mode", [flag for flag in flags if flag in POOLINGS])
    poolings = {POOLINGS.get(str(mode)) for mode in np.atleast_1d(modes)}
    chosen = poolings.pop() if len(poolings) == 1 else None
    if chosen is None:
        raise UserError(
            f"{source.name}/1_Pooling/config.json must name one of {', '.join(POOLINGS)}."
        )
    return chosen


def text_prefix(source: ModelFiles) -> str:
    """Returns what a text model wants before each text, which for most is nothing.

    That is the default prompt in its config for sentence-transformers, or else e5's prefix.
    """
    if source.rules_version < 3:
        return ""
    stated = source.json("config_sentence_transformers.json")
    if stated and (prompt_name := stated.get("default_prompt_name")):
        prompt = (stated.get("prompts") or {}).get(prompt_name)
        if not isinstance(prompt, str):
            raise UserError(f"{stated.origin} has no text for its default prompt, {prompt_name!r}.")
        if prompt and (pooling_config := source.json("1_Pooling/config.json")):
            pooling_config.require("include_prompt", True)
        return prompt
    if _E5_NAME.search(source.name.rstrip("/").rpartition("/")[2]):
        return E5_PREFIX
    card = source.file("README.md")
    return E5_PREFIX if card and _E5_CARD in card.read_bytes() else ""


def image_rule(
    source: ModelFiles, shape: ImageShape, size: int, patch: int, usual_filter: str = "bicubic"
) -> ImageRule:
    """Returns the rule for resizing a model's images, with the filter that its processor names.

    `usual_filter` is the one that the family's processor takes where its file names none.
    """
    if source.rules_version < 3:
        return ImageRule(shape, size, patch)
    stated = source.image_processor().get("resample")
    if stated is None:
        return ImageRule(shape, size, patch, usual_filter)
    try:
        return ImageRule(shape, size, patch, Image.Resampling(stated).name.lower())
    except ValueError:
        raise UserError(
            f"{source.name}: resample is {stated!r}, not the number of one of Pillow's filters."
        ) from None


def image_spec(source: ModelFiles, patch: int, size: int, usual: Mapping[str, Any]) -> ImageSpec:
    """Returns an image encoder's patch grid and pixel statistics, for images of `size` pixels.

    `usual` has the family's "image_mean" and "image_std", for a model that states none.
    """
    if size % patch:
        raise UserError(
            f"data.image_size is {size}, but {source.name} needs a multiple of {patch}, "
            f"such as {max(1, round(size / patch)) * patch}."
        )
    stated = {**usual, **source.image_processor()}
    if source.rules_version >= 2 and not stated.get("do_normalize", True):
        stated = {"image_mean": 0.0, "image_std": 1.0}
    try:
        mean = np.broadcast_to(np.float64(stated.get("image_mean", 0.5)), 3)
        std = np.broadcast_to(np.float64(stated.get("image_std", 0.5)), 3)
    except (TypeError, ValueError):
        mean = std = np.zeros(3)
    if not (np.isfinite(mean).all() and (std > 0).all()):
        raise UserError(f"{source.name}: image_mean or image_std is not three usable numbers.")
    return ImageSpec(patch, size // patch, tuple(mean.tolist()), tuple(std.tolist()))


def encoder_spec(config: ModelConfig, **changes: Any) -> EncoderSpec:
    """Returns a transformer's sizes from a config with BERT's names, with `changes` applied."""
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    if width % heads:
        raise UserError(f"{config.origin}: {heads} heads do not divide the width, {width}.")
    fields = {
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": heads,
        "mlp_width": config["intermediate_size"],
        "epsilon": config.get("layer_norm_eps", 1e-12),
    }
    if "activation" not in changes:
        fields["activation"] = config.require("hidden_act", "gelu", "quick_gelu")
    return EncoderSpec(**{**fields, **changes})


def encoder(tensors: Tensors, spec: EncoderSpec, prefix: str, names: Mapping[str, str]) -> Params:
    """Returns the parameters of all an encoder's layers.

    `names` gives the checkpoint's name for each part of a layer, after `prefix.<number>.`.
    """

    def read(number: int) -> tuple[str, Params]:
        return f"layer_{number}", layer(tensors, spec, f"{prefix}.{number}", names)

    return dict(parallel.ordered_map(read, range(spec.depth), parallel.cores()))


def layer(tensors: Tensors, spec: EncoderSpec, prefix: str, names: Mapping[str, str]) -> Params:
    """Returns one layer's parameters. `names` maps our parts to their names after `prefix.`."""
    mlp_sizes = {"mlp_in": (spec.width, spec.mlp_width), "mlp_out": (spec.mlp_width, spec.width)}
    params = {}
    for part, stored_name in names.items():
        if part.endswith("norm"):
            params[part] = tensors.norm(f"{prefix}.{stored_name}", spec.width)
        else:
            inputs, outputs = mlp_sizes.get(part, (spec.width, spec.width))
            params[part] = tensors.dense(f"{prefix}.{stored_name}", inputs, outputs)
    return params


def query_key_value(weight: Float[np.ndarray, "3D D"], bias: Float[np.ndarray, "3D"]) -> Params:
    """Returns the three projections' parameters, from a checkpoint that has them in one matrix."""
    thirds = zip(("query", "key", "value"), np.split(weight, 3), np.split(bias, 3), strict=True)
    return {
        name: {"kernel": aligned_copy(matrix.T), "bias": vector} for name, matrix, vector in thirds
    }


def bert_embeddings(tensors: Tensors, prefix: str, vocabulary: int, width: int) -> Params:
    """Returns BERT's embeddings, with the first token type folded into the positions."""
    positions = tensors.take(f"{prefix}.position_embeddings.weight", -1, width)
    first_type = tensors.take(f"{prefix}.token_type_embeddings.weight", -1, width)[0]
    return {
        "words": tensors.take(f"{prefix}.word_embeddings.weight", vocabulary, width),
        "positions": positions + first_type,
        "norm": tensors.norm(f"{prefix}.LayerNorm", width),
    }


def patch_kernel(tensors: Tensors, name: str, patch: int, width: int) -> np.ndarray:
    """Rewrites a convolution whose stride is its size as a product with flattened patches."""
    kernel = tensors.take(name, width, 3, patch, patch)
    return aligned_copy(kernel.transpose(2, 3, 1, 0).reshape(-1, width))


def vit_embeddings(tensors: Tensors, spec: ImageSpec, stored_grid: int, width: int) -> Params:
    """Returns ViT's embeddings, with the positions resized from `stored_grid` patches a side."""
    projection = "embeddings.patch_embeddings.projection"
    positions = tensors.take("embeddings.position_embeddings", 1, 1 + stored_grid**2, width)[0]
    return {
        "class_token": tensors.take("embeddings.cls_token", 1, 1, width)[0, 0],
        "positions": resize_positions(positions, stored_grid, spec.grid),
        "projection": {
            "kernel": patch_kernel(tensors, f"{projection}.weight", spec.patch, width),
            "bias": tensors.take(f"{projection}.bias", width),
        },
    }


def resize_positions(
    positions: Float[np.ndarray, "1+P D"], old: int, new: int
) -> Float[np.ndarray, "1+P2 D"]:
    """Resizes a square grid of position embeddings from `old` to `new` patches a side.

    The first row is the class token's, and stays. The filter is PyTorch's bicubic one, whose
    kernel is not that of JAX.
    """
    if old == new:
        return positions
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    x = np.abs(centres[:, None] - taps)
    a = -0.75  # The parameter of Keys' cubic convolution, which follows.
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    taps = taps.clip(0, old - 1).astype(int)
    grid = positions[1:].reshape(old, old, -1)
    for _axis in ("rows", "columns"):
        # Elementwise, not by BLAS, so that every machine gets the same fingerprint.
        grid = (grid[taps] * weights[..., None, None]).sum(1).swapaxes(0, 1)
    return np.concatenate([positions[:1], grid.reshape(new * new, -1)], dtype=np.float32)
