"""Runs the pretrained backbone over examples, while a method records what it sees there."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int, PyTree

from data_pipelines.dataset import Split
from mmprompt_jax.engine import inference
from mmprompt_jax.engine.engine import Engine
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
    cache: inference.Cache | None = None,
    output_fn: inference.OutputFunction | None = None,
) -> PyTree:
    """Runs the backbone with `observer` as its only method, on some examples of a split.

    Returns:
        The arrays that the observer's hooks left in `context.shared["seen"]`, with one row for
        each of the positions. An `output_fn` returns other arrays in their place.
    """
    module = engine.model.module.clone(methods=(Child("observer", observer),))
    engine = dataclasses.replace(engine, model=dataclasses.replace(engine.model, module=module))
    output_fn = output_fn or _observations
    return inference.infer(
        engine, params, split, cases, positions=positions, output_fn=output_fn, cache=cache
    )


def _observations(network: Network, batch: Batch, mode: Mode) -> tuple[Any]:
    """Runs the backbone without the head, and returns what the observer has recorded."""
    context = network.context(batch, mode)
    network.backbone(context)
    return (context.shared["seen"],)
