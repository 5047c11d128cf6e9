"""Turns planned micro-batches into arrays, ahead of the device that will use them."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from jaxtyping import Int

from data_pipelines import seeding
from data_pipelines.batching.collate import Batch, Layout
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Example, Index, Split

Placed = TypeVar("Placed")

AHEAD = 8
WORKERS = 4


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    shape: Shape
    positions: Int[np.ndarray, "n"]  # In the split. The shape's other rows are filler.
    cases: Int[np.ndarray, "n"]
    weight: float = 0.0  # Of each example in its step's loss.
    dropout_stream: tuple[int, ...] = ()  # The seed and the step.
    ends_step: bool = False


def collate(
    micro: MicroBatch,
    rows: Int[np.ndarray, "B"],
    examples: list[Example],
    index: Index,
    layout: Layout,
) -> Batch:
    """Returns the given rows of a micro-batch; `examples` are those of them that are no filler."""
    real = rows[: len(examples)]
    positions = micro.positions[real]
    filler = len(rows) - len(real)

    def fill(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros((filler, *values.shape[1:]), values.dtype)])

    keys = seeding.draw(index.example_keys[positions], "dropout", *micro.dropout_stream)
    sizes = {name: fill(x[positions]) for name, x in index.sizes.items()}
    arrays = layout.collate(examples + [{}] * filler, sizes, micro.shape)
    arrays["case"] = fill(micro.cases[real].astype(np.int32))
    # Salted by the split, since the rows of other tables often have the same ids.
    items = seeding.draw(index.item_keys[positions], "item", int(index.example_keys.sum()))
    arrays["item"] = fill(items.astype(np.uint32))
    if micro.weight:
        assert index.labels is not None
        arrays["label"] = fill(index.labels[positions])
        arrays["weight"] = fill(np.full(len(real), micro.weight, np.float32))
        arrays["dropout_key"] = fill(keys.astype(np.uint32))
    return arrays


def load(
    split: Split,
    layout: Layout,
    micro_batches: Callable[[], Iterable[MicroBatch]],
    local_rows: Callable[[int], Int[np.ndarray, "B"]],
    place: Callable[[Batch], Placed],
) -> Generator[tuple[MicroBatch, Placed], None, None]:
    """Yields each micro-batch with its arrays, reading only the rows that this host holds.

    `micro_batches` is called twice, because the reader runs ahead on a thread of its own.
    """

    def real_rows(micro: MicroBatch) -> Int[np.ndarray, "n"]:
        rows = local_rows(micro.shape.rows)
        return rows[rows < len(micro.positions)]

    requests = (
        (int(micro.positions[row]), int(micro.cases[row]))
        for micro in micro_batches()
        for row in real_rows(micro)
    )
    examples = split.read(requests)

    def read(micro: MicroBatch) -> list[Example]:
        return list(itertools.islice(examples, len(real_rows(micro))))

    def build(micro: MicroBatch, members: Future[list[Example]]) -> tuple[MicroBatch, Placed]:
        rows = local_rows(micro.shape.rows)
        return micro, place(collate(micro, rows, members.result(), split.index, layout))

    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(ThreadPoolExecutor(1))
        builders = stack.enter_context(ThreadPoolExecutor(WORKERS))
        pending: collections.deque[Future[tuple[MicroBatch, Placed]]] = collections.deque()
        for micro in micro_batches():
            pending.append(builders.submit(build, micro, reader.submit(read, micro)))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
