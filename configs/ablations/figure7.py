"""Figure 7: the prompt length, beside a head with the parameters of the default prompts added."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("Figure 7: the prompt length", x="prompt.length")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    add({"prompt.kind": "none"}, defaults)
    add({"prompt.kind": "none", "head.enlarged": True}, defaults)
    if config.prompt.kind != "none":
        for length in (1, 2, 4, 8, 16, 32):
            add({"prompt.kind": config.prompt.kind, "prompt.length": length}, defaults)
