"""The main score of many selections of the same predictions, for masks and for the bootstrap."""

import functools

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines.dataset import Task
from mmprompt_jax.tasks import metrics, objectives
from mmprompt_jax.tasks.metrics import Scoring
from mmprompt_jax.tasks.published import EveryClassTask


def scoring(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Scoring:
    """Does once for each example what all selections share, and then only counts."""
    if task.metric == "macro_f1":
        said, truth = (metrics.flags(task, x) for x in (objectives.decide(task, logits), labels))
        return _macro_f1(said, truth, isinstance(task, EveryClassTask))
    if task.metric == "macro_ap":
        return metrics.macro_ap(task, logits, labels)
    if task.metric == "loss":
        losses = metrics.losses(task, logits, labels)
        losses, known = np.nan_to_num(losses), 1.0 * ~np.isnan(losses)
        return lambda counts: counts @ losses / np.where(counts @ known, counts @ known, np.nan)
    if task.metric in ("accuracy", "mae"):
        decided = objectives.decide(task, logits)
        each = np.abs(decided - labels) if task.metric == "mae" else 1.0 * (decided == labels)
        return lambda counts: counts @ each / counts.sum(1)
    if task.metric == "auroc":
        return _auroc(logits[:, 1] - logits[:, 0], labels == 1)
    return functools.partial(plain_scores, task, logits, labels)


def _macro_f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], every_class: bool
) -> Scoring:
    hits, sizes = 2.0 * predicted * truth, 1.0 * predicted + truth

    def score(counts: Int[np.ndarray, "selections N"]) -> Float[np.ndarray, "selections"]:
        totals = counts @ sizes
        classes = ((totals > 0) | every_class).sum(1)
        return (counts @ hits / np.maximum(totals, 1)).sum(1) / np.where(classes, classes, np.nan)

    return score


def _auroc(margins: Float[np.ndarray, "N"], positive: Bool[np.ndarray, "N"]) -> Scoring:
    negatives = np.flatnonzero(~positive)[np.argsort(margins[~positive])]
    ranks = [np.searchsorted(margins[negatives], margins[positive], x) for x in ("left", "right")]

    def score(counts: Int[np.ndarray, "selections N"]) -> Float[np.ndarray, "selections"]:
        below = np.pad(counts[:, negatives].cumsum(1, dtype=float), ((0, 0), (1, 0)))
        beaten = (below[:, ranks[0]] + below[:, ranks[1]]) / 2  # A tie counts half.
        pairs = counts[:, positive].sum(1) * below[:, -1]
        return (counts[:, positive] * beaten).sum(1) / np.where(pairs, pairs, np.nan)

    return score


def plain_scores(
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    counts: Int[np.ndarray, "selections N"],
) -> Float[np.ndarray, "selections"]:
    selections = (np.repeat(np.arange(len(labels)), row) for row in counts)
    found = [metrics.scores(task, logits[rows], labels[rows])[task.metric] for rows in selections]
    return np.array(found, float)
