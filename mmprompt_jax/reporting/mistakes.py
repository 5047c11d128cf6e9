"""Finds a run's most confident mistakes on the test split, with their pictures and texts."""

import dataclasses
import io
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8
from PIL import Image

from data_pipelines import missing
from data_pipelines.dataset import UNKNOWN_ANSWER, Split, Task
from data_pipelines.errors import UserError
from data_pipelines.store import prepare
from mmprompt_jax.reporting import wording
from mmprompt_jax.runs.calibration import Calibration, adjust
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest
from mmprompt_jax.tasks import objectives

logger = logging.getLogger(__name__)

_MOST_MISTAKES = 12
_THUMBNAIL_PIXELS = 256
_LONGEST_TEXT = 300


@dataclasses.dataclass(frozen=True)
class Mistake:
    """Holds one wrongly predicted example, as the report shows it."""

    id: str
    case: str  # The title of its missing case.
    truth: str
    prediction: str
    confidence: str  # Empty for a regression, which has no probabilities.
    hidden: Sequence[str]  # The modalities that the model did not get.
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By modality.
    pictures: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # JPEGs, by modality.


@dataclasses.dataclass(frozen=True)
class Gallery:
    """Holds the part of a report that shows mistakes."""

    title: str
    caption: str
    mistakes: Sequence[Mistake]


def gallery(
    manifest: Manifest,
    test_logits: CaseLogits,
    cases: Int[np.ndarray, "N"],
    calibration: Calibration | None,
) -> Gallery:
    """Returns the worst mistakes, with the decisions and confidences that `predict` would give.

    Args:
      manifest: The run's description.
      test_logits: Its stored logits of the test split.
      cases: The missing case in which each test example is scored.
      calibration: The run's calibration, if it has one.
    """
    task = manifest.task
    index = test_logits.index
    assert index.labels is not None
    decision_logits, probability_logits = adjust(
        test_logits.select(cases), cases, manifest.class_weights, calibration
    )
    severities = severity(task, decision_logits, index.labels, probability_logits)
    worst = _worst_positions(severities, index.items)

    is_regression = task.kind == "regression"
    title = "Largest errors" if is_regression else "Most confident mistakes"
    if not worst:
        return Gallery(title, "The model makes no mistake on the test split.", [])
    truths = _as_texts(task, index.labels[worst])
    predictions = _as_texts(task, objectives.decide(task, decision_logits[worst]))
    case_titles = list(wording.case_titles(manifest.modalities).values())
    mistakes = [
        Mistake(
            id=str(index.ids[position]),
            case=case_titles[cases[position]],
            truth=truth,
            prediction=prediction,
            confidence="" if is_regression else f"{severities[position]:.1%}",
            hidden=missing.absent_in(cases[position], manifest.modalities),
        )
        for position, truth, prediction in zip(worst, truths, predictions, strict=True)
    ]
    caption = (
        "These are the test examples on which the model is most wrong. Check their labels, since a "
        "wrong label in the data often shows here first."
    )
    try:
        mistakes = _illustrated(mistakes, worst, _prepared_test_split(manifest, test_logits))
    except UserError as error:
        caption = f"Pictures and texts are not shown. {error}"
        logger.info("%s", caption)
    return Gallery(title, caption, mistakes)


def severity(
    task: Task,
    decision_logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    probability_logits: Float[np.ndarray, "N C"],
) -> Float[np.ndarray, "N"]:
    """Returns how wrong each prediction is: its confidence if it is wrong, and 0 if it is right.

    A multi-label example counts its most confident wrong class, and a regression its absolute
    error. The two sets of logits differ only with calibration or class weights.
    """
    predicted = objectives.decide(task, decision_logits)
    if task.kind == "regression":
        return np.abs(predicted - labels)
    probabilities = objectives.probabilities(task, probability_logits)
    is_wrong = predicted != labels
    if task.kind == "multi_label":
        confidences = np.where(predicted, probabilities, 1 - probabilities)
        return np.where(is_wrong, confidences, 0).max(1)
    return np.where(is_wrong, probabilities[np.arange(len(predicted)), predicted], 0)


def _worst_positions(
    severities: Float[np.ndarray, "N"], items: Shaped[np.ndarray, "N"]
) -> list[int]:
    """Returns the positions of the worst mistakes, the worst first.

    Each item appears only once, or the many plots of one film would fill the page.
    """
    wrong = np.argsort(-severities, kind="stable")[: np.count_nonzero(severities)]
    _, first_of_each_item = np.unique(items[wrong], return_index=True)
    return wrong[np.sort(first_of_each_item)[:_MOST_MISTAKES]].tolist()


def _as_texts(task: Task, decisions: Shaped[np.ndarray, "n ..."]) -> list[str]:
    """Returns each label or prediction as text: a class, several between commas, or a number."""
    answers = objectives.name_decisions(task, decisions)
    if task.kind == "regression":
        return [f"{value:.4g}" for value in answers]
    if task.kind == "multi_label":
        return [", ".join(names) or "no label" for names in answers]
    return [
        "not among the classes" if number == UNKNOWN_ANSWER else name
        for number, name in zip(decisions, answers, strict=True)
    ]


def _prepared_test_split(manifest: Manifest, test_logits: CaseLogits) -> Split:
    """Returns the scored test split from the cache of prepared data.

    Raises:
      UserError: If it is no longer there. Preparing it again would be too slow for a few pictures.
    """
    # The logits' origin is a text that includes "data FINGERPRINT,".
    fingerprint = test_logits.origin.partition("data ")[2].partition(",")[0]
    dataset = prepare.find(manifest.settings.data, fingerprint)
    if dataset is None:
        raise UserError("The prepared data is not in the cache. `evaluate` puts it there again.")
    return dataset.splits["test"]


def _illustrated(mistakes: Sequence[Mistake], positions: list[int], split: Split) -> list[Mistake]:
    """Returns the mistakes with their texts and pictures, even those hidden from the model."""
    examples = split.read((position, int(split.index.cases[position])) for position in positions)
    illustrated = []
    for mistake, position, example in zip(mistakes, positions, examples, strict=True):
        texts = {}
        pictures = {}
        for modality, array in example.items():
            if text := split.text(position, modality):
                texts[modality] = _shortened(text)
            if array.dtype == np.uint8:
                pictures[modality] = _thumbnail(array)
        illustrated.append(dataclasses.replace(mistake, texts=texts, pictures=pictures))
    return illustrated


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def _thumbnail(pixels: UInt8[np.ndarray, "*frames H W 3"]) -> bytes:
    """Returns a small JPEG of an image, or of a video's first frame."""
    first_frame = pixels.reshape(-1, *pixels.shape[-3:])[0]
    image = Image.fromarray(first_frame)
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
