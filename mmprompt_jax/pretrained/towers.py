"""Weight maps for text towers (BERT, MiniLM, RoBERTa) and image towers (ViT, DINOv2)."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule
from mmprompt_jax.models.embeddings import ImageSpec, TextSpec
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.network import Child
from mmprompt_jax.models.towers import ImageTower, Pooling, TextTower, Tower, Towers
from mmprompt_jax.pretrained import parts
from mmprompt_jax.pretrained.source import Config, Source, Tensors

BERT_LAYER = {
    **parts.VIT_LAYER,
    **{name: f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention_norm": "attention.output.LayerNorm",
    "mlp_norm": "output.LayerNorm",
}
DINOV2_LAYER = {
    **parts.VIT_LAYER,
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
}
IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


# By the names that sentence-transformers has had for them. A vector's length does not matter here.
POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("mean", "mean_tokens", "mean_sqrt_len_tokens"), "mean"),
    **dict.fromkeys(("cls", "cls_token"), "first"),
    **dict.fromkeys(("max", "max_tokens"), "max"),
    **dict.fromkeys(("weightedmean", "weightedmean_tokens"), "weighted_mean"),
    "lasttoken": "last",
}


class Loaded(NamedTuple):
    """A tower, with what it takes to feed it and to fill in its weights."""

    tower: Tower
    read_weights: Callable[[], parts.Params]
    takes: Any  # For text, the source of its tokenizer; for images, the rule that resizes them.


def join(text: Loaded, image: Loaded, max_text_length: int) -> parts.Backbone:
    towers = {"text": text, "image": image}
    module = Towers(tuple(Child(name, x.tower) for name, x in towers.items()))
    text_spec = getattr(text.tower, "text_spec", TextSpec(sys.maxsize, max_text_length, None))
    pixels = getattr(image.tower, "image_spec", ImageSpec(0, 0))
    return parts.Backbone(
        module,
        text_spec,
        image.takes,
        text.takes,
        lambda: {"backbone": {name: x.read_weights() for name, x in towers.items()}},
        rules=f"{getattr(text.tower, 'pooling', '')} {image.takes.kind} {pixels.mean} {pixels.std}",
    )


def text_tower(source: Source, max_text_length: int) -> Loaded:
    spec, text_spec = bert_specs(source.config, max_text_length)
    tower = TextTower(spec, text_spec, "mean" if source.former_rules else _pooling(source))
    return Loaded(
        tower, lambda: bert_weights(source.tensors(), source.config, spec, text_spec), source
    )


def _pooling(source: Source) -> Pooling:
    """That of a sentence-transformers model, and for any other the mean."""
    stated = source.json("1_Pooling/config.json") or {"pooling_mode": "mean"}
    flags = [key.removeprefix("pooling_mode_") for key in stated if stated[key] is True]
    named = np.atleast_1d(stated.get("pooling_mode", [x for x in flags if x in POOLINGS]))
    found = {POOLINGS.get(str(name)) for name in named}
    if len(found) != 1 or not (pooling := found.pop()):
        raise UserError(
            f"{source.name}/1_Pooling/config.json must name one of {', '.join(POOLINGS)}."
        )
    return pooling


def bert_specs(config: Config, max_text_length: int) -> tuple[EncoderSpec, TextSpec]:
    config.require("model_type", "bert", "roberta", "xlm-roberta")
    config.require("position_embedding_type", "absolute")
    spec = parts.encoder_spec(config, pre_norm=False)
    positions = min(max_text_length, config["max_position_embeddings"] - _first_position(config))
    return spec, TextSpec(config["vocab_size"], positions, spec.epsilon)


def bert_weights(
    tensors: Tensors, config: Config, spec: EncoderSpec, text_spec: TextSpec
) -> parts.Params:
    tensors = tensors.without_prefix("bert.").without_prefix("roberta.")
    embeddings = parts.bert_embeddings(tensors, "embeddings", text_spec.vocabulary, spec.width)
    tensors.take("embeddings.position_embeddings.weight", config["max_position_embeddings"], -1)
    positions = embeddings["positions"][_first_position(config) :][: text_spec.positions]
    return {
        "embeddings": {**embeddings, "positions": positions},
        "encoder": parts.encoder(tensors, spec, "encoder.layer", BERT_LAYER),
    }


def _first_position(config: Config) -> int:
    """RoBERTa counts positions from just past its padding id."""
    return 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1


def image_tower(source: Source, image_size: int) -> Loaded:
    config = source.config
    family = config.require("model_type", "vit", "dinov2")
    patch, stored_size = config["patch_size"], config["image_size"]
    own_size, statistics, names = stored_size, {}, parts.VIT_LAYER
    if family == "dinov2":
        config.require("use_swiglu_ffn", False)
        mlp_width = int(config["hidden_size"] * config["mlp_ratio"])
        config = Config(config.origin, {**config, "intermediate_size": mlp_width})
        # Its positions are stored for 518 pixels, but it is used at 224.
        own_size, statistics, names = min(stored_size, 224), IMAGENET_STATISTICS, DINOV2_LAYER
    spec = parts.encoder_spec(config, pre_norm=True)
    size = image_size or own_size
    pixels = parts.image_spec(source, patch, size, statistics)

    def read_weights() -> parts.Params:
        tensors = source.tensors().without_prefix(f"{family}.")
        layers = parts.encoder(tensors, spec, "encoder.layer", names)
        if family == "dinov2":
            _fold_layer_scales(layers, tensors, spec)
        return {
            "embeddings": parts.vit_embeddings(tensors, pixels, stored_size // patch, spec.width),
            "encoder": {**layers, "final_norm": tensors.norm("layernorm", spec.width)},
        }

    return Loaded(ImageTower(spec, pixels), read_weights, ImageRule("square", size, patch))


def _fold_layer_scales(layers: parts.Params, tensors: Tensors, spec: EncoderSpec) -> None:
    """DINOv2 scales each residual branch, which the branch's last matrix can do for it."""
    for n in range(spec.depth):
        layer = layers[f"layer_{n}"]
        for branch, part in (1, "output"), (2, "mlp_out"):
            scale = tensors.take(f"encoder.layer.{n}.layer_scale{branch}.lambda1", spec.width)
            layer[part] = {name: value * scale for name, value in layer[part].items()}
