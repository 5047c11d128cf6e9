"""Fits a stacked head on small frozen encoders, for any inputs.

Give the data with --config.data.path=FOLDER and --config.data.inputs=... Nothing adapts the
encoders, so each file is encoded once, for this run and all later ones. docs/inputs.md has
examples, and docs/results.md has scores.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("table")  # It hides no validation or test data.
    config.backbone.name = ""
    config.backbone.text = "sentence-transformers/all-MiniLM-L6-v2"
    config.backbone.image = "facebook/dinov2-small"
    config.backbone.audio = "openai/whisper-base"
    config.backbone.dropout = 0.0
    config.data.image_size = 112
    config.data.frames = 4
    config.data.max_text_length = 256

    config.prompt.kind = "none"
    config.head.experts = True
    config.head.stack = True
    # These two count only if a method adapts the encoders, so that the head is trained in steps.
    config.optimizer.head.learning_rate = 2e-3
    config.train.epochs = 30
    config.calibration.temperatures = True
    # In a multi-label task, a threshold of 0.5 would seldom choose a rare label.
    config.calibration.priors = True
    return config
