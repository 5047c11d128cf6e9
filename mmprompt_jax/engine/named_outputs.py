"""Defines the forward passes of prediction, and finds the towers that need run only once a row.

Explaining a row predicts it again without some of its inputs. A tower whose output depends on
nothing but its own input gives the same each time. So the first pass returns the towers' outputs,
and the later passes take those in place of running the towers.

Both work by intercepting Flax's calls, so that a model and its methods need know nothing of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.interpreters import partial_eval
from jaxtyping import Array, Float, PyTree

from data_pipelines.batching.collate import Batch, Collator
from data_pipelines.inputs import TOWERS
from mmprompt_jax.engine import inputs
from mmprompt_jax.engine.model import Model
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Fusion, Network
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.models.towers import Towers
from mmprompt_jax.pretrained.parts import Params

Outputs = dict[str, Any]
# Takes what `Network.__call__` takes. Its result is a pair, as that of every output function is.
ForwardFunction = Callable[[Network, Batch, Mode], tuple[Outputs, None]]
Entry = tuple[str, ...]  # A part of a batch, such as ("case",) or ("inputs", "image").


class ReusableTower(NamedTuple):
    """Describes a tower whose output depends on nothing but its own input."""

    width: int  # How many numbers its output has for one example.
    is_input_read: bool  # Whether the model also reads that input elsewhere, as a head may.


def function_for(model: Model, batch: Batch) -> ForwardFunction:
    """Returns the forward pass for a batch: one that reuses its "tower_outputs", if it has any."""
    return ReusingTowers(model) if "tower_outputs" in batch else all_outputs


def all_outputs(network: Network, batch: Batch, mode: Mode) -> tuple[Outputs, None]:
    """Returns the "logits", the "features" that the head reads, and "tower_outputs" by input.

    A tower's output is an array [B, S, D + 1] of its tokens, with their mask as the last channel.
    """
    outputs, _ = _outputs_with_tokens(network, batch, mode)
    for name, tokens in outputs["tower_outputs"].items():
        channels = [tokens.states, tokens.mask[..., None]]
        outputs["tower_outputs"][name] = jnp.concatenate(channels, axis=-1, dtype=jnp.float32)
    return outputs, None


def _outputs_with_tokens(network: Network, batch: Batch, mode: Mode) -> tuple[Outputs, None]:
    """Returns what `all_outputs` does, but with each tower's output as `Tokens`."""
    outputs: Outputs = {}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
        """Runs a Flax method, and keeps what the backbone and its towers have computed."""
        result = method(*args, **kwargs)
        if isinstance(call.module, Fusion) and call.method_name == "__call__":
            outputs["features"] = result
            outputs["tower_outputs"] = _tower_outputs(call.module, *args)
        return result

    with nn.intercept_methods(record):
        outputs["logits"] = network(batch, mode).logits
    return outputs, None


@dataclasses.dataclass(frozen=True)
class ReusingTowers:
    """Computes "logits" from a batch whose "tower_outputs" take the place of those towers' work.

    They are some of those of `all_outputs`, for the same rows with as many inputs or more. The
    batch may leave out an input whose tower is replaced, if nothing else reads that input.
    """

    model: Model

    def __call__(self, network: Network, batch: Batch, mode: Mode) -> tuple[Outputs, None]:
        batch = dict(batch)
        tower_outputs = batch.pop("tower_outputs")
        # A backbone takes an input that the batch leaves out for absent, so padding stands in.
        padding = self.model.blank_batch(len(batch["case"]), length=3)["inputs"]
        stand_ins = {name: jax.tree.map(jnp.zeros_like, padding[name]) for name in tower_outputs}
        batch["inputs"] = stand_ins | batch["inputs"]

        def replace(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
            """Runs a Flax method, and swaps the functions that would run the replaced towers."""
            result = method(*args, **kwargs)
            if isinstance(call.module, Towers) and call.method_name == "bound":
                for name, output in tower_outputs.items():
                    result[name] = functools.partial(
                        _reused, call.module, name, output, result[name]
                    )
            return result

        with nn.intercept_methods(replace):
            return {"logits": network(batch, mode).logits}, None


def _towers_of(backbone: Fusion) -> Towers:
    """Returns the part of a backbone that encodes inputs apart. That of ViLT is empty."""
    towers = backbone.towers if isinstance(backbone, LanguageModel) else backbone
    return towers if isinstance(towers, Towers) else Towers(parent=None)


def _encoded_inputs(backbone: Fusion) -> list[str]:
    """Returns the inputs whose towers are worth reusing: all but tables and features."""
    return [entry.name for entry in _towers_of(backbone).inputs if entry.kind in TOWERS]


def _tower_outputs(backbone: Fusion, context: Context) -> dict[str, Tokens]:
    """Returns what the backbone has taken from each tower, before any method's `fuse`."""
    outputs = {}
    for name in _encoded_inputs(backbone):
        tokens = context.tokens[name]  # A language model reads these frames.
        if isinstance(backbone, Towers):
            unscaled = context.unscaled.get(name, jnp.zeros_like(tokens.states[:, 0]))
            tokens = Tokens.of(unscaled[:, None])
        outputs[name] = tokens
    return outputs


def _reused(
    towers: Towers,
    name: str,
    output: Float[Array, "B width"],
    encode: Callable[[Context], Tokens],
    context: Context,
) -> Tokens:
    """Returns a tower's earlier output as tokens, which are masked in the rows that hide it."""
    # A method or a user's tower may leave something in the context while the tower is traced.
    if not towers.are_ours or any(method.sees_encoders for method in context.methods):
        encode(context)  # The compiler drops whatever of this is not read.
    # In multiple choice, the model has a row for each candidate answer of an example.
    output = output.reshape(len(context.case), -1, towers.by_input[name].width + 1)
    return Tokens(output[..., :-1], (output[..., -1] > 0) & context.has(name)[:, None])


def reusable_towers(model: Model, params: Params) -> dict[str, ReusableTower]:
    """Returns the towers that need not run again when other inputs are hidden, by their inputs.

    The traced program shows what a tower's output depends on. With LoRA that is only its input,
    while missing-aware prompts make it depend on the case too, so that it cannot be reused.
    """
    layout = model.layout
    has_known_layout = isinstance(layout, Collator) and inputs.is_ours(layout)
    if not (has_known_layout and _encoded_inputs(model.module.backbone)):
        return {}
    batch = model.blank_batch(rows=1, length=3) | {"item": np.zeros(1, np.uint32)}
    shapes, entries = _entries_read(model, _outputs_with_tokens, params, batch)
    # The tower of an input with a placeholder has another output where that input is absent.
    with_placeholder = {modality.name for modality in layout.modalities if modality.placeholder_key}
    widths = {}
    for name, tokens in shapes["tower_outputs"].items():
        # The mask may also say that the input is absent, which `_reused` says again.
        reads_only_its_input = entries["tower_outputs"][name].states == {("inputs", name)}
        if reads_only_its_input and name not in with_placeholder:
            widths[name] = tokens.states.size + tokens.mask.size
    if not widths:
        return {}
    batch["tower_outputs"] = {name: np.zeros((1, widths[name]), np.float32) for name in widths}
    _, entries = _entries_read(model, ReusingTowers(model), params, batch)
    entries_read = entries["logits"]
    return {name: ReusableTower(widths[name], ("inputs", name) in entries_read) for name in widths}


def encoder_names(model: Model) -> set[str]:
    """Returns the names of all the model's encoders, be they towers or a language model."""
    backbone = model.module.backbone
    return {*backbone.encoders, *_encoded_inputs(backbone)}


def _entries_read(
    model: Model, function: ForwardFunction, params: Params, batch: Batch
) -> tuple[Outputs, Outputs]:
    """Returns the shape of each of a function's outputs, and the set of `Entry` that each reads."""

    def outputs_of(params: Params, batch: Batch) -> Outputs:
        outputs: Any = model.module.apply({"params": params}, batch, Mode(), method=function)[0]
        return outputs

    program, shapes = jax.make_jaxpr(outputs_of, return_shape=True)(params, batch)
    entries_by_output = []
    for is_kept in np.eye(len(program.jaxpr.outvars), dtype=bool).tolist():
        _, flags = partial_eval.dce_jaxpr(program.jaxpr, is_kept)
        _, is_read = jax.tree.unflatten(jax.tree.structure((params, batch)), flags)
        entries_by_output.append(_flagged_entries(is_read))
    return shapes, jax.tree.unflatten(jax.tree.structure(shapes), entries_by_output)


def _flagged_entries(flags: Mapping[str, PyTree]) -> set[Entry]:
    """Returns the entries of a batch in which any array is flagged."""
    entries: dict[Entry, PyTree] = {(key,): tree for key, tree in flags.items() if key != "inputs"}
    entries |= {("inputs", name): tree for name, tree in flags["inputs"].items()}
    return {entry for entry, tree in entries.items() if any(jax.tree.leaves(tree))}
