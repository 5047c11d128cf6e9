"""The recipe against the paper's prompts, on a table of films: --config.data.path=FOLDER."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Methods on film posters")


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.data.name = "table"
    config.data.image_size = 112
    config.data.max_text_length = 64
    config.prompt.start = "paper"
    config.optimizer.head.learning_rate = 1e-3
    config.calibration.thresholds = True
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    plain = {"prompt.kind": "none", "lora.rank": 0, "loss.balance": 0.0}
    best = load_config("recipes/best")
    balanced = plain | {"loss.balance": best.loss.balance}
    for axes in (plain, plain | {"prompt.kind": "attention"}, balanced):
        add(axes)
    add(balanced | {"lora.rank": best.lora.rank}, defaults={"lora.alpha": best.lora.alpha})
