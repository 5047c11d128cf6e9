"""Compares the kinds of prompt on the demo's data.

docs/results.md has the commands that sweep and report it.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Kinds of prompt on OpenMoji")


def get_config() -> ConfigDict:
    return load_config("demo")


def sweep(config: ConfigDict, add: Add) -> None:
    for kind in ("none", "attention", "input"):
        add({"prompt.kind": kind})
