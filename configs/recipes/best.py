"""The most accurate recipe for any inputs: --config.data.path=FOLDER --config.data.inputs=...

It is recipes/fast on larger encoders. docs/results.md has the scores, and what else was tried.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("recipes/fast")
    config.backbone.text = "sentence-transformers/all-mpnet-base-v2"
    config.backbone.image = "google/siglip2-base-patch16-224"
    config.data.image_size = 0  # The backbone's own.
    return config
