"""CLIP's weight map: two towers from one checkpoint."""

import functools

import numpy as np

from data_pipelines.modalities.images import ImageRule
from mmprompt_jax.models.embeddings import TextSpec
from mmprompt_jax.models.towers import ImageTower, TextTower
from mmprompt_jax.pretrained import parts, towers
from mmprompt_jax.pretrained.source import Config, Source, Tensors

LAYER = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.out_proj",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
}
STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# transformers leaves a tower's settings out of config.json where they have these values.
_DEFAULTS = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_TEXT_DEFAULTS = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 49408,
    "max_position_embeddings": 77,
}
_IMAGE_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
}


def describe(source: Source, max_text_length: int, image_size: int) -> parts.Backbone:
    config = source.config
    text, image = (
        Config(config.origin, {**_DEFAULTS, **defaults, **config[name]})
        for name, defaults in [("text_config", _TEXT_DEFAULTS), ("vision_config", _IMAGE_DEFAULTS)]
    )
    width, size = config.get("projection_dim", 512), image_size or image["image_size"]
    positions = min(max_text_length, text["max_position_embeddings"])
    text_tower = TextTower(
        parts.encoder_spec(text, pre_norm=True, causal=True),
        TextSpec(text["vocab_size"], positions, epsilon=None),
        pooling="last",
        projection=width,
    )
    image_tower = ImageTower(
        parts.encoder_spec(image, pre_norm=True),
        parts.image_spec(source, image["patch_size"], size, STATISTICS),
        embedding_norm=True,
        projection=width,
    )

    tensors = functools.cache(source.tensors)

    def image_weights() -> parts.Params:
        weights = _image_weights(tensors(), image_tower, image["image_size"] // image["patch_size"])
        tensors.cache_clear()
        return weights

    rule = ImageRule("crop", size, image["patch_size"])
    stored = text["max_position_embeddings"]
    return towers.join(
        towers.Loaded(text_tower, lambda: _text_weights(tensors(), text_tower, stored), source),
        towers.Loaded(image_tower, image_weights, rule),
        max_text_length,
    )


def _text_weights(tensors: Tensors, tower: TextTower, stored_positions: int) -> parts.Params:
    d, spec, prefix = tower.spec.width, tower.text_spec, "text_model.embeddings"
    positions = tensors.take(f"{prefix}.position_embedding.weight", stored_positions, d)
    return {
        "embeddings": {
            "words": tensors.take(f"{prefix}.token_embedding.weight", spec.vocabulary, d),
            "positions": positions[: spec.positions],
        },
        "encoder": {
            **parts.encoder(tensors, tower.spec, "text_model.encoder.layers", LAYER),
            "final_norm": tensors.norm("text_model.final_layer_norm", d),
        },
        "projection": {"kernel": tensors.take("text_projection.weight", tower.projection, d).T},
    }


def _image_weights(tensors: Tensors, tower: ImageTower, stored_grid: int) -> parts.Params:
    d, spec, prefix = tower.spec.width, tower.image_spec, "vision_model.embeddings"
    positions = tensors.take(f"{prefix}.position_embedding.weight", 1 + stored_grid**2, d)
    kernel = parts.patch_kernel(tensors, f"{prefix}.patch_embedding.weight", spec.patch, d)
    return {
        "embeddings": {
            "class_token": tensors.take(f"{prefix}.class_embedding", d),
            "positions": parts.resize_positions(positions, stored_grid, spec.grid),
            "projection": {"kernel": kernel, "bias": np.zeros(d, np.float32)},
        },
        "embedding_norm": tensors.norm("vision_model.pre_layrnorm", d),  # Spelt so in the files.
        "encoder": {
            **parts.encoder(tensors, tower.spec, "vision_model.encoder.layers", LAYER),
            "final_norm": tensors.norm("vision_model.post_layernorm", d),
        },
        "projection": {"kernel": tensors.take("visual_projection.weight", tower.projection, d).T},
    }
