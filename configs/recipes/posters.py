"""Compares recipes/fast with the other methods, on a table of films with posters and plots.

Give the data with --config.data.path=FOLDER. All methods have the same small encoders, masks and
calibration.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Methods on film posters")
NO_METHOD = {
    "prompt.kind": "none",
    "lora.rank": 0,
    "head.experts": False,
    "head.kernel": False,
    "head.stack": False,
    "dcp.enabled": False,
    "mora.enabled": False,
    "generation.enabled": False,
}
# Methods that adapt the encoders must run them in every step, and so get only a short training.
SHORT_TRAINING = {
    "train.epochs": 2,
    "optimizer.head.learning_rate": 1e-3,
    "missing.resample": False,
}
# Each entry has the values that switch a method on, and then that method's own defaults.
METHODS: list[tuple[dict, dict]] = [
    ({}, {}),
    ({"prompt.kind": "attention"}, {}),
    ({"lora.rank": 8}, {"lora.alpha": 16.0}),
    (
        {"dcp.enabled": True},
        # At its authors' rate of 1e-2, DCP learns nothing in an epoch here.
        {"optimizer.prompts.learning_rate": 1e-3, "optimizer.backbone.learning_rate": 1e-3},
    ),
    (
        {"mora.enabled": True},
        # These are its authors' rates.
        {"optimizer.adapters.learning_rate": 1e-2, "optimizer.head.learning_rate": 1e-2},
    ),
    ({"generation.enabled": True}, {}),
]


def get_config() -> ConfigDict:
    config = load_config("recipes/fast")
    config.data.max_text_length = 64
    for split in ("train", "val", "test"):
        config.missing[split].rate = 0.7
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    for axes, defaults in METHODS:
        add(NO_METHOD | axes, defaults=SHORT_TRAINING | defaults)
    add(NO_METHOD | {"head.experts": True})
    add(NO_METHOD | {"head.experts": True, "head.kernel": True})
    add(NO_METHOD | {"head.experts": True, "head.stack": True})  # This is recipes/fast.
