"""Reproduces the paper's Figure 5c: trained on complete data, with new cases in each epoch."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("Trained on complete data with resampling")


def get_config() -> ConfigDict:
    return load_config("mmimdb", {"missing.train.rate": 0.0, "missing.resample": True})


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    for kind in paper.PROMPT_KINDS:
        for rate in paper.MISSING_RATES:
            add({"prompt.kind": kind, "missing.test.rate": rate}, defaults)
