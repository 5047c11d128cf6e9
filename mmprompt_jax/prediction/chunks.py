"""Splits the rows to predict into chunks and micro-batches, and joins their outputs again."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from data_pipelines import missing, parallel, progress
from data_pipelines.batching import length_buckets
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape, Sizes
from data_pipelines.modalities.preprocess import EncodedRow
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.from_logits import RowOutputs

CHUNK = 512  # So many examples are in memory at once.
COMPILING_MICRO_BATCHES = 2  # A program takes about as long to get ready as so many full ones run.
MIN_SHARE_OF_COMPILING = 0.1  # How much of that counts against a full chunk.
MAX_IN_FLIGHT = 4  # Micro-batches that have been started, and whose outputs are not fetched yet.

MicroBatches = list[tuple[Shape, Int[np.ndarray, "n"]]]  # Each with its examples' positions.


class Pass(NamedTuple):
    """Describes the work of one part of a model, or of all of it, on a chunk.

    Attributes:
        micro_batches: They hold each of its examples once.
        start: Takes one of those, and returns its output: an array, or dicts of arrays. JAX may
            still be computing them.
    """

    micro_batches: MicroBatches
    start: Callable[[Shape, Int[np.ndarray, "n"]], Any]


def plan(
    sizes: Sizes, shapes: Sequence[Shape], cost_model: CostModel, are_compiled: bool
) -> MicroBatches:
    """Returns the cheapest micro-batches for a chunk, in only such shapes as repay their compiling.

    Shapes that an earlier call happened to compile count like any other, so that equal calls give
    equal results.

    Args:
        sizes: The group and the length of each of the chunk's examples.
        shapes: The shapes to choose from.
        cost_model: What a micro-batch of each shape costs.
        are_compiled: Whether all the shapes have been compiled ahead, so that any may be used.
    """
    # The fuller a chunk is, the likelier it is that others follow and share its programs.
    share = max(1 - len(sizes.lengths) / CHUNK, MIN_SHARE_OF_COMPILING)
    shape_cost = 0.0 if are_compiled else share * COMPILING_MICRO_BATCHES * cost_model.tokens
    return length_buckets.plan(sizes, shapes, cost_model, shape_cost)


def run_passes(passes: Sequence[Pass], shows_progress: bool) -> list[Any]:
    """Returns the output of each of some independent passes, with a flat row for each example."""
    # The passes take turns, so that the work done so far tells the time left, whatever each costs.
    turns = [
        (position / len(each.micro_batches), number, micro_batch)
        for number, each in enumerate(passes)
        for position, micro_batch in enumerate(each.micro_batches)
    ]
    turns.sort(key=lambda turn: turn[0])
    parts: list[list[Any]] = [[] for _ in passes]
    in_flight: collections.deque[tuple[int, Any]] = collections.deque()
    bar: progress.Bar[None]
    bar = progress.Bar(
        "Running the model", total=len(turns), unit="batches", is_shown=shows_progress
    )

    def fetch_oldest() -> None:
        number, output = in_flight.popleft()
        parts[number].append(_on_host(output))
        bar.update()

    with bar:
        # The device runs a few micro-batches while the next is collated, or even compiled.
        for _, number, micro_batch in turns:
            in_flight.append((number, passes[number].start(*micro_batch)))
            if len(in_flight) > MAX_IN_FLIGHT:
                fetch_oldest()
        while in_flight:
            fetch_oldest()
    return [_in_order(parts[number], each.micro_batches) for number, each in enumerate(passes)]


def _on_host(output: Any) -> Any:
    """Waits for an array, or dicts of them, and returns the same in NumPy."""
    if isinstance(output, Mapping):
        return {name: _on_host(value) for name, value in output.items()}
    return np.asarray(output)


def _in_order(parts: Sequence[Any], micro_batches: MicroBatches) -> Any:
    """Joins the micro-batches' arrays, or dicts of them, into a flat row for each example."""
    if isinstance(parts[0], Mapping):
        return {name: _in_order([part[name] for part in parts], micro_batches) for name in parts[0]}
    unpadded = [
        part.reshape(shape.rows, -1)[: len(members)]
        for part, (shape, members) in zip(parts, micro_batches, strict=True)
    ]
    order_run = np.concatenate([members for _, members in micro_batches])
    return np.concatenate(unpadded)[np.argsort(order_run)]


def run(
    compute: Callable[[MemorySplit], np.ndarray],
    rows: Iterable[EncodedRow],
    description: ModelDescription,
    shape_if_none: tuple[int, ...],
) -> RowOutputs:
    """Computes an output for the rows that were not skipped, a chunk of them at a time.

    Args:
        compute: Returns the output of each of a split's examples.
        rows: The encoded rows.
        description: The model.
        shape_if_none: The shape of one row's output, for when no row is there to show it.
    """
    parts = []
    computed_cases = []
    was_skipped = []
    notes = []
    for chunk in parallel.batched(rows, CHUNK):
        was_skipped += [row.example is None for row in chunk]
        notes += [row.notes for row in chunk]
        if examples := [row.example for row in chunk if row.example is not None]:
            split = MemorySplit.of(examples, description.preprocessor.names)
            parts.append(compute(split))
            computed_cases += split.index.cases.tolist()
    computed = np.concatenate(parts or [np.zeros((0, *shape_if_none))])
    is_skipped = np.array(was_skipped, bool)
    dtype = np.promote_types(computed.dtype, np.float32)
    values = np.full((len(is_skipped), *computed.shape[1:]), np.nan, dtype)
    values[~is_skipped] = computed
    cases = np.full(len(is_skipped), missing.COMPLETE)
    cases[~is_skipped] = computed_cases
    return RowOutputs(values, cases, is_skipped, notes)
