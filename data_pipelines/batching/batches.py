"""Turns planned micro-batches into arrays, ahead of the device that will use them."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

from data_pipelines import seeding
from data_pipelines.batching import pictures
from data_pipelines.batching.collate import Batch, Layout
from data_pipelines.batching.dealing import Launch
from data_pipelines.batching.shaping import Budget, Needs, Shape
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.store.stored import StoredSplit

PACKS = "packed rows"  # A batch's key for each encoder's `Pack`, with the rows that it reads.
AHEAD = 8
WORKERS = 4


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    shape: Shape
    positions: Int[np.ndarray, "n"]  # In the split.
    cases: Int[np.ndarray, "n"]
    weight: float = 0.0  # Of each example in its step's loss.
    dropout_stream: tuple[int, ...] = ()  # The seed and the step.
    ends_step: bool = False
    seats: Int[np.ndarray, "n"] | None = None  # See `rows`.
    read_by: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Flags, by encoder.

    @classmethod
    def of(
        cls, launch: Launch, positions: np.ndarray, cases: np.ndarray, needs: Needs, budget: Budget
    ) -> "MicroBatch":
        """Takes the positions, cases and needs of all the examples that were dealt."""
        own = launch.members
        read_by = {x.name: needs.sequences[own, n] > 0 for n, x in enumerate(budget.encoders)}
        return cls(launch.shape, positions[own], cases[own], seats=launch.rows, read_by=read_by)

    @property
    def rows(self) -> Int[np.ndarray, "n"]:
        """Of the examples, ascending. The shape's other rows are filler."""
        return np.arange(len(self.positions)) if self.seats is None else self.seats


def collate(
    micro: MicroBatch,
    rows: Int[np.ndarray, "B"],
    examples: list[Example],
    index: Index,
    layout: Layout,
) -> Batch:
    """Returns the given rows of a micro-batch; `examples` are those of them that are no filler."""
    own, seats = _among(micro, rows)
    positions = micro.positions[own]

    def fill(values: np.ndarray) -> np.ndarray:
        return _filled(values, seats, len(rows))

    keys = seeding.draw(index.example_keys[positions], "dropout", *micro.dropout_stream)
    sizes = {name: fill(x[positions]) for name, x in index.sizes.items()}
    seated = dict(zip(seats.tolist(), examples, strict=True))
    arrays = layout.collate([seated.get(x, {}) for x in range(len(rows))], sizes, micro.shape)
    arrays["case"] = fill(micro.cases[own].astype(np.int32))
    # Salted by the split, since the rows of other tables often have the same ids.
    items = seeding.draw(index.item_keys[positions], "item", int(index.example_keys.sum()))
    arrays["item"] = fill(items.astype(np.uint32))
    if micro.shape.packs:
        nobody = np.zeros(0, bool)
        arrays[PACKS] = {
            x.encoder: (x, fill(micro.read_by.get(x.encoder, nobody)[own]))
            for x in micro.shape.packs
        }
    if micro.weight:
        assert index.labels is not None
        arrays["label"] = fill(index.labels[positions])
        arrays["weight"] = fill(np.full(len(own), micro.weight, np.float32))
        arrays["dropout_key"] = fill(keys.astype(np.uint32))
    return arrays


@dataclasses.dataclass(frozen=True)
class Loader:
    """Reads only the rows that this host's devices hold."""

    split: Split
    layout: Layout
    devices: int
    local_rows: Callable[[int], Int[np.ndarray, "B"]]
    place: Callable[[Batch], Batch]

    def each(
        self, micro_batches: Iterable[MicroBatch]
    ) -> Generator[tuple[MicroBatch, Batch], None, None]:
        with ThreadPoolExecutor(WORKERS) as builders:
            pending: collections.deque[Future[tuple[MicroBatch, Batch]]] = collections.deque()
            for micro in micro_batches:
                pending.append(builders.submit(lambda x: (x, self.one(x)), micro))
                if len(pending) > AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def one(self, micro: MicroBatch) -> Batch:
        split, rows = self.split, self.local_rows(micro.shape.rows)
        own, seats = _among(micro, rows)
        positions, cases = micro.positions[own], micro.cases[own]
        if not (micro.shape.patches and isinstance(split, StoredSplit | pictures.HeldSplit)):
            requests = zip(positions.tolist(), cases.tolist(), strict=True)
            examples = list(split.read(requests)) if len(own) else []
            return self.place(collate(micro, rows, examples, split.index, self.layout))

        each, wanted = micro.shape.rows // self.devices, pictures.joinable(self.layout)
        examples, joined = pictures.read_joined(
            split, wanted, micro.shape.patches, positions, cases, seats // each, len(rows) // each
        )
        batch = collate(micro, rows, examples, split.index, self.layout)
        batch[pictures.JOINED] = {}
        for name in joined.keys() & batch.keys():
            values, *where = joined[name]
            starts, counts = (_filled(x, seats, len(rows))[:, None] for x in where)
            patch = np.arange(batch[name].pop("patches").shape[1])
            places = np.where(patch < counts, starts + patch, pictures.NOWHERE).astype(np.int32)
            batch[pictures.JOINED][name] = {"values": values, "places": places}
        batch = self.place(batch)
        if isinstance(split, pictures.HeldSplit):
            for name, arrays in batch[pictures.JOINED].items():
                arrays["values"] = split.values[name]
        return batch


def _among(
    micro: MicroBatch, rows: Int[np.ndarray, "B"]
) -> tuple[Int[np.ndarray, "m"], Int[np.ndarray, "m"]]:
    """Returns which of the examples are in these rows, and in which of them."""
    _, own, seats = np.intersect1d(micro.rows, rows, assume_unique=True, return_indices=True)
    return own, seats


def _filled(values: np.ndarray, seats: Int[np.ndarray, "m"], rows: int) -> np.ndarray:
    filled = np.zeros((rows, *values.shape[1:]), values.dtype)
    filled[seats] = values
    return filled
