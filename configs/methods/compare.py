"""Compares all methods with the same data, masks, batches, epochs and choice of checkpoint.

It runs MM-IMDb (--config.data.path=FOLDER) on both CLIP and ViLT, since no backbone takes all the
methods. Given another backbone, it runs the methods that suit it. A published method keeps its
authors' optimiser.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.config import schema, to_settings
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("All methods under one protocol")
CLIP = "openai/clip-vit-base-patch16"
VILT = "dandelin/vilt-b32-mlm"
NO_METHOD = {
    "prompt.kind": "none",
    "prompt.sharing": "case",
    "head.enlarged": False,
    "lora.rank": 0,
    "dcp.enabled": False,
    "mora.enabled": False,
    "aoept.enabled": False,
    "ragpt.enabled": False,
    "generation.enabled": False,
    "dpl.enabled": False,
}
FOR_ANY_BACKBONE: list[dict] = [
    {},
    {"head.enlarged": True},
    {"prompt.kind": "input"},
    {"prompt.kind": "attention", "prompt.sharing": "case"},
    {"prompt.kind": "attention", "prompt.sharing": "modality"},
    {"prompt.kind": "attention", "prompt.sharing": "pool"},
    {"lora.rank": 8},
]
FOR_A_JOINT_ENCODER = ("aoept", "ragpt")
FOR_TWO_TOWERS = ("dcp", "mora", "generation", "dpl")


def get_config() -> ConfigDict:
    config = load_config("mmimdb")
    config.backbone.name = CLIP
    config.backbone.dropout = 0.0
    config.data.max_text_length = 128  # CLIP reads 77 at most.
    config.train.batch_size = 128
    config.train.validations_per_epoch = 1
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    backbones = [CLIP, VILT] if config.backbone.name == CLIP else [config.backbone.name]
    for backbone in backbones:
        baseline = {"backbone.name": backbone} | NO_METHOD
        for axes in FOR_ANY_BACKBONE:
            add(baseline | axes)
        is_joint = backbone == VILT or (backbone != CLIP and _has_joint_encoder(config))
        for method in FOR_A_JOINT_ENCODER if is_joint else FOR_TWO_TOWERS:
            add(baseline | {f"{method}.enabled": True}, defaults=_authors_settings(method))


def _authors_settings(method: str) -> dict:
    """Returns the method's own keys and the optimiser's, from the config of its authors."""
    if method == "generation":  # It has no such config.
        return {}
    values = schema.values_of(load_config(f"methods/{method}"))
    prefixes = (f"{method}.", "optimizer.")
    return {key: value for key, value in values.items() if key.startswith(prefixes)}


def _has_joint_encoder(config: ConfigDict) -> bool:
    """Returns whether the config's backbone reads all inputs in one encoder, as ViLT does."""
    from mmprompt_jax.pretrained import backbones

    return "joint" in backbones.describe(to_settings(config)).module.encoders
