"""Trains DPL's head with DCP's prompts on CLIP, with the settings of DPL's authors for MM-IMDb.

Give the dataset with --config.data.path=FOLDER, and --config.dcp.enabled=false for the head alone.
`sweep` runs the three missing types, and takes the authors' settings for whichever dataset
data.name names. They give none for Food-101, which keeps MM-IMDb's.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Layout
from mmprompt_jax.experiments.paper_grids import each_missing_type

LAYOUT = Layout("Decoupled Prototype Learning")
BY_DATASET = {
    "hateful_memes": {
        "dpl.margin_complete": 0.15,
        "dpl.margin_missing_first": 0.25,
        "dpl.margin_missing_second": 0.25,
        # Their script gives this weight, but their code without prompts ignores it. Try 0 too.
        "dpl.contrast_weight": 7.0,
        "train.validations_per_epoch": 9,
    },
}


def get_config() -> ConfigDict:
    config = load_config("methods/dcp")
    config.dpl.enabled = True
    return config


sweep = each_missing_type(BY_DATASET)
