"""Class weighting: the examples of a rare class count for more in the training loss."""

import numpy as np
from jaxtyping import Float, Shaped

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError


def class_weights(
    task: Task, labels: Shaped[np.ndarray, "N ..."], power: float
) -> tuple[float, ...]:
    """Returns each class's rarity to the `power`, or nothing if that is 0."""
    if not power:
        return ()
    if task.kind == "multi_label":
        # Each class is a question of its own, whose positives are weighed against its negatives.
        positives = labels.sum(0, dtype=np.int64)
        odds = np.maximum(len(labels) - positives, 1) / np.maximum(positives, 1)
        return tuple((odds**power).tolist())
    if task.kind != "single_label":
        raise UserError(f"loss.balance does not apply to a {task.kind} task. Set it to 0.")
    weights = np.maximum(np.bincount(labels, minlength=len(task.classes)), 1) ** -power
    return tuple((weights / weights[labels].mean()).tolist())  # The loss keeps its scale.


def unweighted(
    logits: Float[np.ndarray, "... C"], weights: tuple[float, ...]
) -> Float[np.ndarray, "... C"]:
    """Returns the logits of the true rates. Training multiplies a class's odds by its weight."""
    return logits - np.log(weights) if weights else logits
