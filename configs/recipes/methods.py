"""Every method on the demo's data, with the same backbone, masks and epochs."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Methods on OpenMoji")


def get_config() -> ConfigDict:
    return load_config("demo")


def sweep(config: ConfigDict, add: Add) -> None:
    plain = {"prompt.kind": "none", "prompt.sharing": "case", "lora.rank": 0, "loss.balance": 0.0}
    add(plain)
    add(plain | {"prompt.kind": "input"}, defaults={"prompt.length": 4})
    for sharing in ("case", "modality", "pool"):
        add(plain | {"prompt.kind": "attention", "prompt.sharing": sharing})
    add(plain | {"lora.rank": 8, "loss.balance": 0.5}, defaults={"lora.alpha": 16.0})
