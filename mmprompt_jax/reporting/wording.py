"""Says how settings, missing cases and scores are written in a report's tables and figures."""

import dataclasses
from collections.abc import Collection, Iterable

import numpy as np
from jaxtyping import Float

from data_pipelines import missing
from data_pipelines.inputs import TOWERS
from data_pipelines.settings import FEW_MODALITIES
from mmprompt_jax.config import Settings, sections
from mmprompt_jax.config.settings import MissingRule
from mmprompt_jax.tasks import metrics

# A report merges the axes that choose methods into one, whose values are the methods' titles.
METHOD = "method"
# A switch that is a number, such as LoRA's rank, says more than the title and keeps its own axis.
METHOD_AXES = (
    "backbone.trainable",
    *(name for name, key in sections.switches().items() if key.type is not int),
)
NO_METHOD = "No prompts"
NO_VALUE = "\N{EN DASH}"
CASE_NOTE = "A case is the set of inputs that an example lacks."
CALIBRATED_NOTE = (
    "“Calibrated” is the score once the fitted thresholds and temperatures are applied. For a "
    "multi-label task it is always the macro-F1."
)
CURVE_MASKS_NOTE = (
    "The tables use only one random choice for each run, its own mask, so a curve need not pass "
    "through their scores."
)

_DATASET_TITLES = {
    "mmimdb": "MM-IMDb",
    "food101": "UPMC Food-101",
    "hateful_memes": "Hateful Memes",
}
_PER_CENT_METRICS = ("accuracy", "macro_f1", "micro_f1", "macro_ap", "auroc")
_METRIC_NAMES = {
    "macro_f1": "macro-F1",
    "micro_f1": "micro-F1",
    "macro_ap": "macro-AP",
    "auroc": "AUROC",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}


@dataclasses.dataclass(frozen=True)
class MetricFormat:
    """Writes the name and the scores of a metric: a fraction in per cent, an error as it is."""

    metric: str

    @property
    def scale(self) -> int:
        """Returns the factor by which a score is multiplied for showing."""
        return 100 if self.metric in _PER_CENT_METRICS else 1

    @property
    def name(self) -> str:
        """Returns the metric's name for a sentence, such as "macro-F1"."""
        return _METRIC_NAMES.get(self.metric, self.metric)

    @property
    def title(self) -> str:
        """Returns the metric's name for a heading, such as "macro-F1 (%)"."""
        if self.metric in _PER_CENT_METRICS:
            return f"{self.name} (%)"
        return f"{self.name} (lower is better)" if self.sign < 0 else self.name

    @property
    def sign(self) -> int:
        """Returns 1 if a higher score is better, and -1 if a lower one is."""
        return -1 if self.metric in metrics.LOWER_IS_BETTER else 1

    def number(self, score: float | None, signed: bool = False) -> str:
        """Returns a score as text, or a dash if it is undefined. `signed` also writes a plus."""
        if score is None or np.isnan(score):
            return NO_VALUE
        sign = "+" if signed else ""
        decimals = 2 if self.scale == 100 else 4
        return f"{score * self.scale:{sign}z.{decimals}f}"  # The z writes -0.00 as 0.00.

    def interval(self, low: float, high: float, signed: bool = False) -> str:
        """Returns an interval as text, such as "[1.20, 3.45]", or a dash if it is undefined."""
        if np.isnan([low, high]).any():
            return NO_VALUE
        return f"[{self.number(low, signed)}, {self.number(high, signed)}]"

    def mean_and_deviation(self, scores: Float[np.ndarray, "seeds"]) -> str:
        """Returns the scores' mean as text, ± their standard deviation if there are several."""
        if len(scores) == 0 or np.isnan(scores).any():
            return NO_VALUE
        if len(scores) == 1:
            return self.number(scores[0])
        return f"{self.number(scores.mean())} ± {self.number(scores.std(ddof=1))}"


def methods_of(settings: Settings) -> list[str]:
    """Returns the titles of the methods that are on, counting full fine-tuning as one."""
    titles = sections.titles(settings)
    return [*titles, "Full fine-tuning"] if settings.backbone.trainable else titles


def method_of(settings: Settings) -> str:
    """Returns one title for all the methods that are on, or that of the baseline without any."""
    return ", ".join(methods_of(settings)) or NO_METHOD


def is_of_section(axis: str, settings: Settings) -> bool:
    """Returns whether an axis is a setting of a method, or of a class of the user's."""
    return any(axis.startswith(f"{section.name}.") for section in settings.sections)


def is_missing_rate(axis: str) -> bool:
    """Returns whether an axis is the missing rate of one split, or of all three."""
    return axis.startswith("missing.") and axis.endswith(".rate")


def is_missing_type(axis: str) -> bool:
    """Returns whether an axis is the missing type of one split, or of all three."""
    return axis.startswith("missing.") and axis.endswith(".type")


def case_titles(modalities: tuple[str, ...]) -> dict[str, str]:
    """Returns the title of each missing case by its name in results.json.

    The cases come first, in the order of their numbers. Then follow the entries "without_NAME",
    which gather all the examples that lack one input, whatever else they lack.
    """
    titles = {}
    for case, name in enumerate(missing.case_names(modalities)):
        absent = missing.absent_in(case, modalities)
        titles[name] = f"Missing {' and '.join(absent)}" if absent else "Complete"
    return titles | {f"without_{name}": f"All without {name}" for name in modalities}


def headline_cases(names: Collection[str], modalities: tuple[str, ...]) -> dict[str, str]:
    """Returns the titles of those of the named cases that get a line or a column of their own.

    Data with many inputs has too many cases for that, and shows the "without_NAME" entries instead.
    """
    titles = case_titles(modalities)
    shown = [name for name in names if name in titles]
    if any(name.startswith("without_") for name in names):
        shown = [name for name in shown if not name.startswith("missing_")]
    return {name: titles[name] for name in shown}


def missing_inputs(missing_type: str, modalities: tuple[str, ...]) -> str:
    """Returns in words what an example loses under a missing type, such as "text or image".

    The type "both" is never shown by its name, which would read as the loss of both inputs.
    """
    if missing_type not in ("both", "one"):
        return missing_type
    if len(modalities) == 2:
        return " or ".join(modalities)
    if missing_type == "one" or len(modalities) > FEW_MODALITIES:
        return "any one input"
    return "any inputs"


def missing_rule_clause(rule: MissingRule, modalities: tuple[str, ...]) -> str:
    """Returns a clause such as "70% of the complete examples lose either text or image"."""
    if rule.rate == 0 or len(modalities) == 1:
        return "no input is hidden"
    lost = missing_inputs(rule.type, modalities)
    if rule.type in ("both", "one") and len(modalities) == 2:
        lost = f"either {lost}"
    elif lost == "any inputs":
        lost = "some of their inputs, but never all"
    return f"{100 * rule.rate:g}% of the complete examples lose {lost}"


def missing_rule_sentence(rule: MissingRule, modalities: tuple[str, ...]) -> str:
    """Returns `missing_rule_clause` as a sentence."""
    clause = missing_rule_clause(rule, modalities)
    return f"{clause[0].upper()}{clause[1:]}."


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    """Returns each distinct item once and in order, as in "0, 1 and 2"."""
    *others, last = map(str, dict.fromkeys(items))
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def split_title(split: str) -> str:
    """Returns the title of "val" or "test"."""
    return {"val": "Validation", "test": "Test"}[split]


def dataset_title(name: str) -> str:
    """Returns the title for a value of `data.name`."""
    return _DATASET_TITLES.get(name, name)


def data_of(settings: Settings) -> str:
    """Returns the title of a run's dataset."""
    return _user_title_or_name(dataset_title(settings.data.name), settings)


def backbone_of(settings: Settings) -> str:
    """Returns the names of the pretrained models that a run's inputs use, joined by "and"."""
    tower_keys = [TOWERS.get(modality.kind, "name") for modality in settings.data.modalities]
    names = [getattr(settings.backbone, key) for key in dict.fromkeys(["name", *tower_keys])]
    return " and ".join(_user_title_or_name(name, settings) for name in names if name) or "None"


def _user_title_or_name(name: str, settings: Settings) -> str:
    """Returns the title of the user's class if the name is its "module:Class", or else the name."""
    for section in sections.user_sections(settings):
        if section.use == name:
            return section.title
    return name
