"""Runs a model over the examples of a split, and collects the results on every host.

`infer` is the entry point. Training's validation runs the same examples many times, so it calls
`plan_inference` once and keeps the `InferenceLoop`.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from data_pipelines import parallel, progress, seeding
from data_pipelines.batching import shape_selection
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.bin_packing import BinPacker
from data_pipelines.batching.collate import Batch
from data_pipelines.batching.example_sizes import possible_sizes, sizes_of_examples
from data_pipelines.batching.shaping import ExampleSizes
from data_pipelines.dataset import Split
from mmprompt_jax.engine import compiling
from mmprompt_jax.engine.cache_store import digest_of
from mmprompt_jax.engine.engine import Engine, OutputFunction
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import allocator, mesh

# Shapes are chosen for batches of so many examples: at least the first number in all, and
# at least the second for each device.
MIN_BATCH_SIZE = 256
MIN_BATCH_SIZE_PER_DEVICE = 32
BATCHES_PACKED_TOGETHER = 4  # Each packing leaves one micro-batch partly empty.
MAX_IN_FLIGHT = 4  # Micro-batches that the devices may be ahead of the host.
# A CPU runs so many micro-batches at once. Each uses the cores while the other is between two
# operations, or in one that is too small to share out.
CPU_THREADS = 2
MIN_EXAMPLES_IN_A_SHARE = 8  # Of the longest, in each one's share of the budget of tokens.
MAX_SHAPES = 4
MAX_PADDING_FRACTION = 0.3  # With more padding, compiling better-fitting shapes may pay.

LOGITS: OutputFunction = "__call__"


class Cache(Protocol):
    """Declares the part of `ActivationCache` that inference uses.

    That class cannot be imported here, since it runs inference itself to fill the cache.
    """

    def attach(
        self,
        engine: Engine,
        params: Params,
        split: Split,
        positions: Int[np.ndarray, "n"],
        cases: Int[np.ndarray, "n"],
        *,
        output_fn: OutputFunction = ...,
    ) -> tuple[Engine, Split]: ...


@compiling.jit(static=["method"])
def forward(
    params: Params, batch: dict[str, Array], engine: Engine, method: OutputFunction
) -> PyTree:
    """Returns an output function's result for one micro-batch, replicated on all devices.

    The compiler drops all computation that does not lead to that result.
    """
    return mesh.replicate(engine.apply(params, batch, method=method)[0], engine.mesh)


def infer(
    engine: Engine,
    params: Params,
    split: Split,
    cases: Int[np.ndarray, "n"],
    *,
    positions: Int[np.ndarray, "n"] | None = None,
    output_fn: OutputFunction = LOGITS,
    cache: Cache | None = None,
    shapes_from: Sequence[Split] = (),
) -> PyTree:
    """Runs the model without dropout on examples of a split. All hosts must call it together.

    Args:
        engine: The model on its devices.
        params: All of its parameters, on the devices.
        split: The examples.
        cases: The missing case in which to show each example.
        positions: The examples' positions in the split, which may repeat. By default, all in order.
        output_fn: What to compute. By default, the logits.
        cache: Supplies the activations of frozen encoders, where those can be cached.
        shapes_from: The splits to choose the micro-batches' shapes for; by default `split` alone.
            Calls that name the same splits share their compiled programs.

    Returns:
        The output function's arrays, on the host, with one row for each of `cases`.
    """
    loop = plan_inference(
        engine,
        params,
        split,
        cases,
        positions=positions,
        output_fn=output_fn,
        cache=cache,
        shapes_from=shapes_from,
    )
    return loop.run(params)


def plan_inference(
    engine: Engine,
    params: Params,
    split: Split,
    cases: Int[np.ndarray, "n"],
    *,
    positions: Int[np.ndarray, "n"] | None = None,
    output_fn: OutputFunction = LOGITS,
    cache: Cache | None = None,
    shapes_from: Sequence[Split] | BinPacker = (),
) -> "InferenceLoop":
    """Fills the cache and packs the examples into micro-batches, but does not run them yet.

    The arguments are those of `infer`, and `shapes_from` may also be shapes that are already
    chosen. The loop can be run with any values of the trainable parameters.
    """
    if positions is None:
        positions = np.arange(len(cases))
    if cache is not None:
        engine, split = cache.attach(engine, params, split, positions, cases, output_fn=output_fn)
    if isinstance(shapes_from, BinPacker):
        packer = shapes_from
    else:
        packer = shapes_for_splits(engine, shapes_from or [split])
    micro_batches = _plan_micro_batches(engine, packer, split, positions, cases)
    return InferenceLoop(engine, split, output_fn, micro_batches)


def shapes_for_splits(engine: Engine, splits: Iterable[Split]) -> BinPacker:
    """Returns one set of shapes for scoring these splits in every case that can be simulated."""
    model = engine.model
    cases = set(model.simulated)
    # Resampling can also hide all the skippable modalities at once.
    cases.add(model.layout.skipped if model.leave_one_out else 0)
    sizes = [
        possible_sizes(model.layout, split.index, cases, engine.cost_model) for split in splits
    ]
    return shapes_for_sizes(engine, ExampleSizes.join(sizes))


def shapes_for_sizes(engine: Engine, sizes: ExampleSizes) -> BinPacker:
    """Returns the shapes for running once over examples of these sizes."""
    return _choose_shapes(engine, _HashableSizes(digest_of(sizes).tobytes(), sizes))


@dataclasses.dataclass(frozen=True)
class _HashableSizes:
    """Holds the sizes of examples, and compares them by their digest."""

    digest: bytes
    sizes: ExampleSizes = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)  # Each split of a run asks again for each encoder's shapes.
def _choose_shapes(engine: Engine, hashable: _HashableSizes) -> BinPacker:
    """Does the work of `shapes_for_sizes`."""
    sizes = hashable.sizes
    batch_size = _batch_size(engine)
    steps = math.ceil(len(sizes.lengths) / batch_size)
    cost_model = engine.cost_model
    longest = int((sizes.sequences * sizes.tokens).sum(1).max(initial=0))  # 0 if none is packed.
    if longest and _runs_side_by_side(engine):
        # The micro-batches share the budget of tokens, unless a share is too small to pack well.
        share = max(cost_model.tokens // CPU_THREADS, MIN_EXAMPLES_IN_A_SHARE * longest)
        cost_model = dataclasses.replace(cost_model, tokens=min(share, cost_model.tokens))
    return shape_selection.choose_shapes(sizes, sizes, batch_size, steps, cost_model, MAX_SHAPES)


class PlannedMicroBatch(NamedTuple):
    """A micro-batch, with the rows of the whole result that its examples fill."""

    result_rows: Int[np.ndarray, "m"]
    micro_batch: MicroBatch


@dataclasses.dataclass(frozen=True)
class InferenceLoop:
    """Holds the planned micro-batches over some examples of a split, and runs them."""

    engine: Engine
    split: Split
    output_fn: OutputFunction
    micro_batches: Sequence[PlannedMicroBatch]

    def warm_up_calls(self, params: Params) -> list[compiling.Call]:
        """Returns a call on padding alone for each shape that has not been warmed up yet.

        The caller must pass them to `compiling.warm_up`, since they count as warm from now on.
        """
        warm_shapes = self.engine.warm_shapes[self.output_fn]
        shapes = {planned.micro_batch.shape for planned in self.micro_batches}
        new_shapes = sorted(shapes - warm_shapes)
        warm_shapes.update(new_shapes)
        batches = [self.engine.blank(shape, self.split, training=False) for shape in new_shapes]
        return [(forward, (params, batch, self.engine, self.output_fn)) for batch in batches]

    def run(self, params: Params, after_micro_batch: Callable[[], None] = lambda: None) -> PyTree:
        """Returns the results in the examples' order. `after_micro_batch` may raise to give up."""
        count = sum(len(planned.result_rows) for planned in self.micro_batches)

        def allocate(part: np.ndarray) -> np.ndarray:
            return np.zeros((count, *part.shape[1:]), part.dtype)

        compiling.warm_up(self.engine, self.warm_up_calls(params))  # Before the bar starts timing.
        results = None
        with (
            contextlib.closing(self.stream(params)) as stream,
            progress.Bar("Running the model", total=count) as bar,
        ):
            for rows, parts in stream:
                if results is None:
                    results = jax.tree.map(allocate, parts)
                pairs = zip(jax.tree.leaves(results), jax.tree.leaves(parts), strict=True)
                for whole, part in pairs:
                    whole[rows] = part
                bar.update(len(rows))
                after_micro_batch()
        return results

    def stream(self, params: Params) -> Generator[tuple[Int[np.ndarray, "m"], PyTree], None, None]:
        """Yields each micro-batch's rows of the whole result, and their values as arrays [m, ...].

        Every shape is warmed up before the loader's threads start.
        """
        compiling.warm_up(self.engine, self.warm_up_calls(params))
        in_flight: collections.deque[tuple[PlannedMicroBatch, PyTree]] = collections.deque()
        micro_batches = [planned.micro_batch for planned in self.micro_batches]
        loader = self.engine.load(self.split, micro_batches, training=False)
        keeping_memory = allocator.keeping_freed_memory(jax.default_backend())

        def start(loaded: tuple[MicroBatch, Batch]) -> PyTree:
            _, batch = loaded
            return forward(params, batch, self.engine, self.output_fn)

        if _runs_side_by_side(self.engine):
            outputs = parallel.ordered_map(start, loader, CPU_THREADS)
        else:
            outputs = (start(loaded) for loaded in loader)
        with contextlib.closing(loader), keeping_memory, contextlib.closing(outputs):
            for planned, output in zip(self.micro_batches, outputs, strict=True):
                in_flight.append((planned, output))
                allocator.limit_kept_memory()
                if len(in_flight) > MAX_IN_FLIGHT:
                    yield _fetch(*in_flight.popleft())
        while in_flight:
            yield _fetch(*in_flight.popleft())


def _fetch(planned: PlannedMicroBatch, outputs: PyTree) -> tuple[Int[np.ndarray, "m"], PyTree]:
    """Copies a micro-batch's outputs to the host, and drops the rows that are padding."""
    micro_batch = planned.micro_batch

    def real_rows(output: Array) -> np.ndarray:
        """Returns an output on the host, with one row for each example and none for padding."""
        values = np.asarray(output)
        if len(values) != micro_batch.shape.rows:  # An example has several frames or candidates.
            values = values.reshape(micro_batch.shape.rows, -1, *values.shape[1:])
        return values[micro_batch.rows]

    return planned.result_rows, jax.tree.map(real_rows, outputs)


def _plan_micro_batches(
    engine: Engine,
    packer: BinPacker,
    split: Split,
    positions: Int[np.ndarray, "n"],
    cases: Int[np.ndarray, "n"],
) -> list[PlannedMicroBatch]:
    """Packs the examples into the packer's shapes, or into new ones if those repay compiling."""
    cost_model = engine.cost_model
    sizes = sizes_of_examples(engine.model.layout, split.index.take(positions), cases, cost_model)
    # The examples are shuffled, since the shapes suit a mixture and files are often sorted.
    order = np.argsort(seeding.draw(np.arange(len(cases), dtype=np.uint64), "pass"))
    batch_size = BATCHES_PACKED_TOGETHER * _batch_size(engine)
    batches = np.split(order, range(batch_size, len(cases), batch_size))

    def pack_with(packer: BinPacker) -> list[PlannedMicroBatch]:
        """Returns the micro-batches that hold all the examples in one packer's shapes."""
        planned = []
        for batch in batches:
            for plan in packer.assign(sizes.take(batch)):
                members = batch[plan.members]
                micro_batch = MicroBatch.of(
                    plan._replace(members=members), positions, cases, sizes, cost_model
                )
                planned.append(PlannedMicroBatch(members, micro_batch))
        return planned

    def work(planned: Sequence[PlannedMicroBatch]) -> float:
        return sum(cost_model.work(micro_batch.shape) for _, micro_batch in planned)

    in_shared_shapes = pack_with(packer)
    shared_work = work(in_shared_shapes)
    padding_work = shared_work - cost_model.useful_work(sizes) / cost_model.devices
    compiling_work = cost_model.shape_overhead
    if padding_work <= max(MAX_PADDING_FRACTION * shared_work, compiling_work):
        return in_shared_shapes
    in_new_shapes = pack_with(shapes_for_sizes(engine, sizes))
    return in_new_shapes if work(in_new_shapes) + compiling_work < shared_work else in_shared_shapes


def _runs_side_by_side(engine: Engine) -> bool:
    """Returns whether `CPU_THREADS` micro-batches run at once.

    Several devices must all be given their programs in one order, and so by one thread.
    """
    return not engine.accelerated and engine.mesh.size == 1


def _batch_size(engine: Engine) -> int:
    """Returns the size of the batches that shapes are chosen for."""
    return max(MIN_BATCH_SIZE, MIN_BATCH_SIZE_PER_DEVICE * engine.mesh.size)
