import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import padding
from benchmarks.workload import WORKLOADS
from data_pipelines.batching import shaping
from data_pipelines.batching.shaping import Budget, Shape, Sizes

examples = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 300)), min_size=1, max_size=40)


def sizes_of(pairs):
    return Sizes(*np.array(pairs).T)


@settings(max_examples=40)
@given(examples, examples, st.sampled_from([1, 2, 8]), st.integers(1, 8), st.sampled_from([1, 8]))
def test_any_batch_of_the_population_fits_and_each_example_runs_once(
    sample, other, devices, limit, multiple
):
    budget = Budget(512, 16, devices, lambda group, length: length + group, multiple)
    shapes = shaping.choose_shapes([sizes_of(sample)], sizes_of(sample + other), budget, limit)
    assert len(shapes) <= max(limit, 3)
    sizes = sizes_of(other)
    planned = shaping.plan(sizes, shapes, budget)
    assert sorted(np.concatenate([members for _, members in planned])) == list(range(len(other)))
    for shape, members in planned:
        assert shape.rows % devices == 0 and len(members) <= shape.rows
        assert budget.device_tokens(shape) <= 512
        own_rows = shape.rows // devices
        assert shape.length % multiple == 0 and (own_rows < multiple or own_rows % multiple == 0)
        assert (sizes.groups[members] == shape.group).all()
        assert sizes.lengths[members].max() <= shape.length


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6))
def test_the_plan_is_as_cheap_as_an_exhaustive_search(lengths):
    shapes = [Shape(0, 1, 30), Shape(0, 2, 17), Shape(0, 4, 9)]
    budget = Budget(99, 5, 1, lambda group, length: length)
    cheapest = min(
        sum(-(-choice.count(shape) // shape.rows) * budget.cost(shape) for shape in shapes)
        for choice in itertools.product(*[[s for s in shapes if s.length >= n] for n in lengths])
    )
    planned = shaping.plan(sizes_of([(0, n) for n in lengths]), shapes, budget)
    assert sum(budget.cost(shape) for shape, _ in planned) == cheapest


def test_the_padding_share_counts_short_rows_and_filler():
    budget = Budget(99, 0, 1, lambda group, length: length)
    share = shaping.padding_share([sizes_of([(0, 10), (0, 5)])], [Shape(0, 3, 10)], budget)
    assert share == pytest.approx(1 - 15 / 30)


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_a_cpu_real_lengths_need_at_most_a_tenth_of_padding_in_8_shapes(name):
    found = padding.measure(WORKLOADS[name], devices=1, accelerated=False)
    assert found["padding"] <= 0.1 and len(found["shapes"]) <= 8
