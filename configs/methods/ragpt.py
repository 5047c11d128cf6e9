"""RAGPT on ViLT with its authors' settings, for MM-IMDb: --config.data.path=FOLDER.

They use the same for the other datasets. `sweep` runs the three missing types.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Layout
from mmprompt_jax.experiments.paper_grids import each_missing_type

LAYOUT = Layout("RAGPT")
BY_DATASET = {"mmimdb": {"data.plots": "longest"}}  # The authors take each film's outline.


def get_config() -> ConfigDict:
    config = load_config("mmimdb")
    config.backbone.dropout = 0.0
    config.data.max_text_length = 128

    config.prompt.kind = "none"
    config.ragpt.enabled = True
    for group in (config.optimizer.prompts, config.optimizer.head):
        group.learning_rate, group.weight_decay = 1e-3, 5e-5
    config.optimizer.beta2 = 0.999
    config.optimizer.decay_biases = True
    config.train.batch_size = 64
    config.train.validations_per_epoch = 1
    return config


sweep = each_missing_type(BY_DATASET)
