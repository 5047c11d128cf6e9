"""Trains the method in method.py on the demo's data. Copy this folder to start your own."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config, use


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.prompt.kind = "none"
    use(config, "input_prompt", "method:InputPrompt")
    config.input_prompt.length = 2
    return config
