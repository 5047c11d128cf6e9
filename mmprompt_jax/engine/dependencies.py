"""Finds the weights and the parts of a batch that the outputs of a traced program depend on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from data_pipelines.batching.collate import Batch
from mmprompt_jax.models.method import Path
from mmprompt_jax.pretrained.parts import Params


class ArgumentsRead(NamedTuple):
    """Holds the paths of what some outputs of a program depend on."""

    weights: tuple[Path, ...]
    entries: set[Path]  # Of the batch, such as ("case",) or ("inputs", "image").


def arguments_read(
    program: Jaxpr, params: Params, batch: Batch, kept_outputs: Sequence[bool] | None = None
) -> ArgumentsRead:
    """Returns what is still read once all that does not lead to the kept outputs is dropped.

    Args:
        program: The trace of a function of `(params, batch)`.
        params: Its parameters, or their shapes.
        batch: Its batch, or the shapes of that.
        kept_outputs: A flag for each of its flattened outputs. By default all are kept.
    """
    _, flags = partial_eval.dce_jaxpr(program, kept_outputs or [True] * len(program.outvars))
    params_read, batch_read = jax.tree.unflatten(jax.tree.structure((params, batch)), flags)
    weights = tuple(
        tuple(step.key for step in path)
        for path, is_read in jax.tree.leaves_with_path(params_read)
        if is_read
    )
    entries: dict[Path, Any] = {
        ("inputs", name): is_read for name, is_read in batch_read.pop("inputs").items()
    }
    entries |= {(key,): is_read for key, is_read in batch_read.items()}
    entries_read = {path for path, is_read in entries.items() if any(jax.tree.leaves(is_read))}
    return ArgumentsRead(weights, entries_read)
