"""Runs passes whose outputs are known, without a model."""

import numpy as np
import pytest

from data_pipelines import progress
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.prediction import chunks


def multiplying(factor, count, rng, on_start):
    """Returns a pass that gives each position times a factor, in shuffled and padded batches."""

    def start(shape, members):
        on_start()
        padded = np.pad(factor * members, (0, shape.rows - len(members)), constant_values=-1)
        return {"outer": {"inner": padded}}

    pieces = np.array_split(rng.permutation(count), rng.integers(1, count + 1))
    return chunks.Pass([(Shape(0, len(piece) + 2, 8), piece) for piece in pieces], start)


@pytest.mark.parametrize("seed", range(5))
def test_passes_keep_their_rows_in_order_and_share_one_bar(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 30, size=3)
    finished, finished_at_each_start = [], []
    monkeypatch.setattr(progress.Bar, "update", lambda bar: finished.append(bar.total))

    def on_start():
        finished_at_each_start.append(len(finished))

    passes = [multiplying(factor, count, rng, on_start) for factor, count in enumerate(counts, 1)]
    outputs = chunks.run_passes(passes, shows_progress=True)
    for factor, (count, output) in enumerate(zip(counts, outputs, strict=True), 1):
        assert output["outer"]["inner"].tolist() == [[factor * row] for row in range(count)]
    total = sum(len(each.micro_batches) for each in passes)
    assert finished == [total] * total
    in_flight = np.arange(total) - finished_at_each_start
    assert in_flight.max() <= chunks.MAX_IN_FLIGHT
