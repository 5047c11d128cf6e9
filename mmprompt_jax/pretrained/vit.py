"""Reads ViT, and DINOv2, which has its layers."""

from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.towers import ImageTower
from mmprompt_jax.pretrained import parts
from mmprompt_jax.pretrained.source import ModelConfig, ModelFiles, Tensors

DINOV2_LAYER = {
    **parts.VIT_LAYER,
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
}
IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


def image_tower(source: ModelFiles, image_size: int) -> parts.MappedTower:
    """Returns the model as an image tower, with its weight map and its rule for resizing images."""
    config = source.config
    family = config.require("model_type", "vit", "dinov2")
    is_dinov2 = family == "dinov2"
    patch = config["patch_size"]
    stored_size = config["image_size"]
    usual_size = stored_size
    if is_dinov2:
        config.require("use_swiglu_ffn", False)
        mlp_width = int(config["hidden_size"] * config["mlp_ratio"])
        config = ModelConfig(config.origin, {**config, "intermediate_size": mlp_width})
        usual_size = min(stored_size, 224)  # Its positions are stored for 518 pixels.
    spec = parts.encoder_spec(config, pre_norm=True)
    size = image_size or usual_size
    pixels = parts.image_spec(source, patch, size, IMAGENET_STATISTICS if is_dinov2 else {})

    def weights(tensors: Tensors) -> parts.Params:
        """Returns the tower's parameters, from the checkpoint's tensors."""
        tensors = tensors.without_prefix(f"{family}.")
        names = DINOV2_LAYER if is_dinov2 else parts.VIT_LAYER
        layers = parts.encoder(tensors, spec, "encoder.layer", names)
        if is_dinov2:
            _fold_layer_scales(layers, tensors, spec)
        return {
            "embeddings": parts.vit_embeddings(tensors, pixels, stored_size // patch, spec.width),
            "encoder": {**layers, "final_norm": tensors.norm("layernorm", spec.width)},
        }

    rule = parts.image_rule(source, "square", size, patch, "bicubic" if is_dinov2 else "bilinear")
    return ImageTower(spec, pixels), weights, rule


def _fold_layer_scales(layers: parts.Params, tensors: Tensors, spec: EncoderSpec) -> None:
    """Multiplies DINOv2's scale of each residual branch into that branch's last layer, in place."""
    for number in range(spec.depth):
        layer = layers[f"layer_{number}"]
        for branch, part in (1, "output"), (2, "mlp_out"):
            scale = tensors.take(f"encoder.layer.{number}.layer_scale{branch}.lambda1", spec.width)
            for kernel_or_bias in layer[part].values():
                kernel_or_bias *= scale
