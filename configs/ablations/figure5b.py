"""Figure 5b: input-level prompts trained at one missing rate and tested at every other."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("Figure 5b: trained at one missing rate, tested at others")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    for trained in (0.1, 0.7, 0.9):
        defaults = paper.dataset_defaults(config.data.name) | {"missing.val.rate": trained}
        for tested in paper.MISSING_RATES:
            add({"missing.train.rate": trained, "missing.test.rate": tested}, defaults)
