"""Every method with the same data, masks, batches, epochs and choice of checkpoint.

It runs MM-IMDb (--config.data.path=FOLDER) on both CLIP and ViLT, since no backbone takes all the
methods. Given another backbone, it runs those that suit it. A published method keeps its authors'
optimiser.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.config import schema, to_settings
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("All methods under one protocol")
CLIP, VILT = "openai/clip-vit-base-patch16", "dandelin/vilt-b32-mlm"
PUBLISHED = ("dcp", "mora", "aoept", "ragpt")
PLAIN = {
    "prompt.kind": "none",
    "prompt.sharing": "case",
    "head.enlarged": False,
    "lora.rank": 0,
    **{f"{name}.enabled": False for name in (*PUBLISHED, "generation")},
}
ON_ANY: list[dict] = [
    {},
    {"head.enlarged": True},
    {"prompt.kind": "input"},
    *({"prompt.kind": "attention", "prompt.sharing": x} for x in ("case", "modality", "pool")),
    {"lora.rank": 8},
]


def get_config() -> ConfigDict:
    config = load_config("mmimdb")
    config.backbone.name = CLIP
    config.backbone.dropout = 0.0
    config.data.max_text_length = 128  # CLIP reads 77 at most.
    config.train.batch_size = 128
    config.train.validations_per_epoch = 1
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    name = config.backbone.name
    for backbone in (CLIP, VILT) if name == CLIP else (name,):
        plain = {"backbone.name": backbone} | PLAIN
        for axes in ON_ANY:
            add(plain | axes)
        is_joint = backbone == VILT or (backbone != CLIP and _is_joint(config))
        for method in ("aoept", "ragpt") if is_joint else ("dcp", "mora", "generation"):
            add(plain | {f"{method}.enabled": True}, _authors(method))


def _authors(method: str) -> dict:
    values = schema.values_of(load_config(f"methods/{method}")) if method in PUBLISHED else {}
    return {key: x for key, x in values.items() if key.startswith((f"{method}.", "optimizer."))}


def _is_joint(config: ConfigDict) -> bool:
    from mmprompt_jax.pretrained import backbones

    return "joint" in backbones.describe(to_settings(config)).module.encoders
