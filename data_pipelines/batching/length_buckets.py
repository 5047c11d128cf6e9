"""Assigns examples that are not packed to length buckets.

A bucket is a padded shape: so many rows of one length, for one group of examples. This serves every
model that computes its padding too: in predicting, and in training wherever packing is off.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from data_pipelines.batching.shaping import CostModel, Shape, Sizes


def plan(
    sizes: Sizes, shapes: Sequence[Shape], cost_model: CostModel, shape_cost: float = 0.0
) -> list[tuple[Shape, Int[np.ndarray, "n"]]]:
    """Returns the cheapest micro-batches that hold every example.

    Args:
        sizes: The group and length of each example.
        shapes: The buckets to choose from. Each may be used any number of times.
        cost_model: What a micro-batch of each shape costs.
        shape_cost: What it costs to use a shape at all, such as for compiling it.

    Returns:
        The shape of each micro-batch, with the numbers of its examples, the longest first.

    Raises:
        ValueError: If an example is longer than every shape of its group.
    """
    micro_batches = []
    for group in np.unique(sizes.groups):
        members = np.flatnonzero(sizes.groups == group)
        members = members[np.argsort(-sizes.lengths[members], kind="stable")]
        buckets = [shape for shape in shapes if shape.group == group]
        if not any(shape.length >= sizes.lengths[members[0]] for shape in buckets):
            raise ValueError(f"An example fits none of {buckets}.")
        start = 0
        lengths = sizes.lengths[members].tolist()
        for shape in _cheapest_cover(lengths, buckets, cost_model, shape_cost):
            micro_batches.append((shape, members[start : start + shape.rows]))
            start += shape.rows
    return micro_batches


def _cheapest_cover(
    lengths: Sequence[int], buckets: Sequence[Shape], cost_model: CostModel, shape_cost: float
) -> list[Shape]:
    """Returns the cheapest series of shapes whose rows hold the descending `lengths` in order."""
    count = len(lengths)
    buckets = sorted(buckets)
    priced = [(cost_model.cost(shape), shape.rows, shape.length) for shape in buckets]
    # Dynamic programming: the cheapest way to hold the examples from the i-th on costs
    # total_cost[i]. If it must begin with bucket b, whose `shape_cost` has been paid, it costs
    # cost_with[i][b].
    total_cost = [0.0] * (count + max(shape.rows for shape in buckets))
    cost_with = [[math.inf] * len(buckets) for _ in total_cost]
    for start in reversed(range(count)):
        for bucket, (cost, rows, length) in enumerate(priced):
            if length >= lengths[start]:
                rest = start + rows
                cost_with[start][bucket] = cost + min(cost_with[rest][bucket], total_cost[rest])
        total_cost[start] = shape_cost + min(cost_with[start])
    series: list[Shape] = []
    start = 0
    while start < count:
        repeats_bucket = series and cost_with[start][bucket] < total_cost[start]
        if not repeats_bucket:
            bucket = cost_with[start].index(min(cost_with[start]))
        series.append(buckets[bucket])
        start += buckets[bucket].rows
    return series
