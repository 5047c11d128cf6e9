import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks import padding
from benchmarks.workload import WORKLOADS
from data_pipelines.batching import length_buckets, shape_selection, shaping
from data_pipelines.batching.bin_packing import BinPacker
from data_pipelines.batching.shaping import (
    Block,
    CostModel,
    EncoderCost,
    ExampleSizes,
    Pack,
    Shape,
    Sizes,
)

LOADS = EncoderCost("text", 1, 5, 0.01), EncoderCost("video", 2, 0, 0.002)
# A text's tokens, a video's frames of 17 tokens, and a picture's patches.
examples = st.lists(
    st.tuples(st.integers(0, 300), st.integers(0, 4), st.integers(0, 30)), min_size=1, max_size=40
)


def sizes_of_examples(rows, packed=True):
    text, frames, patches = np.array(rows).T
    if not packed:
        return ExampleSizes(frames % 3, text, *np.zeros((3, len(rows), 0), int))
    sequences = np.column_stack([text > 0, frames])
    tokens = np.column_stack([text, 17 * (frames > 0)])
    return ExampleSizes(0 * text, text, sequences, tokens, np.minimum(patches, text)[:, None])


@settings(max_examples=40)
@example([(0, 0, 0)] * 2, [(256, 0, 0)], 1, 1, False)  # A spare row would be over the limit.
@given(examples, examples, st.sampled_from([1, 2, 8]), st.sampled_from([1, 8]), st.booleans())
def test_any_possible_batch_fits_and_each_example_runs_once(
    usual, other, devices, multiple, packed
):
    budget = CostModel(512, 16, devices, lambda _, length: length + 1, multiple, LOADS * packed, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape_selection, "SAMPLE_MICRO_BATCHES", 4)
        both = sizes_of_examples(usual, packed), sizes_of_examples(usual + other, packed)
        packer = shape_selection.choose_shapes(*both, 16, 1000, budget, limit=6)
    assert len(packer.shapes) <= (2 if packed else 6)
    needs = sizes_of_examples(other, packed)
    launches = packer.assign(needs)
    assert sorted(np.concatenate([x.members for x in launches])) == list(range(len(other)))
    for shape, members, rows in launches:
        assert shape.rows % devices == 0 == shape.length % multiple
        assert (np.diff(rows) > 0).all() and rows[-1] < shape.rows
        assert budget.device_tokens(shape) <= 512
        assert needs.lengths[members].max() <= shape.length
        assert packed or (needs.groups[members] == shape.group).all()
        for device in range(devices * packed):
            own = needs.take(members[rows // (shape.rows // devices) == device])
            assert own.patches.sum() <= shape.patches[0]
            packs = {x.encoder: x for x in shape.packs}
            for load, counts, tokens in zip(LOADS, own.sequences.T, own.tokens.T, strict=True):
                pack = packs.get(load.name, Pack("", 0, ()))
                lengths = sorted(np.repeat(tokens, counts), reverse=True)
                slots = [length for count, length in pack.blocks for _ in range(count)]
                assert sum(lengths) <= pack.tokens and len(lengths) <= len(slots)
                assert all(x <= slot for x, slot in zip(lengths, slots, strict=False))


def test_a_long_example_gets_short_companions():
    budget = CostModel(99, 0, 2, lambda _, length: length, encoders=LOADS)
    packer = BinPacker([Shape(0, 6, 20, (Pack("text", 24, (Block(3, 20),)),))], budget)
    lengths = np.array([8, 20, 8, 2, 8, 2])
    (launch,) = packer.assign(sizes_of_examples([(n, 0, 0) for n in lengths]))
    assert sorted(lengths[launch.members].reshape(2, 3).tolist()) == [[8, 8, 8], [20, 2, 2]]


def test_the_padding_counts_short_rows_filler_and_attention(monkeypatch):
    monkeypatch.setattr(shaping, "EMBEDDING_SHARE", 0)
    rows, plain = [(10, 0, 0), (5, 0, 0)], CostModel(99, 0, 1, lambda _, length: length)
    assert (
        BinPacker([Shape(0, 3, 10)], plain).padding([sizes_of_examples(rows, packed=False)])
        == 1 - 15 / 30
    )
    packed = CostModel(
        99, 0, 1, plain.row_tokens, encoders=(EncoderCost("text", 1, 0, 0.1), LOADS[1])
    )
    shape = Shape(0, 3, 10, (Pack("text", 16, (Block(1, 10), Block(2, 6))),))
    expected = 1 - (15 + 0.1 * (100 + 25)) / (16 + 0.1 * (100 + 2 * 36))
    assert BinPacker([shape], packed).padding([sizes_of_examples(rows)]) == pytest.approx(expected)


def test_a_second_shape_has_to_repay_its_compiling():
    budget = CostModel(512, 16, 1, lambda _, length: length, encoders=LOADS)
    needs = sizes_of_examples([(90, 0, 0)] + [(10, 0, 0)] * 200)
    counts = [
        len(shape_selection.choose_shapes(needs, needs, 16, n, budget).shapes) for n in (1, 100)
    ]
    assert counts == [1, 2]
    assert len(shape_selection.choose_shapes(needs, needs, 16, 100, budget, limit=1).shapes) == 1


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.sampled_from([0, 0, 15, 40, 500]))
def test_length_buckets_are_as_cheap_as_an_exhaustive_search(lengths, shape_cost):
    shapes = [Shape(0, 1, 30), Shape(0, 2, 17), Shape(0, 4, 9)]
    budget = CostModel(99, 5, 1, lambda group, length: length)
    cheapest = min(
        sum(-(-choice.count(shape) // shape.rows) * budget.cost(shape) for shape in shapes)
        + shape_cost * len(set(choice))
        for choice in itertools.product(*[[s for s in shapes if s.length >= n] for n in lengths])
    )
    planned = length_buckets.plan(
        Sizes(np.zeros(len(lengths), int), np.array(lengths)), shapes, budget, shape_cost
    )
    used = [shape for shape, _ in planned]
    assert sum(map(budget.cost, used)) + shape_cost * len(set(used)) == cheapest


def test_unpacked_examples_fill_length_buckets_on_all_devices_evenly():
    short, long = Shape(0, 6, 4), Shape(0, 2, 20)
    packer = BinPacker([short, long], CostModel(99, 1, 2, lambda _, length: length))
    plans = packer.assign(sizes_of_examples([(n, 0, 0) for n in (3, 20, 1, 4, 2, 2)], packed=False))
    assert [(shape, members.tolist(), rows.tolist()) for shape, members, rows in plans] == [
        (long, [1, 3], [0, 1]),
        (short, [0, 4, 5, 2], [0, 1, 3, 4]),
    ]


def test_on_a_cpu_real_lengths_need_at_most_a_tenth_of_padding():
    found = padding.measure(WORKLOADS["mmimdb"], devices=1, accelerated=False)
    assert found["padding"] <= 0.1 and len(found["shapes"]) <= 2
