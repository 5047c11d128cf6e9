"""Looks up published scores, but only for settings that are those of their authors.

paper_scores.csv holds Table 1, the fine-tuning score and the points of the missing-rate plots of
Yi-Lun Lee, Yi-Hsuan Tsai, Wei-Chen Chiu and Chen-Yu Lee, "Multimodal Prompting with Missing
Modalities for Visual Recognition", CVPR 2023. They are in per cent, and the points
were read off the published plots. later_scores.csv holds those of later methods, at a missing
rate of 70%, each with the config that has its authors' settings.
"""

import csv
import functools
import pathlib
from typing import NamedTuple

from mmprompt_jax.config import Settings, files, schema, to_settings
from mmprompt_jax.experiments import cell_runs, grid
from mmprompt_jax.reporting import wording

CREDIT = (
    "“Paper” marks the scores published in Lee, Tsai, Chiu and Lee, Multimodal Prompting with "
    "Missing Modalities for Visual Recognition, CVPR 2023. Those at missing rates other than 70% "
    "are read off its plots."
)
LATER_SCORES_NOTE = (
    "“Here” is the test score of these runs. “Published” is the score reported for the same data, "
    "backbone, missing type and rate, and training settings. It is second-hand: it comes from the "
    "source named, and has not been checked against the method's paper. The authors hid inputs "
    "from another random choice of examples, and this code departs from theirs in places."
)

# Besides the method, the backbone and the missing rule, these keys must agree with the authors'.
_PROTOCOL_KEYS = (
    "train.epochs",
    "train.batch_size",
    "train.max_steps",
    "train.metric",
    "train.init_from",
    "data.max_text_length",
    "data.image_size",
    "data.plots",
    "data.folds",
    "backbone.dropout",
    "loss.",
    "missing.resample",
)
_PAPER_BACKBONES = ("vilt-b32-mlm", "vilt-b32-mlm-itm", "vilt_200k_mlm_itm.ckpt")
_LATER_MISSING_RATE = 0.7


class LaterScore(NamedTuple):
    """Holds a published score of one of the later methods."""

    metric: str
    score: float  # A fraction.
    source: str


def score(settings: Settings, prefer_plots: bool = False) -> float | None:
    """Returns the paper's score for these settings as a fraction, or None if it has none.

    At a missing rate of 70%, its plots differ a little from its table. `prefer_plots` takes the
    plots' value there, to suit a curve whose other points come from them.
    """
    rule = settings.missing.train
    method = _paper_method(settings)
    is_vilt = _without_folder(settings.backbone.name) in _PAPER_BACKBONES
    if method is None or not is_vilt or rule != settings.missing.test:
        return None
    # The optimiser in our configs is the paper's for a frozen backbone only.
    keys = _PROTOCOL_KEYS if method == "finetuned" else (*_PROTOCOL_KEYS, "optimizer.")
    dataset = settings.data.name
    for source in ("figure", "table") if prefer_plots else ("table", "figure"):
        published = _paper_scores().get((source, dataset, rule.type, method, rule.rate))
        if published is not None:
            return published if _agree(settings, _paper_settings(dataset), keys) else None
    return None


def later_scores(settings: Settings) -> list[LaterScore]:
    """Returns the published scores of later methods whose authors used exactly these settings."""
    rule = settings.missing.train
    if rule != settings.missing.test or rule.rate != _LATER_MISSING_RATE:
        return []
    dataset = settings.data.name
    method = wording.method_of(settings)
    method_keys = (f"{section.name}." for section in settings.sections)
    keys = (*_PROTOCOL_KEYS, *method_keys, "optimizer.", "backbone.name")
    return [
        LaterScore(row["metric"], float(row["score"]) / 100, row["source"])
        for row in _csv_rows("later_scores.csv")
        if (row["method"], row["dataset"], row["missing_type"]) == (method, dataset, rule.type)
        and _agree(settings, _authors_settings(row["config"], dataset), keys)
    ]


def _paper_method(settings: Settings) -> str | None:
    """Returns what paper_scores.csv calls the settings' method, or None if the paper lacks it."""
    prompt = settings.prompt
    method_count = len(wording.methods_of(settings))
    if prompt.kind == "none":
        if settings.backbone.trainable:
            return "finetuned" if method_count == 1 else None
        return "none" if method_count == 0 else None
    # The paper has a prompt of 16 tokens for each case, in the first 6 of ViLT's 12 layers.
    is_papers_prompt = (
        prompt.length == 16
        and prompt.sharing == "case"
        and prompt.first_layer == 0
        and prompt.last_layer in (None, 5)
        and prompt.start == "paper"
        and prompt.scale == 1
    )
    return prompt.kind if is_papers_prompt and method_count == 1 else None


def _agree(settings: Settings, reference: Settings, prefixes: tuple[str, ...]) -> bool:
    """Returns whether the settings equal the reference in each key in use with such a prefix."""
    reference_values = schema.values_of(reference)
    return all(
        _without_folder(value) == _without_folder(reference_values.get(key))
        for key, value in cell_runs.training_values(settings).items()
        if key.startswith(prefixes)
    )


def _without_folder(value: object) -> object:
    """Returns text from its last slash on, so that a model's hub id and its folder are equal."""
    return pathlib.PurePath(value).name if isinstance(value, str) else value


@functools.cache
def _paper_settings(dataset: str) -> Settings:
    """Returns the paper's settings for one of its datasets."""
    return to_settings(files.load_config(files.SHIPPED / f"{dataset}.py"))


@functools.cache
def _authors_settings(config: str, dataset: str) -> Settings:
    """Returns a later method's settings for a dataset, from the grid of its shipped config."""
    return grid.expand(files.SHIPPED / f"{config}.py", {"data.name": dataset}).cells[0].settings


@functools.cache
def _paper_scores() -> dict[tuple[object, ...], float]:
    """Returns the paper's scores as fractions by source, dataset, missing type, method and rate."""
    scores: dict[tuple[object, ...], float] = {}
    for row in _csv_rows("paper_scores.csv"):
        rate = float(row["missing_rate"])
        key = row["source"], row["dataset"], row["missing_type"], row["method"], rate
        scores[key] = round(float(row["score"]) / 100, 4)
    return scores


@functools.cache
def _csv_rows(name: str) -> list[dict[str, str]]:
    """Returns the rows of a table that lies beside this module."""
    return list(csv.DictReader(pathlib.Path(__file__).with_name(name).read_text().splitlines()))
