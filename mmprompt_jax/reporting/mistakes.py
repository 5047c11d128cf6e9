"""A run's most confident mistakes on test, with their pictures and texts."""

import dataclasses
import io
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped
from PIL import Image

from data_pipelines import missing
from data_pipelines.dataset import UNKNOWN_ANSWER, Split, Task
from data_pipelines.errors import UserError
from data_pipelines.store import prepare
from mmprompt_jax.reporting import wording
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest
from mmprompt_jax.tasks import balance, objectives

logger = logging.getLogger(__name__)

SHOWN = 12
_PICTURE_PIXELS, _TEXT_LETTERS = 256, 300


@dataclasses.dataclass(frozen=True)
class Mistake:
    id: str
    case: str
    truth: str
    prediction: str
    confidence: str  # Empty where the task has no probabilities.
    hidden: Sequence[str]  # The modalities that the model did not get.
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By modality.
    pictures: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # As JPEG files.


@dataclasses.dataclass(frozen=True)
class Gallery:
    title: str
    caption: str
    mistakes: Sequence[Mistake]


def severity(
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    true_logits: Float[np.ndarray, "N C"],  # Those that give probabilities.
) -> Float[np.ndarray, "N"]:
    """Returns the confidence of each wrong decision, or the error of a number; 0 if right."""
    decided = objectives.decide(task, logits)
    if task.kind == "regression":
        return np.abs(decided - labels)
    chances = objectives.probabilities(task, true_logits)
    if task.kind == "multi_label":
        return ((decided != labels) * np.where(decided, chances, 1 - chances)).max(1)
    return (decided != labels) * chances[np.arange(len(decided)), decided]


def gallery(
    manifest: Manifest, stored: CaseLogits, cases: Int[np.ndarray, "N"], fitted: Calibration | None
) -> Gallery:
    """The decisions and their confidence are those of `predict`."""
    task, logits, labels = manifest.task, stored.select(cases), stored.index.labels
    assert labels is not None
    true_logits = balance.unweighted(logits, manifest.class_weights)
    if fitted:
        logits, true_logits = fitted.margins(logits, cases), fitted.temper(true_logits, cases)
    severities = severity(task, logits, labels, true_logits)
    wrong = np.argsort(-severities, kind="stable")[: np.count_nonzero(severities)]
    # One for each item, or the many plots of one film would fill the page.
    worst = wrong[np.sort(np.unique(stored.index.items[wrong], return_index=True)[1])[:SHOWN]]
    truths = objectives.name_decisions(task, labels[worst])
    predictions = objectives.name_decisions(task, objectives.decide(task, logits[worst]))
    if task.kind == "single_label":
        truths = np.where(labels[worst] == UNKNOWN_ANSWER, "not among the classes", truths).tolist()
    titles = list(wording.case_titles(manifest.modalities).values())
    mistakes = [
        Mistake(
            id=str(stored.index.ids[position]),
            case=titles[cases[position]],
            truth=_answer(truth),
            prediction=_answer(prediction),
            confidence=f"{severities[position]:.1%}" * (task.kind != "regression"),
            hidden=missing.absent_in(cases[position], manifest.modalities),
        )
        for position, truth, prediction in zip(worst, truths, predictions, strict=True)
    ]
    title = "Largest errors" if task.kind == "regression" else "Most confident mistakes"
    caption = "A wrong label in the data often shows here first."
    if not mistakes:
        return Gallery(title, "There are none on the test split.", [])
    try:
        mistakes = _illustrated(mistakes, worst.tolist(), _test_split(manifest, stored))
    except UserError as error:
        caption = f"Pictures and texts are not shown. {error}"
        logger.info("%s", caption)
    return Gallery(title, caption, mistakes)


def _answer(decision: object) -> str:
    if isinstance(decision, list):
        return ", ".join(decision) or "no label"
    return f"{decision:.4g}" if isinstance(decision, float) else str(decision)


def _test_split(manifest: Manifest, stored: CaseLogits) -> Split:
    """Finds the data that was scored. Preparing it again would be too much for a few pictures."""
    fingerprint = stored.origin.partition("data ")[2].partition(",")[0]
    dataset = prepare.find(manifest.settings.data, fingerprint)
    if dataset is None:
        raise UserError("The prepared data is not in the cache. `evaluate` puts it there again.")
    return dataset.splits["test"]


def _illustrated(mistakes: Sequence[Mistake], positions: list[int], split: Split) -> list[Mistake]:
    examples = split.read((position, int(split.index.cases[position])) for position in positions)
    return [
        dataclasses.replace(
            mistake,
            texts={x: _shortened(text) for x in example if (text := split.text(position, x))},
            pictures={x: _thumbnail(y) for x, y in example.items() if y.dtype == np.uint8},
        )
        for mistake, position, example in zip(mistakes, positions, examples, strict=True)
    ]


def _shortened(text: str) -> str:
    return text if len(text) <= _TEXT_LETTERS else f"{text[:_TEXT_LETTERS]}…"


def _thumbnail(pixels: np.ndarray) -> bytes:
    image, data = Image.fromarray(pixels.reshape(-1, *pixels.shape[-3:])[0]), io.BytesIO()
    image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
    image.save(data, "JPEG", quality=90)
    return data.getvalue()
