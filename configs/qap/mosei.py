"""CMU-MOSEI with Querying as Prompt: --config.data.path=FOLDER. See docs/qap.md."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("qap/music_avqa")
    config.data.name = "mosei"
    config.data.template = "Uttrance: {text} Sentiment score [-3, 3]."  # The supplement's spelling.
    return config
