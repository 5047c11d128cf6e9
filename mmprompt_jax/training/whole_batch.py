"""Lets a method's loss compare all the examples of a step, though they come in micro-batches.

A first pass without gradients collects what every micro-batch gives to `Context.compare`. In the
pass with gradients, each micro-batch then puts its own rows in the place of their copies. The
gradients of the micro-batches so add up to that of the whole batch.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from data_pipelines.batching.batches import MicroBatch
from mmprompt_jax.engine import compiling
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.models.context import Batch
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Network
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import mesh


def is_needed(engine: Engine) -> bool:
    """Returns whether any of the model's methods has a `batch_loss`."""
    methods = engine.model.methods.values()
    return any(type(method).batch_loss is not Method.batch_loss for method in methods)


def attach(
    engine: Engine,
    params: Params,
    micro_batches: Iterable[tuple[MicroBatch, dict[str, Array]]],
    batch_size: int,
) -> list[tuple[MicroBatch, dict[str, Array]]]:
    """Collects what the methods compare in a step, and returns its micro-batches with that added.

    Each gains "whole", the compared rows of the whole step, and "slot", which says where among
    those its own rows are.
    """
    micro_batches = list(micro_batches)
    parts = []
    slots_of_each = []
    start = 0
    for plan, batch in micro_batches:
        part, slots = gather(params, batch, start, engine, batch_size)
        parts.append(part)
        slots_of_each.append(slots)
        start += len(plan.positions)
    whole = functools.reduce(_add, parts)
    return [
        (plan, batch | {"whole": whole, "slot": slots})
        for (plan, batch), slots in zip(micro_batches, slots_of_each, strict=True)
    ]


@compiling.jit(static=["batch_size"])
def gather(
    params: Params, batch: dict[str, Array], start: int, engine: Engine, batch_size: int
) -> tuple[PyTree, Int[Array, "B"]]:
    """Computes what the methods compare for one micro-batch, laid out as rows of the whole step.

    Returns:
        Arrays [batch_size, ...] that have this micro-batch's examples from row `start` on and
        zeros elsewhere, and the row that each example went to. Padding goes beyond the end.
    """
    is_real = batch["weight"] > 0
    slots = jnp.where(is_real, start + jnp.cumsum(is_real) - 1, batch_size)

    def scatter(values: Array) -> Array:
        zeros = jnp.zeros((batch_size, *values.shape[1:]), values.dtype)
        return zeros.at[slots].set(values, mode="drop")

    compared = {"rows": engine.apply(params, batch, method=_compared_rows), "real": is_real}
    return mesh.replicate((jax.tree.map(scatter, compared), slots), engine.mesh)


@jax.jit
def _add(first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, first, second)


def _compared_rows(network: Network, batch: Batch, mode: Mode) -> list[PyTree]:
    """Runs the network, and returns only what its methods gave to `Context.compare`.

    The compiler drops the part of the forward pass that comes after them.
    """
    return network.run(batch, mode).context.compared
