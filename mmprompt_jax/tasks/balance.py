"""Class weighting: the examples of a rare class count for more in the training loss."""

import numpy as np
from jaxtyping import Float, Shaped

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError


def class_weights(
    task: Task,
    labels: Shaped[np.ndarray, "N ..."],
    power: float,
    row_weights: Float[np.ndarray, "N"] | None = None,
) -> tuple[float, ...]:
    """Returns each class's weight in the loss, which is its rarity raised to `power`.

    Args:
      task: A single-label or multi-label task, unless `power` is 0.
      labels: The labels of the training split.
      power: The setting `loss.balance`. At 0 there is no weighting, and the result is empty.
      row_weights: The training split's `Index.weights`. A class's size is the sum of its rows'.
    """
    if not power:
        return ()
    if row_weights is None:
        row_weights = np.ones(len(labels))
    if task.kind == "multi_label":
        # Each class is a binary problem, whose positives are weighed against its negatives.
        labels = labels.astype(bool)
        odds_against = _or_one(row_weights @ ~labels) / _or_one(row_weights @ labels)
        return tuple((odds_against**power).tolist())
    if task.kind != "single_label":
        raise UserError(f"loss.balance does not apply to a {task.kind} task. Set it to 0.")
    class_sizes = _or_one(np.bincount(labels, row_weights, len(task.classes)))
    weights = class_sizes**-power
    # The mean weight of an example is 1, so that the loss keeps its scale.
    return tuple((weights / np.average(weights[labels], weights=row_weights)).tolist())


def _or_one(sizes: Float[np.ndarray, "C"]) -> Float[np.ndarray, "C"]:
    """Returns the sizes with 1 in place of 0, so that a class without rows has a finite weight."""
    return np.where(sizes > 0, sizes, 1.0)


def unweighted(
    logits: Float[np.ndarray, "... C"], weights: tuple[float, ...]
) -> Float[np.ndarray, "... C"]:
    """Returns the logits with the effect of the class weights removed, for true probabilities.

    Training with a weight multiplies the class's predicted odds by it, so its log is subtracted.
    """
    return logits - np.log(weights) if weights else logits
