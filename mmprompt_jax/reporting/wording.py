"""How settings, cases and scores are written in tables and figures."""

import dataclasses
from typing import Any

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import Task
from mmprompt_jax.config import Settings
from mmprompt_jax.tasks import metrics

METHOD = "method"  # Stands for these axes together:
METHOD_AXES = ("prompt.kind", "head.enlarged", "backbone.trainable")
BASELINE = "No prompts"
CALIBRATED = "“Calibrated” is with the thresholds and temperatures fitted on validation."
NOTHING = "\N{EN DASH}"

_KINDS = {"none": BASELINE, "attention": "Attention-level", "input": "Input-level"}
_DATASETS = {"mmimdb": "MM-IMDb", "food101": "UPMC Food-101", "hateful_memes": "Hateful Memes"}
_FRACTIONS = {"accuracy": "accuracy", "macro_f1": "macro-F1", "auroc": "AUROC"}
_AXES = {
    METHOD: "Method",
    "data.name": "Dataset",
    "missing.type": "Missing",
    "missing.rate": "Missing rate",
    "missing.train.type": "Missing in training",
    "missing.train.rate": "Missing rate in training",
    "missing.test.type": "Missing in testing",
    "missing.test.rate": "Missing rate in testing",
    "prompt.length": "Prompt length",
    "prompt.first_layer": "First prompted layer",
    "prompt.last_layer": "Last prompted layer",
    "prompt.sharing": "Prompt sharing",
    "lora.rank": "LoRA rank",
    "loss.balance": "Class balance",
}


@dataclasses.dataclass(frozen=True)
class Unit:
    """A task's main metric as it is shown: fractions in per cent, and others as they are."""

    task: Task

    @property
    def scale(self) -> int:
        return 100 if self.task.metric in _FRACTIONS else 1

    @property
    def name(self) -> str:
        metric = self.task.metric
        name = f"{_FRACTIONS[metric]} (%)" if metric in _FRACTIONS else metric.upper()
        return name + " (lower is better)" * (metric in metrics.LOWER_IS_BETTER)

    def number(self, score: float | None, sign: str = "") -> str:
        if score is None or np.isnan(score):
            return NOTHING
        return f"{score * self.scale:{sign}z.{2 if self.scale == 100 else 4}f}"

    def spread(self, scores: np.ndarray) -> str:
        """The mean and, with several scores, their standard deviation."""
        if len(scores) < 2 or np.isnan(scores).any():
            return self.number(scores.mean() if len(scores) else None)
        return f"{self.number(scores.mean())} ± {self.number(scores.std(ddof=1))}"


def method_of(settings: Settings) -> str:
    kind = settings.prompt.kind
    parts = [_KINDS.get(kind, f"{kind} prompts")] * (kind != "none")
    parts += ["Enlarged head"] * settings.head.enlarged
    parts += ["Full fine-tuning"] * settings.backbone.trainable
    # A model with a template may still have query prompts.
    return ", ".join(parts) or ("No missing-aware prompts" if settings.data.template else BASELINE)


def is_plain(settings: Settings) -> bool:
    """Whether it is what the other methods are measured against."""
    extras = settings.prompt.kind != "none", settings.head.enlarged, settings.backbone.trainable
    return not any(extras)


def axis_title(axis: str) -> str:
    return _AXES.get(axis, axis)


def axis_value(axis: str, value: Any) -> str:
    if value is None:
        return NOTHING
    if axis.startswith("missing.") and axis.endswith(".rate"):
        return f"{100 * value:g}%"
    return _DATASETS.get(value, value) if axis == "data.name" else str(value) or "(none)"


def place_title(place: dict[str, Any]) -> str:
    """Names a point on some axes, as in "MM-IMDb, Missing: text"."""
    return ", ".join(
        f"{axis_title(axis)}: " * (axis not in (METHOD, "data.name")) + axis_value(axis, value)
        for axis, value in place.items()
        if value is not None
    )


def case_titles(modalities: tuple[str, ...]) -> dict[str, str]:
    """By the names in results.json, and in the order of the cases."""
    return {
        name: f"Missing {' and '.join(missing.absent_in(case, modalities))}" if case else "Complete"
        for case, name in enumerate(missing.case_names(modalities))
    }


def missing_type_title(kind: str, modalities: tuple[str, ...]) -> str:
    if kind != "both":
        return f"Missing {kind}"
    return f"Missing {' or '.join(modalities)}" if len(modalities) == 2 else "Missing any"


def split_title(split: str) -> str:
    return {"val": "Validation", "test": "Test"}[split]


def backbone_of(settings: Settings) -> str:
    names = settings.backbone
    return names.name or f"{names.text} and {names.image}"
