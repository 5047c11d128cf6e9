"""Compares the kinds of prompt and LoRA on the demo's data.

All have the same backbone, masks and epochs.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Methods on OpenMoji")
NO_METHOD = {"prompt.kind": "none", "prompt.sharing": "case", "lora.rank": 0, "loss.balance": 0.0}


def get_config() -> ConfigDict:
    return load_config("demo")


def sweep(config: ConfigDict, add: Add) -> None:
    add(NO_METHOD)
    add(NO_METHOD | {"prompt.kind": "input"})
    for sharing in ("case", "modality", "pool"):
        add(NO_METHOD | {"prompt.kind": "attention", "prompt.sharing": sharing})
    add(NO_METHOD | {"lora.rank": 8, "loss.balance": 0.5}, defaults={"lora.alpha": 16.0})
