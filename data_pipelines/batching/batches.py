"""Turns planned micro-batches into arrays, ahead of the devices that will use them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from data_pipelines import seeding
from data_pipelines.batching import image_patches
from data_pipelines.batching.bin_packing import MicroBatchPlan
from data_pipelines.batching.collate import Batch, Collator, collate_batch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.pipelined import through_pipeline
from data_pipelines.batching.shaping import CostModel, ExampleSizes, Shape
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.modalities.images import ImageModality
from data_pipelines.store.stored import Group, GroupRequest, StoredSplit

PACKS = "packed rows"  # A batch's key for each encoder's `Pack`, with the rows that it reads.
PREFETCHED_BATCHES = 8
COLLATING_THREADS = 4
WINDOW_EXAMPLES = 16384  # So many are planned at once, and read by one tf.data pipeline.


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """Says which examples go through the model together, in which cases and in which rows."""

    shape: Shape
    positions: Int[np.ndarray, "n"]  # Of the examples in their split.
    cases: Int[np.ndarray, "n"]
    weight: float = 0.0  # Of each example in its step's loss, times `Index.weights`; 0 in scoring.
    dropout_stream: tuple[int, ...] = ()  # The seed and the step.
    ends_step: bool = False
    assigned_rows: Int[np.ndarray, "n"] | None = None  # None puts the examples in the first rows.
    # For each packed encoder, flags [n] for the examples that it reads.
    read_by: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        plan: MicroBatchPlan,
        positions: Int[np.ndarray, "N"],
        cases: Int[np.ndarray, "N"],
        sizes: ExampleSizes,
        cost_model: CostModel,
    ) -> "MicroBatch":
        """Returns the micro-batch of a plan, given the whole batch that the plan is a part of."""
        members = plan.members
        read_by = {
            encoder.name: sizes.sequences[members, number] > 0
            for number, encoder in enumerate(cost_model.encoders)
        }
        return cls(
            plan.shape, positions[members], cases[members], assigned_rows=plan.rows, read_by=read_by
        )

    @property
    def rows(self) -> Int[np.ndarray, "n"]:
        """The row of each example, ascending. The shape's other rows are padding."""
        return np.arange(len(self.positions)) if self.assigned_rows is None else self.assigned_rows


class _LocalPart(NamedTuple):
    """Describes the examples of a micro-batch that lie in the rows of one host."""

    members: Int[np.ndarray, "m"]  # Which of the micro-batch's examples they are.
    rows: Int[np.ndarray, "m"]  # Where each is among the host's rows.
    row_count: int  # How many rows the host has, padding included.

    @classmethod
    def of(cls, micro: MicroBatch, host_rows: Int[np.ndarray, "B"]) -> "_LocalPart":
        """Finds the examples of a micro-batch that are in `host_rows`."""
        _, members, rows = np.intersect1d(
            micro.rows, host_rows, assume_unique=True, return_indices=True
        )
        return cls(members, rows, len(host_rows))

    def pad(self, values: np.ndarray) -> np.ndarray:
        """Puts each example's value [m, ...] in its row, with zeros in the rows of padding."""
        padded = np.zeros((self.row_count, *values.shape[1:]), values.dtype)
        padded[self.rows] = values
        return padded


def collate(
    micro: MicroBatch,
    rows: Int[np.ndarray, "B"],
    examples: list[Example],
    index: Index,
    layout: Collator,
) -> Batch:
    """Returns some rows of a micro-batch as arrays [B, ...].

    Args:
        micro: The micro-batch.
        rows: The rows to return, ascending: all of them, or those of one host.
        examples: The examples that lie in these rows, in order and already masked.
        index: The index of their split.
        layout: How the model wants its inputs.

    Returns:
        The entries that `collate.py` lists, and `PACKS` if the shape is packed.
    """
    part = _LocalPart.of(micro, rows)
    positions = micro.positions[part.members]

    sizes = {name: part.pad(column[positions]) for name, column in index.sizes.items()}
    by_row = dict(zip(part.rows.tolist(), examples, strict=True))
    padded_examples = [by_row.get(row, {}) for row in range(len(rows))]
    batch = collate_batch(layout, padded_examples, sizes, micro.shape)
    batch["case"] = part.pad(micro.cases[part.members].astype(np.int32))
    # Salted by the split, since the rows of other tables often have the same ids.
    items = seeding.draw(index.item_keys[positions], "item", int(index.example_keys.sum()))
    batch["item"] = part.pad(items.astype(np.uint32))
    if micro.shape.packs:
        batch[PACKS] = {}
        for pack in micro.shape.packs:
            is_read = micro.read_by.get(pack.encoder, np.zeros(0, bool))  # A blank batch has none.
            batch[PACKS][pack.encoder] = pack, part.pad(is_read[part.members])
    if micro.weight:
        assert index.labels is not None
        keys = seeding.draw(index.example_keys[positions], "dropout", *micro.dropout_stream)
        batch["label"] = part.pad(index.labels[positions])
        weights = np.ones(len(positions)) if index.weights is None else index.weights[positions]
        batch["weight"] = part.pad((micro.weight * weights).astype(np.float32))
        batch["row position"] = part.pad(positions.astype(np.int32))
        batch["dropout_key"] = part.pad(keys.astype(np.uint32))
    return batch


class _ReadMicroBatch(NamedTuple):
    """Holds a micro-batch with those of its examples that this host has read."""

    micro: MicroBatch
    request: GroupRequest
    group: Group


@dataclasses.dataclass(frozen=True)
class Loader:
    """Reads, collates and places micro-batches. Each host reads only the rows of its devices."""

    split: Split
    layout: Collator
    devices: int  # On all hosts together.
    local_rows: Callable[[int], Int[np.ndarray, "B"]]  # From a shape's rows to this host's.
    place: Callable[[Batch], Batch]  # Puts this host's rows on its devices.
    uses_pipeline: bool = True  # Whether tf.data reads a prepared split, and joins its patches.

    def each(
        self, micro_batches: Iterable[MicroBatch]
    ) -> Generator[tuple[MicroBatch, Batch], None, None]:
        """Yields each micro-batch with its arrays on the devices, in order.

        One thread plans and reads, and several collate and place. None of them is alive once the
        generator is exhausted or closed.
        """
        stream = itertools.chain.from_iterable(map(self._read, _windows(micro_batches)))

        def build(reading: Future[_ReadMicroBatch | None]) -> tuple[MicroBatch, Batch] | None:
            read = reading.result()
            return None if read is None else (read.micro, self._build(read))

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(COLLATING_THREADS) as builders:

            def start_next() -> Future[tuple[MicroBatch, Batch] | None]:
                return builders.submit(build, reader.submit(next, stream, None))

            pending = collections.deque(start_next() for _ in range(PREFETCHED_BATCHES))
            while built := pending.popleft().result():
                pending.append(start_next())
                yield built

    def one(self, micro: MicroBatch) -> Batch:
        """Returns the arrays of one micro-batch on the devices, without working ahead."""
        (read,) = self._read([micro])
        return self._build(read)

    def _read(self, window: Sequence[MicroBatch]) -> Iterator[_ReadMicroBatch]:
        """Reads this host's examples of many micro-batches, with one call to the split."""
        images = self._joined_images(window[0].shape)
        requests = [self._request(micro, images) for micro in window]
        if images and isinstance(self.split, StoredSplit):
            patch_sides = {image.name: image.rule.patch for image in images}
            groups = self.split.read_groups(requests, patch_sides)
        else:
            split = through_pipeline(self.split) if self.uses_pipeline else self.split
            groups = _read_examples(split, requests)
        return itertools.starmap(_ReadMicroBatch, zip(window, requests, groups, strict=True))

    def _joined_images(self, shape: Shape) -> list[ImageModality]:
        """Returns the image inputs that reach the devices as joined patches, not as padded ones."""
        is_piped = self.uses_pipeline and isinstance(self.split, StoredSplit)
        if shape.patches and (is_piped or isinstance(self.split, image_patches.PreloadedSplit)):
            return list(image_patches.joinable_images(self.layout).values())
        return []

    def _request(self, micro: MicroBatch, images: Sequence[ImageModality]) -> GroupRequest:
        """Returns what this host has to read of a micro-batch."""
        part = _LocalPart.of(micro, self.local_rows(micro.shape.rows))
        device_rows = micro.shape.rows // self.devices
        capacities = zip(images, micro.shape.patches, strict=False)  # There may be no `images`.
        return GroupRequest(
            positions=micro.positions[part.members],
            cases=micro.cases[part.members],
            devices=part.rows // device_rows,
            device_count=part.row_count // device_rows,
            capacities={image.name: max(capacity, 1) for image, capacity in capacities},
        )

    def _build(self, read: _ReadMicroBatch) -> Batch:
        """Collates the examples of a micro-batch, and puts the arrays on the devices."""
        micro, split = read.micro, self.split
        rows = self.local_rows(micro.shape.rows)
        batch = collate(micro, rows, read.group.examples, split.index, self.layout)
        for image in self._joined_images(micro.shape):
            if image.name in batch["inputs"]:  # A shape may leave out an input that no example has.
                most = batch["inputs"][image.name].pop("patches").shape[1]
                joined = self._joined_patches(read, _LocalPart.of(micro, rows), image, most)
                batch.setdefault(image_patches.JOINED, {})[image.name] = joined
        batch = self.place(batch)
        if isinstance(split, image_patches.PreloadedSplit):
            for name, joined in batch.get(image_patches.JOINED, {}).items():
                joined["values"] = split.values[name]
        return batch

    def _joined_patches(
        self, read: _ReadMicroBatch, part: _LocalPart, image: ImageModality, most: int
    ) -> dict[str, Any]:
        """Returns an image input's patches end to end, and the indices that gather them into rows.

        Each row has `most` indices. `image_patches.py` describes both arrays.
        """
        _, request, group = read
        is_shown = np.array([image.name in example for example in group.examples], bool)
        grids = self.split.index.sizes[image.name][request.positions] // image.rule.patch
        counts = grids.prod(-1) * is_shown
        if isinstance(self.split, image_patches.PreloadedSplit):
            values = None  # They are on the devices already.
            starts = self.split.starts[image.name][request.positions]
        else:
            patches = group.patches[image.name]
            values = patches.reshape(request.device_count, -1, patches.shape[-1])
            starts = image_patches.starts_on_devices(counts, request.devices)
        indices = image_patches.patch_indices(part.pad(starts), part.pad(counts), most)
        return {"values": values, "indices": indices}


def _read_examples(split: Split, requests: Sequence[GroupRequest]) -> Iterator[Group]:
    """Yields the examples of each request from any kind of split, without joining patches."""
    pairs: list[tuple[int, int]] = []
    for request in requests:
        pairs += zip(request.positions.tolist(), request.cases.tolist(), strict=True)
    examples = split.read(pairs) if pairs else iter(())
    for request in requests:
        yield Group(list(itertools.islice(examples, len(request.positions))), {})


def blank_batch(
    shape: Shape, layout: Collator, index: Index, devices: int, *, training: bool, preloaded: bool
) -> Batch:
    """Returns zeros with the shapes and dtypes of what a `Loader` gives the model on all devices.

    It is for compiling. It reads no example, and its arrays are views of a single zero.

    Args:
        shape: The shape of the micro-batch.
        layout: How the model wants its inputs.
        index: The index of the split, which decides the shapes of labels and preloaded patches.
        devices: How many devices there are, on all hosts together.
        training: Whether to include labels, weights and dropout keys.
        preloaded: Whether all the split's image patches are on the devices: see `PreloadedSplit`.
    """
    no_examples = np.zeros(0, int)
    device_shape = shape._replace(rows=shape.rows // devices)
    weight = 1.0 if training else 0.0  # Only a micro-batch with a loss weight gets labels.
    micro = MicroBatch(device_shape, positions=no_examples, cases=no_examples, weight=weight)
    starts, values = {}, {}
    for image, capacity in zip(
        image_patches.joinable_images(layout).values(), shape.patches, strict=False
    ):
        all_patches, pixels = image_patches.preloaded_shape(image, index)
        patches = all_patches if preloaded else max(capacity, 1)
        starts[image.name] = no_examples
        values[image.name] = np.broadcast_to(np.uint8(0), (1, patches, pixels))
    empty_split = image_patches.PreloadedSplit(MemorySplit([], (), index), starts, values)
    # This loader builds all the rows of one device, and leaves the arrays on the host.
    loader = Loader(empty_split, layout, devices=1, local_rows=np.arange, place=dict)
    batch = loader.one(micro)

    def on_all_devices(part: Any) -> Any:
        """Returns zeros for each array in a part of the batch, with every device's rows."""
        if isinstance(part, dict):
            return {key: on_all_devices(value) for key, value in part.items()}
        if isinstance(part, tuple):
            return tuple(map(on_all_devices, part))
        if isinstance(part, np.ndarray):
            return np.broadcast_to(np.zeros((), part.dtype), (devices * len(part), *part.shape[1:]))
        return part

    return on_all_devices(batch)


def _windows(micro_batches: Iterable[MicroBatch]) -> Iterator[list[MicroBatch]]:
    """Groups consecutive micro-batches into lists of about `WINDOW_EXAMPLES` examples."""
    window = []
    examples = 0
    for micro in micro_batches:
        window.append(micro)
        examples += len(micro.positions)
        if examples >= WINDOW_EXAMPLES:
            yield window
            window = []
            examples = 0
    if window:
        yield window
