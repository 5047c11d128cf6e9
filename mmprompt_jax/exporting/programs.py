"""Turns a run's model into StableHLO programs, and the weights that they read."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from flax import traverse_util
from jax import export as jax_export
from jax.interpreters import partial_eval
from jaxtyping import Array

from data_pipelines.batching.collate import Batch
from mmprompt_jax.engine import portable
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.named_outputs import Outputs
from mmprompt_jax.engine.portable import CONSULTED, Weights
from mmprompt_jax.models.method import MEMORY
from mmprompt_jax.pretrained.parts import Params

PLATFORMS = ("cpu", "cuda", "tpu")


def final_weights(model: Model, params: Params, batch: Batch) -> tuple[Weights, Weights]:
    """Merges what can be merged, and finds the weights that prediction then no longer reads.

    Args:
        model: The run's model.
        params: All its parameters, frozen and trained.
        batch: Any micro-batch, to trace the model with.

    Returns:
        The arrays to store, and the shapes and dtypes of the weights that are left out.
    """
    if encoder := portable.auxiliary_encoder(model):
        params = params | {CONSULTED: encoder.weights}
    weights = traverse_util.flatten_dict(params, sep="/")

    def merge(weights: Weights) -> Weights:
        _, merged_kernels = portable.apply(model, weights, batch)
        return merged_kernels

    has_merging = any(method.merges for method in model.methods.values())
    if has_merging:
        weights |= jax.jit(merge)(weights)

    # Merging can make any weight redundant. Otherwise only a method's memory has parts that are
    # for training alone.
    candidates = [path for path in weights if has_merging or f"/{MEMORY}/" in path]
    unused = {}
    if candidates:
        is_read = _which_are_read(model, weights, batch)
        unused = {path: jax.typeof(weights.pop(path)) for path in candidates if not is_read[path]}
    return {path: np.asarray(weight, order="C") for path, weight in weights.items()}, unused


def _which_are_read(model: Model, weights: Weights, batch: Batch) -> dict[str, bool]:
    """Returns for each weight whether the model's outputs depend on it."""

    def outputs_of(weights: Weights) -> Outputs:
        outputs, _ = portable.apply(model, weights, batch)
        return outputs

    jaxpr = jax.make_jaxpr(outputs_of)(weights).jaxpr
    _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return jax.tree.unflatten(jax.tree.structure(weights), is_read)


def program(
    model: Model, weights: Weights, unused: Weights, batch: Batch, tower: str | None
) -> bytes:
    """Returns the serialized forward pass, which takes the weights and a batch of any size.

    Args:
        model: The run's model.
        weights: The stored arrays, from `final_weights`.
        unused: The shapes of the weights that `final_weights` left out.
        batch: A micro-batch whose rows have the shapes that the program will take.
        tower: The input whose tower is all that the program runs, if any.
    """

    (any_rows,) = jax_export.symbolic_shape("rows")

    def with_any_rows(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((any_rows, *array.shape[1:]), array.dtype)

    weight_shapes = {
        path: jax.ShapeDtypeStruct(weight.shape, weight.dtype) for path, weight in weights.items()
    }
    batch_shapes = jax.tree.map(with_any_rows, batch)
    with _without_source_paths():
        forward = portable.forward_pass(model, unused, tower=tower)
        export = jax_export.export(jax.jit(forward), platforms=PLATFORMS)
        return bytes(export(weight_shapes, batch_shapes).serialize())


@contextlib.contextmanager
def _without_source_paths() -> Iterator[None]:
    """Keeps JAX from recording, in a program, the Python file behind each of its operations."""
    option = "jax_traceback_in_locations_limit"
    previous_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, previous_limit)
