"""Reproduces the paper's Figure 4: every missing rate, the same in training and testing."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("The same missing rate in training and testing", x="missing.rate")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    for missing_type in paper.MISSING_TYPES:
        for rate in paper.MISSING_RATES:
            for kind in paper.PROMPT_KINDS:
                axes = {"missing.type": missing_type, "missing.rate": rate, "prompt.kind": kind}
                add(axes, defaults)
