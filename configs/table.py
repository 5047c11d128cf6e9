"""Your own images and texts: --config.data.path=FOLDER. See docs/own-data.md.

These are the paper's prompts on ViLT. The configs in recipes/ use towers that suit a laptop.
"""

from ml_collections import ConfigDict

from mmprompt_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "table"

    # No input is hidden throughout. Instead, complete training examples draw a new case in
    # every epoch, so that every case is trained.
    for split in ("train", "val", "test"):
        config.missing[split].rate = 0.0
    config.missing.resample = True

    # Most tables are far smaller than the paper's datasets, and need more steps to an epoch.
    config.train.batch_size = 32
    config.train.epochs = 10
    config.train.validations_per_epoch = 1
    config.optimizer.head.learning_rate = 1e-3
    return config
