"""A pass of the pretrained backbone over examples, in which a method notes what it sees."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from data_pipelines.batching import shaping
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.dataset import Split
from mmprompt_jax.assembly.engine import Engine
from mmprompt_jax.evaluation.forward import Scorer, forward
from mmprompt_jax.models.context import Batch
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Child, Network
from mmprompt_jax.pretrained.parts import Params


def observe(
    engine: Engine,
    params: Params,
    observer: Method,
    split: Split,
    positions: Int[np.ndarray, "n"],
    cases: Int[np.ndarray, "n"],
) -> PyTree:
    """Returns, for each position, the arrays that `observer` left in `context.shared["seen"]`."""
    module = engine.model.module.clone(methods=(Child("observer", observer),))
    engine = dataclasses.replace(engine, model=dataclasses.replace(engine.model, module=module))
    sizes = engine.model.layout.sizes(split.index.take(positions), cases)
    planned = shaping.plan(sizes, Scorer.for_splits(engine, [split]).shapes, engine.budget)
    micro_batches = [MicroBatch(shape, positions[own], cases[own]) for shape, own in planned]
    tables = None
    for (_, own), (_, batch) in zip(
        planned, engine.load(split, lambda: micro_batches), strict=True
    ):
        seen = jax.device_get(forward(params, batch, engine, _seen))
        if tables is None:
            tables = jax.tree.map(lambda x: np.zeros((len(cases), *x.shape[1:]), x.dtype), seen)
        for table, rows in zip(jax.tree.leaves(tables), jax.tree.leaves(seen), strict=True):
            table[own] = rows[: len(own)]
    return tables


def _seen(network: Network, batch: Batch, mode: Mode) -> tuple[Any]:
    context = network.context(batch, mode)
    network.backbone(context)
    return (context.shared["seen"],)
