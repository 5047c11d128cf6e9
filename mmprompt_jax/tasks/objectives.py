"""For each kind of task: its loss, its probabilities and its decisions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from data_pipelines.dataset import Task

Weights = tuple[float, ...] | Float[Array, "C"]  # Of the classes; empty if all are 1.


def loss(
    task: Task,
    logits: Float[Array, "B C"],
    labels: Shaped[Array, "B ..."],
    class_weights: Weights = (),
) -> Float[Array, "B"]:
    """A class's weight multiplies the loss of the examples that have it."""
    if task.kind == "multi_label":
        losses = _binary_cross_entropy(logits, labels.astype(logits.dtype))
        if len(class_weights):
            losses *= jnp.where(labels, jnp.array(class_weights), 1)
        return losses.mean(-1)
    if task.kind == "regression":
        return jnp.abs(logits[:, 0] - (labels - task.centre) / task.spread)
    if task.kind == "multiple_choice":
        # Each candidate is a question of Yes or No, and the right one weighs as much as the rest.
        is_right = jax.nn.one_hot(labels, logits.shape[-1])
        weights = (is_right + (1 - is_right) / (logits.shape[-1] - 1)) / 2
        return (weights * _binary_cross_entropy(logits, is_right)).sum(-1)
    losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    return losses * jnp.array(class_weights)[labels] if len(class_weights) else losses


def _binary_cross_entropy(logits: Float[Array, "B C"], truth: Float[Array, "B C"]) -> Array:
    """Not Optax's, so that an export can use this module without that package."""
    return -truth * jax.nn.log_sigmoid(logits) - (1 - truth) * jax.nn.log_sigmoid(-logits)


def log_probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    logits = logits.astype(np.float64)
    if task.kind == "multi_label":
        return -np.logaddexp(0, -logits)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    """A regression has no classes, and so no columns."""
    return np.exp(log_probabilities(task, logits))[:, : len(class_names(task))]


def class_names(task: Task) -> tuple[str, ...]:
    return () if task.kind == "regression" else task.classes


def decide(task: Task, logits: Float[np.ndarray, "N C"]) -> Shaped[np.ndarray, "N ..."]:
    """Returns predictions in the form of the labels; for several labels, at probability 0.5."""
    if task.kind == "regression":
        return task.centre + task.spread * logits[:, 0].astype(np.float64)
    return logits >= 0 if task.kind == "multi_label" else logits.argmax(-1)


def name_decisions(task: Task, decisions: Shaped[np.ndarray, "N ..."]) -> list[Any]:
    """Returns for each example a class name, a list of them if it can have several, or a number."""
    if task.kind == "regression":
        return decisions.tolist()
    names = np.array(task.classes, object)
    return (
        [names[row].tolist() for row in decisions] if decisions.ndim > 1 else list(names[decisions])
    )
