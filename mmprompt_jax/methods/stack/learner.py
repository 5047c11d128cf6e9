"""Defines what the stack's learners are fitted on, and what each of them returns.

In the shapes, N counts rows, M inputs and C classes. A regression has C = 1.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines.dataset import Task
from mmprompt_jax.tasks import objectives

ROUNDING = 0.25  # See `rounded`. In standard deviations of a typical channel.
CHUNK = 128
NO_TERM = -1  # Pads a row's terms.

AnyArray = Any  # A NumPy array in fitting, and a JAX array in the model.
Arrays = dict[str, AnyArray]  # What a fitted learner consists of.
Presence = Bool[np.ndarray, "N M"]  # Which inputs each row shows.


class Reading(NamedTuple):
    """Holds what the learners read of one input. A row that lacks it has arbitrary values.

    Attributes:
        vectors: An encoder's output, or a table's numbers and flags, [N, D].
        terms: A text's token ids or a table's category codes, [N, T], padded with `NO_TERM`.
    """

    vectors: AnyArray
    terms: AnyArray | None = None

    def take(self, rows: Any) -> "Reading":
        """Returns the reading of some of the rows."""
        return Reading(self.vectors[rows], None if self.terms is None else self.terms[rows])


@dataclasses.dataclass(frozen=True)
class Labels:
    """Holds the labels of the rows to fit on, with the rows' weights and folds.

    Attributes:
        task: The kind of task, and its classes.
        values: One-hot or multi-hot flags, or a regression's standardised value.
        weights: Each row's positive weight, with a mean of about 1.
        folds: The fold in which each row is held out.
    """

    task: Task
    values: Float[np.ndarray, "N C"]
    weights: Float[np.ndarray, "N"]
    folds: Int[np.ndarray, "N"]

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Any) -> "Labels":
        """Returns the labels of some of the rows."""
        return Labels(self.task, self.values[rows], self.weights[rows], self.folds[rows])

    @property
    def held_out_sets(self) -> list[Bool[np.ndarray, "N"]]:
        """For each fold, which rows it holds out."""
        return [self.folds == fold for fold in np.unique(self.folds)]

    @functools.cached_property
    def mean(self) -> Float[np.ndarray, "C"]:
        """A regression's mean value, or each class's rate, smoothed so that none is 0 or 1."""
        total = self.weights @ self.values
        if self.task.kind == "regression":
            return total / self.weights.sum()
        outcomes = 2 if self.task.kind == "multi_label" else len(total)
        return (total + 1 / outcomes) / (self.weights.sum() + 1)

    @property
    def prior(self) -> Float[np.ndarray, "C"]:
        """The logits that predict `mean`."""
        if self.task.kind == "regression":
            return self.mean
        if self.task.kind == "multi_label":
            return scipy.special.logit(self.mean)
        return np.log(self.mean)

    @property
    def standardized(self) -> Float[np.ndarray, "N C"]:
        """The targets of a ridge regression, in which rare classes vary as much as common ones."""
        targets = self.values - self.mean
        if self.task.kind != "regression":
            targets = targets / np.sqrt(self.mean * (1 - self.mean))
        return targets.astype(np.float32)

    def loss_and_gradient(
        self, logits: Float[np.ndarray, "N C"]
    ) -> tuple[float, Float[np.ndarray, "N C"]]:
        """Returns the weighted sum of the rows' losses, and its gradient by the logits.

        The loss is the cross-entropy, or half a regression's squared error.
        """
        if self.task.kind == "regression":
            errors = logits - self.values
            losses = errors**2 / 2
        else:
            log_probabilities = objectives.log_probabilities(self.task, logits)
            errors = np.exp(log_probabilities) - self.values
            losses = -self.values * log_probabilities
            if self.task.kind == "multi_label":
                losses -= (1 - self.values) * (log_probabilities - logits)
        return float(self.weights @ losses.sum(1)), errors * self.weights[:, None]


class Fit(NamedTuple):
    """Holds a learner of one input, fitted on the rows that have that input.

    Attributes:
        arrays: What its `predict` needs.
        held_out: Each of those rows' scores from a fit without the row's fold.
    """

    arrays: Arrays
    held_out: Float[np.ndarray, "N C"]


# Returns every training row's held-out scores [N, C], were the rows to show these inputs.
HeldOutScores = Callable[[Presence], Float[np.ndarray, "N C"]]


class Learner(NamedTuple):
    """Holds any fitted learner: what its `predict` needs, and what gives its held-out scores."""

    arrays: Arrays
    held_out: HeldOutScores


def in_chunks(
    compute: Callable[[slice], Shaped[np.ndarray, "n C"]], row_count: int
) -> Shaped[np.ndarray, "N C"]:
    """Returns a result for all rows, computed a few at a time to bound the memory."""
    first = compute(slice(0, CHUNK))
    result = np.empty((row_count, *first.shape[1:]), first.dtype)
    result[:CHUNK] = first
    for start in range(CHUNK, row_count, CHUNK):
        rows = slice(start, start + CHUNK)
        result[rows] = compute(rows)
    return result


def mean_and_scale(
    vectors: Float[np.ndarray, "N D"],
) -> tuple[Float[np.ndarray, "D"], np.float32]:
    """Returns what centres the vectors and gives them a mean squared length of 1.

    All channels share one scale, since an encoder's larger channels tend to say more.
    """
    mean = vectors.mean(0, dtype=np.float64).astype(np.float32)
    scale = np.sqrt(np.square(vectors - mean).mean(0, dtype=np.float64).sum())
    if scale <= 1e-5 * np.linalg.norm(mean):  # All rows are one vector, which must not be stored.
        return np.zeros_like(mean), np.float32(np.inf)
    return rounded(mean, scale), np.float32(scale)


def rounded(means: Float[np.ndarray, "... D"], scale: float = 1.0) -> Float[np.ndarray, "... D"]:
    """Returns means of vectors on a coarse grid. `scale` is the vectors' distance from their mean.

    Two exact means that differ by one row would give that row away, and so would a mean of cells
    of which only one is filled.
    """
    step = ROUNDING * scale / means.shape[-1] ** 0.5
    return (np.round(means / step) * step).astype(np.float32)
