"""Compares recipes/fast with the other methods, on a table of films with posters and plots.

Give the data with --config.data.path=FOLDER. All methods have the same small encoders, masks and
calibration. The images and texts are small, so that even DCP trains in minutes on a CPU.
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
    "dpl.enabled": False,
    "generation.enabled": False,
}
# With these, the validation score of the usual head peaks before the last epoch.
TRAINING = {"train.epochs": 6, "optimizer.head.learning_rate": 4e-4, "missing.resample": False}
DPL = {
    "dpl.scale_scores": True,
    "dpl.train_final_layers": False,
    "optimizer.head.learning_rate": 1e-2,
}
# Each entry has the values that switch a method on, and then that method's own defaults. DCP and
# MoRA get the usual head, since their linear one does not suit these towers: see docs/methods.md.
METHODS: list[tuple[dict, dict]] = [
    ({}, {}),
    ({"prompt.kind": "attention"}, {}),
    ({"prompt.kind": "input"}, {}),
    ({"lora.rank": 8}, {"lora.alpha": 16.0}),
    (
        {"dcp.enabled": True},
        {
            "dcp.linear_head": False,
            # At its authors' rate of 1e-2, DCP learns nothing in an epoch here.
            "optimizer.prompts.learning_rate": 1e-3,
            "optimizer.backbone.learning_rate": 1e-3,
        },
    ),
    (
        {"mora.enabled": True},
        {"mora.linear_head": False, "optimizer.adapters.learning_rate": 1e-2},  # Its authors' rate.
    ),
    ({"dpl.enabled": True}, DPL | {"train.epochs": 20}),  # Alone, it peaks later.
    ({"dpl.enabled": True, "prompt.kind": "attention"}, DPL),
    ({"generation.enabled": True}, {}),
]


def get_config() -> ConfigDict:
    config = load_config("recipes/fast")
    config.data.image_size = 84
    config.data.max_text_length = 48
    config.train.metric = "macro_ap"
    for split in ("train", "val", "test"):
        config.missing[split].rate = 0.7
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    for axes, defaults in METHODS:
        add(NO_METHOD | axes, defaults=TRAINING | defaults)
    add(NO_METHOD | {"head.experts": True})
    add(NO_METHOD | {"head.experts": True, "head.kernel": True})
    add(NO_METHOD | {"head.experts": True, "head.stack": True})  # This is recipes/fast.
