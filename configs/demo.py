"""Sorts OpenMoji's emoji into nine groups by picture and name, in minutes on a laptop."""

from ml_collections import ConfigDict

from mmprompt_jax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.name = "demo"
    config.data.max_text_length = 24
    config.data.image_size = 84

    # For the paper's backbone instead: --config.backbone.name=dandelin/vilt-b32-mlm
    config.backbone.name = ""
    config.backbone.text = "sentence-transformers/all-MiniLM-L6-v2"
    config.backbone.image = "facebook/dinov2-small"
    config.backbone.dropout = 0.0

    config.prompt.kind = "attention"
    # This rate had the lowest validation loss for a head without prompts.
    config.optimizer.head.learning_rate = 4e-4
    config.train.epochs = 3
    config.train.batch_size = 32
    config.train.validations_per_epoch = 1
    return config
