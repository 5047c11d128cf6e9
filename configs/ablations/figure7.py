"""Reproduces the paper's Figure 7: the score along the prompt length.

It has two baselines without prompts. In one, the head is enlarged by as many parameters as the
default prompts have.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("The prompt length", x="prompt.length")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    add({"prompt.kind": "none"}, defaults)
    add({"prompt.kind": "none", "head.enlarged": True}, defaults)
    if config.prompt.kind != "none":
        for length in (1, 2, 4, 8, 16, 32):
            add({"prompt.kind": config.prompt.kind, "prompt.length": length}, defaults)
