"""Puts a regression's labels on a scale that suits squared errors, and takes predictions back.

Skewed labels, such as prices, are learned as logarithms. Labels that are never negative are never
predicted negative.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from data_pipelines import target_values
from data_pipelines.dataset import Task
from mmprompt_jax.methods.stack.learner import AnyArray, Arrays


@dataclasses.dataclass(frozen=True)
class RegressionScale:
    """Holds the scale that suits some training labels, of which none is absurd."""

    values: Float[np.ndarray, "N"]

    @functools.cached_property
    def log_shift(self) -> float | None:
        """What is added to a label before its logarithm is taken, or None if none is taken."""
        return target_values.log_shift(self.values)

    @functools.cached_property
    def _transformed(self) -> Float[np.ndarray, "N"]:
        return self.values if self.log_shift is None else np.log(self.values + self.log_shift)

    @property
    def _deviation(self) -> float:
        return float(self._transformed.std()) or 1.0

    @property
    def standardized(self) -> Float[np.ndarray, "N"]:
        """The labels as the learners get them, with mean 0 and deviation 1."""
        return (self._transformed - self._transformed.mean()) / self._deviation

    def inverse(
        self, task: Task, held_out: Float[np.ndarray, "N"], weights: Float[np.ndarray, "N"]
    ) -> Arrays:
        """Returns the arrays for `to_logits`, given held-out predictions and the rows' weights."""
        mean = self._transformed.mean()
        if self.log_shift is None:
            arrays = {
                "slope": self._deviation / task.spread,
                "intercept": (mean - task.centre) / task.spread,
            }
        else:
            # The exponential of a mean logarithm is too low. This is Duan's smearing estimate.
            # One mistyped label would multiply every prediction, were the residuals not limited.
            residuals = self._deviation * (self.standardized - held_out)
            limit = 2 * np.quantile(abs(residuals), 0.95, method="lower")
            smearing = np.average(np.exp(residuals.clip(max=limit)), weights=weights)
            arrays = {
                "slope": self._deviation,
                "intercept": mean + np.log(smearing / task.spread),
                "log_limit": np.ceil(abs(self.standardized).max()) + 1,
                "shift": -(self.log_shift + task.centre) / task.spread,
            }
        if self.values.min() >= 0:
            # It is rounded up, so that it still stands for at least 0 in float32.
            arrays["floor"] = np.nextafter(
                np.float32(-task.centre / task.spread), np.float32(np.inf)
            )
        return {name: np.float32(value) for name, value in arrays.items()}


def to_logits(arrays: Arrays, predictions: Float[AnyArray, "N 1"]) -> Float[AnyArray, "N 1"]:
    """Returns predictions on the learners' scale in the form that every regression head gives."""
    xp = predictions.__array_namespace__()
    if "log_limit" in arrays:  # The limit keeps an input far out of range from overflowing.
        limited = predictions.clip(-arrays["log_limit"], arrays["log_limit"])
        logits = xp.exp(arrays["slope"] * limited + arrays["intercept"]) + arrays["shift"]
    else:
        logits = arrays["slope"] * predictions + arrays["intercept"]
    return xp.maximum(logits, arrays["floor"]) if "floor" in arrays else logits
