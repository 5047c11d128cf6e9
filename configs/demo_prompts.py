"""The demo with each kind of prompt. With --seeds=0,1,2 it draws docs/results.md's figure."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Kinds of prompt on OpenMoji")


def get_config() -> ConfigDict:
    return load_config("demo")


def sweep(config: ConfigDict, add: Add) -> None:
    # Six input-level prompts of 16 would outnumber the image's 37 tokens, at thrice the cost.
    for kind, length in ("none", 16), ("attention", 16), ("input", 4):
        add({"prompt.kind": kind}, defaults={"prompt.length": length})
