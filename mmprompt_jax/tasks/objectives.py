"""The training loss of each kind of task, and how its logits become probabilities and decisions.

In the shapes, B counts the examples of a batch, N those of a split, and C classes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from etils import epy
from jaxtyping import Float, Shaped

from data_pipelines.dataset import Task

with epy.lazy_imports():  # Only the loss needs JAX, and an ONNX export is served without it.
    import jax
    import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array

# One for each class, or empty if all are 1.
ClassWeights: TypeAlias = "tuple[float, ...] | Float[Array, 'C']"


def loss(
    task: Task,
    logits: Float[Array, "B C"],
    labels: Shaped[Array, "B ..."],
    class_weights: ClassWeights = (),
) -> Float[Array, "B"]:
    """Returns each example's training loss: a cross-entropy, or a regression's absolute error.

    Args:
      task: What the logits predict.
      logits: The model's output.
      labels: Class numbers, flags of shape [B, C], or the values of a regression.
      class_weights: Each multiplies the loss of the examples that have its class.
    """
    if task.kind == "multi_label":
        losses = _binary_cross_entropy(logits, labels.astype(logits.dtype))
        if len(class_weights):
            losses *= jnp.where(labels, jnp.array(class_weights), 1)
        return losses.mean(-1)
    if task.kind == "regression":
        return jnp.abs(logits[:, 0] - (labels - task.centre) / task.spread)
    if task.kind == "multiple_choice":
        # Each candidate is a question of Yes or No. The right one weighs as much as all the others.
        is_right = jax.nn.one_hot(labels, logits.shape[-1])
        weights = (is_right + (1 - is_right) / (logits.shape[-1] - 1)) / 2
        return (weights * _binary_cross_entropy(logits, is_right)).sum(-1)
    losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]
    return losses * jnp.array(class_weights)[labels] if len(class_weights) else losses


def _binary_cross_entropy(
    logits: Float[Array, "B C"], truth: Float[Array, "B C"]
) -> Float[Array, "B C"]:
    """Returns the sigmoid cross-entropy of each logit.

    Optax has the same function, but an export imports this module and does not install Optax.
    """
    return -truth * jax.nn.log_sigmoid(logits) - (1 - truth) * jax.nn.log_sigmoid(-logits)


def log_probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    """Returns the log-softmax in float64, or for a multi-label task each class's log-sigmoid."""
    logits = logits.astype(np.float64)
    if task.kind == "multi_label":
        return -np.logaddexp(0, -logits)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def probabilities(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    """Returns each class's probability. A regression has no classes, and so gets no columns."""
    return np.exp(log_probabilities(task, logits))[:, : len(class_names(task))]


def class_names(task: Task) -> tuple[str, ...]:
    """Returns the names of the task's classes, of which a regression has none."""
    return () if task.kind == "regression" else task.classes


def decide(task: Task, logits: Float[np.ndarray, "N C"]) -> Shaped[np.ndarray, "N ..."]:
    """Returns the predictions in the form of the labels: class numbers, flags or values.

    A multi-label task predicts each class whose probability is at least 0.5.
    """
    if task.kind == "regression":
        return task.centre + task.spread * logits[:, 0].astype(np.float64)
    if task.kind == "multi_label":
        return logits >= 0
    return logits.argmax(-1)


def name_decisions(task: Task, decisions: Shaped[np.ndarray, "N ..."]) -> list[Any]:
    """Returns for each example a class name, a list of them if it can have several, or a number."""
    if task.kind == "regression":
        return decisions.tolist()
    names = np.array(task.classes, object)
    if decisions.ndim > 1:
        return [names[flags].tolist() for flags in decisions]
    return list(names[decisions])
