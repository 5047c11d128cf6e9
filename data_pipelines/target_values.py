"""Judges a regression's labels: whether their scale is skewed, and which of them are absurd.

Both judgements go by quantiles, so the absurd labels themselves do not sway them.
"""

import numpy as np
from jaxtyping import Bool, Float

MIN_SKEW = 0.25  # By `_skew`. A log-normal has it if its logarithm's deviation is about 0.3.
# An absurd label lies outside the middle 90% by so many times their range: for a normal
# distribution, 11 standard deviations from the mean.
ABSURD_RANGES = 3.0
ABSURD_LOG_RANGES = 1.5  # The same among logarithms, whose tails are short: 6.6 deviations.
MIN_JUDGED = 20  # Fewer labels do not show what is usual.
MAX_ABSURD_SHARE = 0.03  # More such labels than this are a part of the distribution.


def log_shift(values: Float[np.ndarray, "N"]) -> float | None:
    """Returns s if log(value + s) is much more symmetric than the values, and otherwise None."""
    if values.min() < 0 or _skew(values) < MIN_SKEW:
        return None
    shift = 0.0
    if values.min() == 0:
        small_value = np.quantile(values[values > 0], 0.1)
        shift = float(10 ** np.round(np.log10(small_value)))
    return shift if abs(_skew(np.log(values + shift))) < 0.75 * _skew(values) else None


def are_absurd(values: Float[np.ndarray, "N"]) -> Bool[np.ndarray, "N"]:
    """Returns which few values lie very far from all the others, as 999999 for "unknown" does.

    Where most values are equal, as the zeros of insurance claims are, the rest are judged apart.
    """
    distinct, counts = np.unique(values, return_counts=True)
    is_judged = np.ones(len(values), bool)
    if counts.max() > len(values) / 2:
        is_judged = values != distinct[counts.argmax()]
    is_far = np.zeros(len(values), bool)
    if is_judged.sum() >= MIN_JUDGED:
        is_far[is_judged] = _are_far(values[is_judged])
    are_few = is_far.sum() <= max(1, MAX_ABSURD_SHARE * len(values))
    return is_far & are_few


def _are_far(values: Float[np.ndarray, "N"]) -> Bool[np.ndarray, "N"]:
    """Returns which values lie far outside the middle 90%, on the scale that suits them."""
    lowest_usual = np.quantile(values, MAX_ABSURD_SHARE, method="higher")
    # A few negative codes, such as -999, must not hide that the other values are skewed.
    shift = log_shift(values[values >= 0] if lowest_usual > 0 else values)
    ranges = ABSURD_RANGES
    if shift is not None:
        values = np.log((values + shift).clip(min=np.finfo(float).tiny))
        ranges = ABSURD_LOG_RANGES
    low = np.quantile(values, 0.05, method="higher")
    high = np.quantile(values, 0.95, method="lower")
    margin = ranges * (high - low) if high > low else np.inf
    return (values < low - margin) | (values > high + margin)


def _skew(values: Float[np.ndarray, "N"]) -> float:
    """Returns, from -1 to 1, how much further the middle 90% reach above the median than below."""
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95])
    return float((high + low - 2 * median) / (high - low)) if high > low else 0.0
