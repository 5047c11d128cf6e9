"""Your own texts and features, such as audio and video: --config.data.path=FOLDER.

See docs/qap.md.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config


def get_config() -> ConfigDict:
    # As there, nothing is hidden for good, and training examples draw a new case in every epoch.
    config = load_config("table")
    config.data.template = "{text}"  # Without a [MASK], the labels need not be meaningful words.
    config.backbone.name = "google-bert/bert-base-uncased"

    # Missing-aware prompts, on top of the query prompts.
    config.prompt.kind = "attention"
    config.prompt.length = 4
    config.prompt.start = "normal"

    # A short run from a cold start: the gates are ajar, and the rates far above the paper configs'.
    config.query.gate_start = 0.1
    config.optimizer.adapters.learning_rate = 5e-4
    config.optimizer.clip_norm = 1.0
    for group in ("prompts", "adapters", "head"):
        config.optimizer[group].weight_decay = 0.0
    return config
