"""recipes/fast against the other methods, on a table of films: --config.data.path=FOLDER.

All have the same small encoders, masks and calibration.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Methods on film posters")
PLAIN = {"prompt.kind": "none", "lora.rank": 0, "head.experts": False, "head.kernel": False} | {
    f"{name}.enabled": False for name in ("dcp", "mora", "generation")
}
BRIEF = {"train.epochs": 2, "optimizer.head.learning_rate": 1e-3, "missing.resample": False}
# MoRA has its authors' rates. With its prompts at 1e-2, DCP learnt nothing in an epoch.
METHODS: list[tuple[dict, dict]] = [
    ({}, {}),
    ({"prompt.kind": "attention"}, {}),
    ({"lora.rank": 8}, {"lora.alpha": 16.0}),
    (
        {"dcp.enabled": True},
        {f"optimizer.{x}.learning_rate": 1e-3 for x in ("prompts", "backbone")},
    ),
    ({"mora.enabled": True}, {f"optimizer.{x}.learning_rate": 1e-2 for x in ("adapters", "head")}),
    ({"generation.enabled": True}, {}),
]


def get_config() -> ConfigDict:
    config = load_config("recipes/fast")
    config.data.max_text_length = 64
    for split in ("train", "val", "test"):
        config.missing[split].rate = 0.7
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    for axes, own in METHODS:
        add(PLAIN | axes, defaults=BRIEF | own)
    for kernel in (False, True):  # The last is recipes/fast.
        add(PLAIN | {"head.experts": True, "head.kernel": kernel})
