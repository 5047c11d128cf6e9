"""How settings, cases and scores are written in tables and figures."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.inputs import TOWERS
from mmprompt_jax.config import Settings, schema, sections
from mmprompt_jax.tasks import metrics

METHOD = "method"  # Stands for these axes together, since the titles of the methods tell them:
METHOD_AXES = (
    "backbone.trainable",
    *(name for name, key in sections.switches().items() if key.type is not int),
)
BASELINE = "No prompts"
CALIBRATED = (
    "“Calibrated” is with the thresholds and temperatures that calibration.* asks for, and with "
    "several labels it is the macro-F1."
)
NOTHING = "\N{EN DASH}"

_DATASETS = {"mmimdb": "MM-IMDb", "food101": "UPMC Food-101", "hateful_memes": "Hateful Memes"}
_FRACTIONS = {
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "macro_ap": "macro-AP",
    "auroc": "AUROC",
}
_AXES = {
    METHOD: "Method",
    "data.name": "Dataset",
    "backbone.name": "Backbone",
    "train.metric": "Chosen by",
    "missing.type": "Missing",
    "missing.rate": "Missing rate",
    "missing.train.type": "Missing in training",
    "missing.train.rate": "Missing rate in training",
    "missing.test.type": "Missing in testing",
    "missing.test.rate": "Missing rate in testing",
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
        name = f"{_FRACTIONS[metric]} (%)" if metric in _FRACTIONS else metric.replace("mae", "MAE")
        return name + " (lower is better)" * (metric in metrics.LOWER_IS_BETTER)

    def of(self, metric: str) -> "Unit":
        return Unit(dataclasses.replace(self.task, metric=metric))

    def number(self, score: float | None, sign: str = "") -> str:
        if score is None or np.isnan(score):
            return NOTHING
        return f"{score * self.scale:{sign}z.{2 if self.scale == 100 else 4}f}"

    def spread(self, scores: np.ndarray) -> str:
        """The mean and, with several scores, their standard deviation."""
        if len(scores) < 2 or np.isnan(scores).any():
            return self.number(scores.mean() if len(scores) else None)
        return f"{self.number(scores.mean())} ± {self.number(scores.std(ddof=1))}"


def methods_of(settings: Settings) -> list[str]:
    return sections.titles(settings) + ["Full fine-tuning"] * settings.backbone.trainable


def method_of(settings: Settings) -> str:
    return ", ".join(methods_of(settings)) or BASELINE


def is_of_section(axis: str, settings: Settings) -> bool:
    """Whether it is a setting of a method, or of a class of the user's."""
    return any(axis.startswith(f"{section.name}.") for section in settings.sections)


def axis_title(axis: str) -> str:
    key = schema.keys().get(axis)
    return _AXES.get(axis) or (key and key.title) or axis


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
    } | {f"without_{name}": f"All without {name}" for name in modalities}


def headline_cases(names: Collection[str], modalities: tuple[str, ...]) -> dict[str, str]:
    """The titles of those that get a line or a column each: of many, each modality's absence."""
    titles, are_many = case_titles(modalities), any(x.startswith("without_") for x in names)
    return {
        x: titles[x] for x in names if x in titles and not (are_many and x.startswith("missing_"))
    }


def missing_type_title(kind: str, modalities: tuple[str, ...]) -> str:
    if kind == "one":
        return "Missing any one"
    if kind != "both":
        return f"Missing {kind}"
    return f"Missing {' or '.join(modalities)}" if len(modalities) == 2 else "Missing any"


def split_title(split: str) -> str:
    return {"val": "Validation", "test": "Test"}[split]


def data_of(settings: Settings) -> str:
    return _title(axis_value("data.name", settings.data.name), settings)


def backbone_of(settings: Settings) -> str:
    keys = dict.fromkeys(["name", *(TOWERS.get(x.kind, "name") for x in settings.data.modalities)])
    names = filter(None, (getattr(settings.backbone, key) for key in keys))
    return " and ".join(_title(name, settings) for name in names) or "None"


def _title(name: str, settings: Settings) -> str:
    return next((x.title for x in sections.of_user(settings) if x.use == name), name)
