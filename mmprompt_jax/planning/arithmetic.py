"""Estimates a program's time and memory from its trace, with no compiler for the device.

The trace gives each matrix product exactly. What the compiler makes of all the other operations is
covered by the constants below, which are calibrated against programs that it compiled for an H200.
"""

import collections
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from data_pipelines.batching.shaping import Shape
from data_pipelines.batching.unmasked import ENCODER_PREFIX
from mmprompt_jax.config.settings import OptimizerSettings
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.models import attention
from mmprompt_jax.planning import programs, roofline, tracing
from mmprompt_jax.planning.programs import MicroBatchWork, ProgramCost
from mmprompt_jax.planning.roofline import Kernel, Rates
from mmprompt_jax.planning.target import Target
from mmprompt_jax.planning.tracing import TracedWork
from mmprompt_jax.runtime import mesh

# The bytes that all other kernels move, for each byte that a product of each kind moves. Around
# dense products they normalise, activate and drop out; around batched ones they take a softmax.
OTHER_TRAFFIC = {tracing.DENSE: 1.0, tracing.BATCHED: 1.7, tracing.FUSED_ATTENTION: 0.8}
OTHER_KERNELS_PER_PRODUCT = 0.6

# The compiler's memory is below the traced peak times this, plus the libraries' scratch space.
MEMORY_MARGIN = 1.2
SCRATCH_BYTES = 128 * 2**20

# CPU seconds of compiling. Attention's products count most, since they come in many shapes.
COMPILE_SECONDS_PER_PROGRAM = 1.0
COMPILE_SECONDS_PER_PRODUCT = {
    tracing.DENSE: 0.005,
    tracing.BATCHED: 0.06,
    tracing.FUSED_ATTENTION: 0.06,
}
COMPILE_SECONDS_PER_ARRAY = 0.025  # For the optimiser's update, by the arrays that it trains.

# The update reads and writes the parameters, their gradient and Adam's two moments.
UPDATE_PASSES = 8
UPDATE_KERNELS_PER_ARRAY = 4

_KERNEL_MULTIPLES = {"cudnn": attention.CUDNN_MULTIPLE, "splash": attention.SPLASH_MULTIPLE}


class _Size(NamedTuple):
    """Says how large a packed micro-batch is, up to constant factors."""

    dense: float  # The work of its dense layers.
    attention: float  # The work of its attention.


class _TracedShape(NamedTuple):
    """Holds a shape's size, and the work of each program that runs for it."""

    size: _Size
    programs: list[TracedWork]


class Arithmetic:
    """Estimates the costs of programs from their traces. The runs of a sweep share the traces."""

    def __init__(self, target: Target):
        self._target = target
        self._traced: dict[Hashable, list[_TracedShape]] = collections.defaultdict(list)

    def costs(
        self, work: MicroBatchWork, architecture: Hashable = None
    ) -> dict[Shape, ProgramCost]:
        """Returns the cost of one micro-batch, for each shape in `work`.

        Args:
            work: The training step, or the scoring of some examples.
            architecture: A key that is equal for work whose programs differ only in their sizes. A
                packed shape is not traced if an earlier trace with this key can be scaled to it.
        """
        engine = work.engine
        rates = self._target.rates(engine)
        costs = {}
        newly_traced = []
        for shape in work.launches:
            size = _size_of(engine, shape)
            encoders = tuple(pack.encoder for pack in shape.packs)
            key = (architecture, engine.needs_remat(shape), shape.group, encoders or shape)
            if self._traced[key]:
                traced = min(self._traced[key], key=lambda other: _distance(size, other.size))
            else:
                traced = _TracedShape(size, _trace(work, shape))
                newly_traced.append((key, traced))
            parts = [_cost_of(part, size, traced.size, rates) for part in traced.programs]
            link_seconds = _link_seconds(work, rates) if rates else 0.0
            cost = functools.reduce(ProgramCost.then, parts)
            costs[shape] = cost._replace(link_seconds=link_seconds)
        for key, traced in newly_traced:
            self._traced[key].append(traced)
        return costs

    def update_cost(self, work: MicroBatchWork, optimizer: OptimizerSettings) -> ProgramCost:
        """Returns the cost of the optimiser's update, which is all memory traffic and launches."""
        trainable = work.parameters.trainable
        size = programs.bytes_on_device(trainable, work.engine.mesh)
        arrays = len(jax.tree.leaves(trainable))
        seconds = 0.0
        if rates := self._target.rates(work.engine):
            seconds = _traffic_seconds(
                UPDATE_PASSES * size, UPDATE_KERNELS_PER_ARRAY * arrays, rates
            )
        return ProgramCost(seconds, 0.0, size, COMPILE_SECONDS_PER_ARRAY * arrays)


def _trace(work: MicroBatchWork, shape: Shape) -> list[TracedWork]:
    """Traces what one device does for a micro-batch, as if it were alone with all the weights."""
    engine = work.engine
    kernel: Any = engine.attention
    if kernel != "plain":
        kernel = tracing.CountedAttention(_KERNEL_MULTIPLES[kernel])
    alone = work.with_engine(mesh=mesh.abstract_mesh(1), attention=kernel, scans=False)
    calls = alone.calls(shape._replace(rows=shape.rows // engine.mesh.size))
    jaxprs = [function.trace(*arguments).jaxpr.jaxpr for function, arguments in calls]
    return [tracing.traced_work(jaxpr) for jaxpr in jaxprs]


def _size_of(engine: Engine, shape: Shape) -> _Size:
    """Returns a shape's size, with each encoder's tokens weighted by that encoder's own size."""
    if not shape.packs:  # A padded shape is never scaled to another, so any size will do.
        return _Size(1, 1)
    specs = engine.model.module.backbone.packable
    added_tokens = {encoder.name: encoder.added for encoder in engine.cost_model.encoders}
    dense_work = 0
    attention_work = 0
    for pack in shape.packs:
        spec = specs[pack.encoder.removeprefix(ENCODER_PREFIX)]
        with_prompts = pack.longer(added_tokens[pack.encoder])
        pairs = sum(rows * length**2 for rows, length in with_prompts.blocks)
        channels = spec.depth * spec.width
        dense_work += with_prompts.tokens * channels * (4 * spec.width + 2 * spec.mlp_width)
        attention_work += pairs * channels
    return _Size(dense_work, attention_work)


def _distance(first: _Size, second: _Size) -> float:
    """Returns how far two sizes are apart, as the sum of the logarithms of their ratios."""
    return sum(abs(math.log(one / other)) for one, other in zip(first, second, strict=True))


def _cost_of(
    traced: TracedWork, size: _Size, traced_size: _Size, rates: Rates | None
) -> ProgramCost:
    """Returns the cost of a program that was traced at `traced_size`, when it runs at `size`.

    Without `rates`, as for a device with no published figures, its time is 0.
    """
    dense_scale = size.dense / traced_size.dense
    attention_scale = size.attention / traced_size.attention
    scale_of_kind = {
        tracing.DENSE: dense_scale,
        tracing.BATCHED: attention_scale,
        tracing.FUSED_ATTENTION: attention_scale,
    }
    products = []
    for product in traced.products:
        scale = scale_of_kind[product.kind]
        # A fused kernel never writes the attention weights, so its traffic goes by the tokens.
        traffic_scale = dense_scale if product.kind == tracing.FUSED_ATTENTION else scale
        products.append(
            product._replace(
                flops=scale * product.flops, memory_bytes=traffic_scale * product.memory_bytes
            )
        )

    seconds = 0.0
    if rates:
        other_bytes = sum(OTHER_TRAFFIC[kernel.kind] * kernel.memory_bytes for kernel in products)
        seconds = sum(map(rates.kernel_seconds, products))
        seconds += _traffic_seconds(other_bytes, OTHER_KERNELS_PER_PRODUCT * len(products), rates)
    memory_scale = _total_bytes(products) / _total_bytes(traced.products) if products else 1
    compile_seconds = sum(COMPILE_SECONDS_PER_PRODUCT[product.kind] for product in products)
    return ProgramCost(
        seconds=seconds,
        link_seconds=0.0,
        working_bytes=MEMORY_MARGIN * memory_scale * traced.peak_bytes + SCRATCH_BYTES,
        compile_seconds=COMPILE_SECONDS_PER_PROGRAM + compile_seconds,
    )


def _total_bytes(kernels: list[Kernel]) -> float:
    """Returns the memory traffic of these kernels together."""
    return sum(kernel.memory_bytes for kernel in kernels)


def _traffic_seconds(memory_bytes: float, kernels: float, rates: Rates) -> float:
    """Returns the time to launch a number of kernels that together move `memory_bytes`."""
    ideal = memory_bytes / rates.memory_bandwidth + kernels * roofline.LAUNCH_SECONDS
    return roofline.MEASURED_OVER_IDEAL * ideal


def _link_seconds(work: MicroBatchWork, rates: Rates) -> float:
    """Returns the time of exchanging a micro-batch's gradients, and the weights under FSDP."""
    all_weights = programs.bytes_of(work.parameters)
    weights_elsewhere = all_weights - programs.bytes_on_device(work.parameters, work.engine.mesh)
    gathering_seconds = weights_elsewhere / rates.link_bandwidth
    if not work.is_training:
        return gathering_seconds
    all_reduce_seconds = rates.link_seconds(2 * programs.bytes_of(work.parameters.trainable))
    return all_reduce_seconds + 2 * gathering_seconds  # The backward pass gathers them again.
