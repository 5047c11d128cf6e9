"""For each kind of task: its loss, its probabilities and its decisions."""

from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, Shaped

from data_pipelines.dataset import Task


def loss(
    task: Task, logits: Float[Array, "B C"], labels: Shaped[Array, "B ..."]
) -> Float[Array, "B"]:
    if task.kind == "multi_label":
        return optax.sigmoid_binary_cross_entropy(logits, labels.astype(logits.dtype)).mean(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def log_probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    logits = logits.astype(np.float64)
    if task.kind == "multi_label":
        return -np.logaddexp(0, -logits)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    return np.exp(log_probabilities(task, logits))


def decide(
    task: Task, logits: Float[np.ndarray, "N C"]
) -> Int[np.ndarray, "N"] | Bool[np.ndarray, "N C"]:
    """Returns predictions in the form of the labels; for several labels, at probability 0.5."""
    return logits >= 0 if task.kind == "multi_label" else logits.argmax(-1)


def name_decisions(task: Task, decisions: Shaped[np.ndarray, "N ..."]) -> list[Any]:
    """Returns a class name for each example, or a list of names if it can have several."""
    names = np.array(task.classes, object)
    return (
        [names[row].tolist() for row in decisions] if decisions.ndim > 1 else list(names[decisions])
    )
