"""Weight maps for text towers (BERT, MiniLM, RoBERTa) and image towers (ViT, DINOv2)."""

from collections.abc import Callable

from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule
from mmprompt_jax.models.embeddings import ImageSpec, TextSpec
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.towers import ImageTower, TextTower, Towers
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


def describe(text: Source, image: Source, max_text_length: int, image_size: int) -> parts.Backbone:
    spec, text_spec = bert_specs(text.config, max_text_length)
    image_tower, rule, read_image_weights = _image_tower(image, image_size)

    def read_weights() -> parts.Params:
        text_weights = bert_weights(text.tensors(), text.config, spec, text_spec)
        return {"backbone": {"text": text_weights, "image": read_image_weights()}}

    module = Towers(TextTower(spec, text_spec, pooling="mean"), image_tower)
    return parts.Backbone(module, text_spec, rule, text, read_weights)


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


def image_spec(source: Source, patch: int, size: int, defaults: dict) -> ImageSpec:
    if size % patch:
        raise UserError(
            f"data.image_size is {size}, but {source.name} needs a multiple of {patch}, "
            f"such as {max(1, round(size / patch)) * patch}."
        )
    statistics = {**defaults, **(source.json("preprocessor_config.json") or {})}
    mean, std = (tuple(statistics.get(key, (0.5,) * 3)) for key in ("image_mean", "image_std"))
    return ImageSpec(patch, size // patch, mean, std)


def _first_position(config: Config) -> int:
    """RoBERTa counts positions from just past its padding id."""
    return 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1


def _image_tower(
    source: Source, image_size: int
) -> tuple[ImageTower, ImageRule, Callable[[], parts.Params]]:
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
    pixels = image_spec(source, patch, size, statistics)

    def read_weights() -> parts.Params:
        tensors = source.tensors().without_prefix(f"{family}.")
        layers = parts.encoder(tensors, spec, "encoder.layer", names)
        if family == "dinov2":
            _fold_layer_scales(layers, tensors, spec)
        return {
            "embeddings": parts.vit_embeddings(tensors, pixels, stored_size // patch, spec.width),
            "encoder": {**layers, "final_norm": tensors.norm("layernorm", spec.width)},
        }

    return ImageTower(spec, pixels), ImageRule("square", size, patch), read_weights


def _fold_layer_scales(layers: parts.Params, tensors: Tensors, spec: EncoderSpec) -> None:
    """DINOv2 scales each residual branch, which the branch's last matrix can do for it."""
    for n in range(spec.depth):
        layer = layers[f"layer_{n}"]
        for branch, part in (1, "output"), (2, "mlp_out"):
            scale = tensors.take(f"encoder.layer.{n}.layer_scale{branch}.lambda1", spec.width)
            layer[part] = {name: value * scale for name, value in layer[part].items()}
