"""Scores. All but the errors are fractions, and one that the examples do not define is None."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines.dataset import UNKNOWN_ANSWER, Task
from mmprompt_jax.tasks import objectives
from mmprompt_jax.tasks.published import EveryClassTask

Scores = dict[str, float | None]
# From how often each selection holds each example to its score, which is NaN if undefined.
Scoring = Callable[[Int[np.ndarray, "selections N"]], Float[np.ndarray, "selections"]]

LOWER_IS_BETTER = ("mae", "loss")


def scores(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Scores:
    """Returns every metric of the task, and the mean loss."""
    predicted = objectives.decide(task, logits)
    found: Scores
    if task.kind == "regression":
        error = float(np.abs(predicted - labels).mean())
        found = {"mae": error, "correlation": correlation(predicted, labels)}
        found |= sentiment_scores(predicted, labels)
    elif task.kind == "multi_label":
        found = f1_scores(predicted, flags(task, labels), isinstance(task, EveryClassTask))
    else:
        found = {"accuracy": float(np.mean(predicted == labels))}
    if task.kind == "single_label":
        if len(task.classes) == 2:
            # By the margin, since probabilities tie once they round to 0 or 1.
            found["auroc"] = auroc(logits[:, 1] - logits[:, 0], labels == 1)
        found["macro_f1"] = f1_scores(flags(task, predicted), flags(task, labels))["macro_f1"]
    if task.kind in ("single_label", "multi_label"):
        (precision,) = macro_ap(task, logits, labels)(np.ones((1, len(labels)), int))
        found["macro_ap"] = None if np.isnan(precision) else float(precision)
    each = losses(task, logits, labels)
    return {**found, "loss": None if np.isnan(each).all() else float(np.nanmean(each))}


def losses(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Float[np.ndarray, "N"]:
    """Without class weights. An answer that is not among the classes has NaN."""
    if task.kind == "regression":
        return np.abs(objectives.decide(task, logits) - labels) / task.spread
    if task.kind == "single_label":
        log_p = objectives.log_probabilities(task, logits)[np.arange(len(labels)), labels]
        return np.where(labels == UNKNOWN_ANSWER, np.nan, -log_p)
    truth = flags(task, labels)
    each = np.logaddexp(0, np.where(truth, -logits, logits).astype(np.float64))
    if task.kind == "multi_label":
        return each.mean(1)
    return (each * np.where(truth, 1, 1 / (len(task.classes) - 1))).sum(1) / 2


def flags(task: Task, decisions: Shaped[np.ndarray, "N ..."]) -> Bool[np.ndarray, "N C"]:
    """Returns labels or decisions with a column for each class."""
    if decisions.ndim > 1:
        return decisions.astype(bool)
    return decisions[:, None] == np.arange(len(task.classes))


def macro_ap(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Scoring:
    """The mean, over the classes that occur, of the mean precision at each of their examples."""
    ranked = logits if task.kind == "multi_label" else objectives.log_probabilities(task, logits)
    classes = []
    for doubts, truth in zip(-ranked.T, flags(task, labels).T, strict=True):
        if truth.any():
            order = np.argsort(doubts)
            hits = order[truth[order]]
            # Examples that tie pass a threshold together.
            ends = [np.searchsorted(doubts[x], doubts[hits], "right") - 1 for x in (order, hits)]
            classes.append((order, hits, *ends))

    def score(counts: Int[np.ndarray, "selections N"]) -> Float[np.ndarray, "selections"]:
        total, present = np.zeros((2, len(counts)))
        for order, hits, last_said, last_hit in classes:
            said, right = (counts[:, x].cumsum(1, dtype=float) for x in (order, hits))
            precision = right[:, last_hit] / np.maximum(said[:, last_said], 1)
            total += (counts[:, hits] * precision).sum(1) / np.maximum(right[:, -1], 1)
            present += right[:, -1] > 0
        return total / np.where(present, present, np.nan)

    return score


def scores_by_kind(
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    kinds: Shaped[np.ndarray, "N"],
) -> dict[str, dict[str, float | None]]:
    """Scores each type of question. "Audio/Counting" counts towards "Audio" as well."""
    families = np.char.partition(kinds, "/")[:, 0]
    members = {str(x): (kinds == x) | (families == x) for x in np.union1d(kinds, families) if x}
    return {
        kind: {
            "score": scores(task, logits[rows], labels[rows])[task.metric],
            "count": int(rows.sum()),
        }
        for kind, rows in members.items()
    }


def merit(task: Task, found: Scores) -> float:
    """Orders checkpoints, higher being better: by the main metric or, if undefined, the loss."""
    main, loss = found[task.metric], found["loss"]
    if main is not None:
        return -main if task.metric in LOWER_IS_BETTER else main
    assert loss is not None
    return -loss


def correlation(a: Float[np.ndarray, "N"], b: Float[np.ndarray, "N"]) -> float | None:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else None


def sentiment_scores(predicted: Float[np.ndarray, "N"], truth: Float[np.ndarray, "N"]) -> Scores:
    """Scores the sign under each convention for a neutral 0: left out, positive or negative."""
    conventions = {
        "nonzero": (predicted[truth != 0] > 0, truth[truth != 0] > 0),
        "nonnegative": (predicted >= 0, truth >= 0),
        "positive": (predicted > 0, truth > 0),
    }
    found: Scores = {}
    for name, (said, meant) in conventions.items():
        found |= dict.fromkeys(f"{name}_{metric}" for metric in ("accuracy", "f1", "weighted_f1"))
        if len(meant):
            both = np.stack([~said, said], axis=1), np.stack([~meant, meant], axis=1)
            found[f"{name}_accuracy"] = float(np.mean(said == meant))
            found[f"{name}_f1"] = float(f1(*both, axis=0)[1])
            found[f"{name}_weighted_f1"] = f1_scores(*both)["weighted_f1"]
    return found


def f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], axis: int | None
) -> np.ndarray:
    """With nothing true and nothing predicted it is 0, as in scikit-learn."""
    return 2 * (predicted & truth).sum(axis) / np.maximum(predicted.sum(axis) + truth.sum(axis), 1)


def f1_scores(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], every_class: bool = False
) -> Scores:
    """The means leave out a class or an example with nothing true and nothing predicted."""

    def mean(axis: int) -> float | None:
        counted = (predicted | truth).any(axis) | every_class
        return float(f1(predicted, truth, axis)[counted].mean()) if counted.any() else None

    by_class, support = f1(predicted, truth, axis=0), truth.sum(0)
    return {
        "macro_f1": mean(axis=0),
        "micro_f1": float(f1(predicted, truth, axis=None)),
        "weighted_f1": float(by_class @ support / max(support.sum(), 1)),
        "samples_f1": mean(axis=1),
    }


def auroc(margins: Float[np.ndarray, "N"], positive: Bool[np.ndarray, "N"]) -> float | None:
    """The chance that a positive example outranks a negative one, a tie counting half."""
    positives, negatives = margins[positive], np.sort(margins[~positive])
    if not (len(positives) and len(negatives)):
        return None
    beaten = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))
