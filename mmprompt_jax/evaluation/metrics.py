"""Scores, as fractions. A score that the examples do not define is None."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

from data_pipelines.dataset import Task
from mmprompt_jax import tasks

Scores = dict[str, float | None]


def scores(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Scores:
    """Returns every metric of the task, and the mean loss."""
    predicted, log_p = tasks.decide(task, logits), tasks.log_probabilities(task, logits)
    if task.kind == "multi_label":
        truth = labels.astype(bool)
        log_likelihood = np.where(truth, log_p, tasks.log_probabilities(task, -logits))
        return {**f1_scores(predicted, truth), "loss": float(-log_likelihood.mean())}
    found: Scores = {"accuracy": float(np.mean(predicted == labels))}
    if len(task.classes) == 2:
        # By the margin, since probabilities tie once they round to 0 or 1.
        found["auroc"] = auroc(logits[:, 1] - logits[:, 0], labels == 1)
    return {**found, "loss": float(-log_p[np.arange(len(labels)), labels].mean())}


def merit(task: Task, found: Scores) -> float:
    """Orders checkpoints, higher being better: by the main metric or, if undefined, the loss."""
    main, loss = found[task.metric], found["loss"]
    assert loss is not None
    return -loss if main is None else main


def f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], axis: int | None
) -> np.ndarray:
    """With nothing true and nothing predicted it is 0, as in scikit-learn."""
    return 2 * (predicted & truth).sum(axis) / np.maximum(predicted.sum(axis) + truth.sum(axis), 1)


def f1_scores(predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"]) -> Scores:
    by_class, support = f1(predicted, truth, axis=0), truth.sum(0)
    return {
        "macro_f1": float(by_class.mean()),
        "micro_f1": float(f1(predicted, truth, axis=None)),
        "weighted_f1": float(by_class @ support / max(support.sum(), 1)),
        "samples_f1": float(f1(predicted, truth, axis=1).mean()),
    }


def auroc(margins: Float[np.ndarray, "N"], positive: Bool[np.ndarray, "N"]) -> float | None:
    """The chance that a positive example outranks a negative one, a tie counting half."""
    positives, negatives = margins[positive], np.sort(margins[~positive])
    if not (len(positives) and len(negatives)):
        return None
    beaten = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))
