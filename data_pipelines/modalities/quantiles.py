"""Summarises a column's numbers by their quantiles, without giving away any one row's number."""

import decimal
import sys

import numpy as np
from jaxtyping import Float

from data_pipelines.dataset import MIN_ROWS

_QUANTILES = 101
_ROUND_STEPS = (1, 2, 5, 10)  # Times a power of ten.


def normal_scores(values: Float[np.ndarray, "N"]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns knots that span the values, and the standard normal quantile of each knot's rank.

    The knots are the values at evenly spaced ranks. One that fewer than `MIN_ROWS` rows have is
    rounded, since the knots are stored with the model. Equal values share their middle rank, and
    the quantiles are clipped to [-3, 3].
    """
    from scipy import special  # Only training needs SciPy, so an export may do without it.

    ordered = np.sort(values)
    count = len(ordered)
    ranks = np.unique(np.linspace(0, count - 1, _QUANTILES).round().astype(int))
    bounds = [_round_bounds(ordered, rank) for rank in ranks]
    lowest, _ = bounds[0]
    _, highest = bounds[-1]
    knots = np.unique([highest, *(max(lower, lowest) for lower, _ in bounds)])
    rows_below = np.searchsorted(ordered, knots, "left")
    rows_up_to = np.searchsorted(ordered, knots, "right")
    middle_ranks = np.clip((rows_below + rows_up_to) / 2, 0.5, count - 0.5)
    scores = special.ndtri(middle_ranks / count).clip(-3, 3)
    return tuple(knots.tolist()), tuple(scores.tolist())


def _round_bounds(ordered: Float[np.ndarray, "N"], rank: int) -> tuple[float, float]:
    """Returns the round numbers on either side of the value at a rank, or a common value twice.

    The two are further apart than the `MIN_ROWS` values around that rank. So 41.37 lies between 41
    and 42 in a dense column, and between 0 and 50 if it is far above all the others.
    """
    value = float(ordered[rank])
    if np.searchsorted(ordered, value, "right") - np.searchsorted(ordered, value) >= MIN_ROWS:
        return value, value
    start = max(min(rank - MIN_ROWS // 2, len(ordered) - MIN_ROWS), 0)
    # Decimals neither overflow nor make 0.30000000000000004 of three steps.
    nearby = [decimal.Decimal(str(number)) for number in ordered[start : start + MIN_ROWS]]
    # A column with hardly any numbers shows only their order of magnitude.
    spread = nearby[-1] - nearby[0] if len(nearby) == MIN_ROWS else max(map(abs, nearby))
    steps = (decimal.Decimal(step).scaleb(spread.adjusted()) for step in _ROUND_STEPS)
    step = next(step for step in steps if step > spread)
    lower = (decimal.Decimal(str(value)) / step).to_integral_value(decimal.ROUND_FLOOR) * step
    return max(float(lower), -sys.float_info.max), min(float(lower + step), sys.float_info.max)
