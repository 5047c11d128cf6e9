"""Reproduces the paper's Figure 5b: prompts trained at one missing rate, tested at each."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("Trained at one missing rate, tested at others")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    for train_rate in (0.1, 0.7, 0.9):
        defaults = paper.dataset_defaults(config.data.name) | {"missing.val.rate": train_rate}
        for test_rate in paper.MISSING_RATES:
            add({"missing.train.rate": train_rate, "missing.test.rate": test_rate}, defaults)
