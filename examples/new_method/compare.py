"""Compares the method in distillation.py with two baselines on the demo's data, by missing rate.

    mmprompt sweep --config=examples/new_method/compare.py --seeds=0,1,2 --workdir=runs/distil
    mmprompt report --workdir=runs/distil

`train` with this config makes a single run with self-distillation.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config, use
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Self-distillation and two baselines", x="missing.rate")
METHODS = (
    {"prompt.kind": "none", "distillation.weight": 0.0},
    {"prompt.kind": "attention", "distillation.weight": 0.0},
    {"prompt.kind": "none", "distillation.weight": 1.0},
)


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.prompt.kind = "none"
    use(config, "distillation", "distillation:SelfDistillation")
    return config


def sweep(config: ConfigDict, add: Add) -> None:
    for rate in (0.3, 0.5, 0.7):
        for method in METHODS:
            add(method | {"missing.rate": rate})
