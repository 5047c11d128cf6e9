"""Classifies multimodal data with missing modalities by prompting a frozen transformer.

Example:
    config = mmprompt_jax.load_config("table", {"data.path": "my_data"})
    mmprompt_jax.train(config, "runs/first")
    mmprompt_jax.load("runs/first").predict(images=["cat.jpg", None], texts=[None, "a dog"])
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mmprompt_jax.errors import Stopped, UserError

# Otherwise etils reaches gs:// through TensorFlow, which predicting must not need.
os.environ.setdefault("EPATH_USE_TF", "false")
# Otherwise ONNX Runtime reports each model that it opens to its makers, over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from data_pipelines.dataset import Row
    from data_pipelines.sources.rows import Source
    from mmprompt_jax.config import Range, default_config, load_config, use
    from mmprompt_jax.estimators.estimators import Classifier, Regressor
    from mmprompt_jax.evaluation.evaluate import evaluate
    from mmprompt_jax.experiments.runner import sweep
    from mmprompt_jax.exporting.export import export
    from mmprompt_jax.models.context import Context, Problem
    from mmprompt_jax.models.method import ForwardPass, Method
    from mmprompt_jax.models.tokens import Tokens, Tuning
    from mmprompt_jax.models.towers import Tower
    from mmprompt_jax.prediction.opening import load
    from mmprompt_jax.reporting.report import report
    from mmprompt_jax.training.job import train
    from mmprompt_jax.training.setup import Setup

__all__ = [
    "Classifier",
    "Context",
    "ForwardPass",
    "Method",
    "Problem",
    "Range",
    "Regressor",
    "Row",
    "Setup",
    "Source",
    "Stopped",
    "Tokens",
    "Tower",
    "Tuning",
    "UserError",
    "default_config",
    "evaluate",
    "export",
    "load",
    "load_config",
    "report",
    "sweep",
    "train",
    "use",
]

# Each public name is imported on first use, so that `--help` does not wait for JAX.
_MODULE_OF_NAME = {
    "default_config": ".config",
    "load_config": ".config",
    "use": ".config",
    "Range": ".config",
    "Classifier": ".estimators.estimators",
    "Regressor": ".estimators.estimators",
    "Context": ".models.context",
    "Problem": ".models.context",
    "ForwardPass": ".models.method",
    "Method": ".models.method",
    "Tokens": ".models.tokens",
    "Tower": ".models.towers",
    "Tuning": ".models.tokens",
    "evaluate": ".evaluation.evaluate",
    "export": ".exporting.export",
    "load": ".prediction.opening",
    "report": ".reporting.report",
    "sweep": ".experiments.runner",
    "train": ".training.job",
    "Setup": ".training.setup",
    "Row": "data_pipelines.dataset",
    "Source": "data_pipelines.sources.rows",
}


def __getattr__(name: str) -> Any:
    """Imports the module that defines a public name, and returns what that name stands for."""
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(_MODULE_OF_NAME[name], __name__)
    return getattr(module, name)
