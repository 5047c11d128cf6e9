"""Chooses the scale on which a regression's errors are measured for its prediction intervals.

Errors in a skewed quantity, such as a price, grow with it. Intervals of one width would be too wide
for cheap rows and too narrow for dear ones, so such errors are measured between logarithms.
"""

import dataclasses

import numpy as np
from jaxtyping import Float

from data_pipelines import target_values


@dataclasses.dataclass(frozen=True)
class ErrorScale:
    """Measures errors between values, and turns a bound on them back into an interval.

    Attributes:
        is_non_negative: Whether no label is negative, so that an interval can stop at 0.
        log_shift: If it is not None, errors are measured in log(value + log_shift).
    """

    is_non_negative: bool = False
    log_shift: float | None = None

    @classmethod
    def of(cls, labels: Float[np.ndarray, "N"]) -> "ErrorScale":
        """Returns the scale that suits these labels."""
        shift = target_values.log_shift(labels)
        if shift == 0:  # No label is 0, but a prediction may be, and it needs a logarithm too.
            shift = float(10 ** (np.round(np.log10(np.quantile(labels, 0.1))) - 1))
        return cls(bool(labels.min() >= 0), shift)

    def errors(
        self, predicted: Float[np.ndarray, "N"], labels: Float[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N"]:
        """Returns the absolute errors on this scale."""
        return np.abs(self._transformed(predicted) - self._transformed(labels))

    def within(
        self, predicted: Float[np.ndarray, "N"], radii: Float[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N 2"]:
        """Returns the lowest and the highest label whose error is within each radius."""
        ends = self._transformed(predicted)[:, None] + radii[:, None] * [-1, 1]
        if self.log_shift is not None:
            ends = np.exp(ends) - self.log_shift
        return ends.clip(min=0) if self.is_non_negative else ends

    def _transformed(self, values: Float[np.ndarray, "N"]) -> Float[np.ndarray, "N"]:
        """Returns the values on this scale."""
        return values if self.log_shift is None else np.log(values.clip(min=0) + self.log_shift)
