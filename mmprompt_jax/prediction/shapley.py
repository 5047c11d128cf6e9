"""Computes the Shapley value of each of a row's inputs, from predictions on subsets of them.

An input's Shapley value is what it adds to the prediction when the inputs are revealed one at a
time, averaged over the orders of revealing them. The model really runs without the inputs that are
not yet revealed, so none is replaced by a made-up value. With no input, the prior is predicted.

In the shapes, N counts the rows, M the model's inputs, S subsets, and C the predicted values.
"""

import collections
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import parallel

MAX_EXACT_INPUTS = 8  # For a row with more, the orders are sampled.
MAX_SUBSETS = 2**MAX_EXACT_INPUTS  # No row needs more, with up to 12 inputs.
_SUBSETS_AT_ONCE = 2048

# Takes rows' numbers and a missing case for each, and returns the predictions in those cases.
PredictInCases = Callable[[Int[np.ndarray, "S"], Int[np.ndarray, "S"]], Float[np.ndarray, "S C"]]


class Subsets(NamedTuple):
    """Holds subsets of k inputs, with the weights that turn their predictions into Shapley values.

    Attributes:
        members: For each subset, 1 for the inputs that it has and 0 for the others. The first
            subset is empty, and the last has all k inputs.
        weights: Input i has the Shapley value `weights[i] @ predictions`.
    """

    members: Int[np.ndarray, "S k"]
    weights: Float[np.ndarray, "k S"]


def shapley_values(
    predict: PredictInCases,
    cases: Int[np.ndarray, "N"],
    predictions: Float[np.ndarray, "N C"],
    prior: Float[np.ndarray, "C"],
    input_count: int,
) -> Float[np.ndarray, "N M C"]:
    """Returns each input's Shapley values, which add up to a row's predictions less the prior.

    Args:
        predict: Predicts rows without some of their inputs, but never without all.
        cases: Each row's missing case. An input that a row lacks gets the value 0.
        predictions: Each row's predictions from all the inputs that it has.
        prior: The predictions without any input.
        input_count: The number M of the model's inputs.
    """
    values = np.zeros((len(cases), input_count, len(prior)))
    rows_at_once = _SUBSETS_AT_ONCE // len(subsets_of(input_count).members)
    for rows in parallel.batched(range(len(cases)), rows_at_once):
        cases_by_row = [cases_to_predict(cases[row], input_count) for row in rows]
        counts = [len(row_cases) for row_cases in cases_by_row]
        partial = np.zeros((0, len(prior)))
        if any(counts):
            partial = predict(np.repeat(rows, counts), np.concatenate(cases_by_row))
        partial_by_row = np.split(partial, np.cumsum(counts)[:-1])
        for row, row_partial in zip(rows, partial_by_row, strict=True):
            present = _present_inputs(cases[row], input_count)
            by_subset = np.vstack([prior, row_partial, predictions[row]])
            values[row, present] = subsets_of(len(present)).weights @ by_subset
    return values


def cases_to_predict(case: int, input_count: int) -> Int[np.ndarray, "S"]:
    """Returns the further missing cases in which a row of this case is predicted to explain it."""
    present = _present_inputs(case, input_count)
    members = subsets_of(len(present)).members[1:-1]
    return case | (1 - members) @ (1 << present)


@functools.cache
def subsets_of(count: int) -> Subsets:
    """Returns all subsets of so many inputs if they are few, and otherwise a fixed sample."""
    shares = _exact_shares(count) if count <= MAX_EXACT_INPUTS else _sampled_shares(count)
    subsets = sorted({subset for before, bit in shares for subset in (before, before | 1 << bit)})
    column_of = {subset: column for column, subset in enumerate(subsets)}
    weights = np.zeros((count, len(subsets)))
    for (before, bit), share in shares.items():
        weights[bit, column_of[before | 1 << bit]] += share
        weights[bit, column_of[before]] -= share
    members = (np.array(subsets)[:, None] >> np.arange(count)) & 1
    return Subsets(members, weights)


def _exact_shares(count: int) -> dict[tuple[int, int], float]:
    """Returns, by (subset as bits, input), the share of all orders with that subset before it."""
    shares = {}
    for before in range(2**count):
        for bit in range(count):
            if not (before >> bit) & 1:
                shares[before, bit] = 1 / (count * math.comb(count - 1, before.bit_count()))
    return shares


def _sampled_shares(count: int) -> dict[tuple[int, int], float]:
    """Returns the shares of `_exact_shares` among a sample of orders, which has a fixed seed.

    The inputs are put on a circle at random, and an order goes round it from any start in either
    direction. So each input takes each place equally often, and the values are exact if no more
    than two inputs interact. A circle gives 2k orders for only k(k - 1) subsets, its arcs.
    """
    rng = np.random.default_rng(0)
    circle_count = max(2, MAX_SUBSETS // (count * (count - 1)))
    orders = []
    for _ in range(circle_count):
        circle = rng.permutation(count)
        for start in range(count):
            order = np.roll(circle, -start).tolist()
            orders += [order, order[::-1]]
    shares: dict[tuple[int, int], float] = collections.defaultdict(float)
    for order in orders:
        before = 0
        for bit in order:
            shares[before, bit] += 1 / len(orders)
            before |= 1 << bit
    return shares


def _present_inputs(case: int, input_count: int) -> Int[np.ndarray, "k"]:
    """Returns the numbers of the inputs that a missing case has."""
    return np.flatnonzero((case >> np.arange(input_count)) & 1 == 0)
