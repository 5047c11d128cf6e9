"""Reproduces the paper's Figure 5a: trained with either input missing, tested without text."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("Trained with either input missing, tested with text missing")


def get_config() -> ConfigDict:
    return load_config("mmimdb", {"missing.test.type": "text"})


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    for kind in paper.PROMPT_KINDS:
        for rate in paper.MISSING_RATES:
            add({"prompt.kind": kind, "missing.test.rate": rate}, defaults)
