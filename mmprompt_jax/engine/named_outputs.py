"""Defines the forward passes of prediction, and finds the towers that need run only once a row.

A tower whose output depends on nothing but its own input can run as a program of its own. It is
then compiled once for each of its own shapes, whatever the other inputs and the head are, and runs
only on the rows that have its input. Explaining a row predicts it again without some of its inputs,
and takes the towers' earlier outputs in place of running them.

The passes intercept Flax's calls, so that a model and its methods need know nothing of them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.batching.collate import Batch, Collator
from data_pipelines.inputs import TOWERS
from mmprompt_jax.engine import dependencies, inputs
from mmprompt_jax.engine.model import Model
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Fusion, Network
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.models.towers import Towers, tower_name
from mmprompt_jax.pretrained.parts import Params

Outputs = dict[str, Any]
# Takes what `Network.__call__` takes. Its result is a pair, as that of every output function is.
ForwardFunction = Callable[[Network, Batch, Mode], tuple[Outputs, None]]


class ReusableTower(NamedTuple):
    """Describes a tower whose output depends on nothing but its own input."""

    width: int  # How many numbers its output has for one example.
    is_input_read: bool  # Whether the model also reads that input elsewhere, as a head may.
    are_weights_read: bool  # Whether it also reads the tower's weights elsewhere.


def function_for(model: Model, batch: Batch) -> ForwardFunction:
    """Returns the forward pass for a batch: one that reuses its "tower_outputs", if it has any."""
    return ReusingTowers(model) if "tower_outputs" in batch else all_outputs


def all_outputs(network: Network, batch: Batch, mode: Mode) -> tuple[Outputs, None]:
    """Returns the "logits", the "features" that the head reads, and "tower_outputs" by input.

    A tower's output is an array [B, S, D + 1] of its tokens, with their mask as the last channel.
    """
    outputs, _ = _outputs_with_tokens(network, batch, mode)
    for name, tokens in outputs["tower_outputs"].items():
        outputs["tower_outputs"][name] = _with_mask_as_channel(tokens)
    return outputs, None


@dataclasses.dataclass(frozen=True)
class OneTower:
    """Computes one of the "tower_outputs" of `all_outputs`, from a batch with only that input."""

    name: str

    def __call__(self, network: Network, batch: Batch, mode: Mode) -> tuple[Array, None]:
        context = network.context(batch, mode)
        network.backbone(context)
        return _with_mask_as_channel(_tower_outputs(network.backbone, context)[self.name]), None


def _with_mask_as_channel(tokens: Tokens) -> Float[Array, "B S D+1"]:
    """Returns tokens as one array, whose last channel is their mask."""
    return jnp.concatenate([tokens.states, tokens.mask[..., None]], axis=-1, dtype=jnp.float32)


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
    """Computes "logits" and "features" from a batch whose "tower_outputs" replace towers' work.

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
            outputs, _ = _outputs_with_tokens(network, batch, mode)
        return {name: outputs[name] for name in ("logits", "features")}, None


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
    if _has_untuned_towers(model):
        towers = _towers_of(model.module.backbone).by_input
        widths = {name: towers[name].width + 1 for name in _encoded_inputs(model.module.backbone)}
    else:
        widths = _widths_of_independent_towers(model, params, batch)
    # The tower of an input with a placeholder has another output where that input is absent.
    for modality in layout.modalities:
        if modality.placeholder_key:
            widths.pop(modality.name, None)
    if not widths:
        return {}
    batch["tower_outputs"] = {name: np.zeros((1, widths[name]), np.float32) for name in widths}
    _, read = _trace(model, ReusingTowers(model), params, batch)
    weights, entries = read["logits"]
    modules_read = {module for path in weights if path[0] == "backbone" for module in path}
    return {
        entry.name: ReusableTower(
            widths[entry.name], ("inputs", entry.name) in entries, tower_name(entry) in modules_read
        )
        for entry in _towers_of(model.module.backbone).inputs
        if entry.name in widths
    }


def _has_untuned_towers(model: Model) -> bool:
    """Returns whether each tower is known to read only its input, which saves tracing them all."""
    backbone = model.module.backbone
    is_tuned = any(type(method).tune is not Method.tune for method in model.methods.values())
    return type(backbone) is Towers and backbone.are_ours and not is_tuned


def _widths_of_independent_towers(model: Model, params: Params, batch: Batch) -> dict[str, int]:
    """Returns the size of a row's output, by input, for the towers that read only their input."""
    shapes, read = _trace(model, _outputs_with_tokens, params, batch)
    return {
        name: tokens.states.size + tokens.mask.size
        for name, tokens in shapes["tower_outputs"].items()
        # The mask may also say that the input is absent, which `_reused` says again.
        if read["tower_outputs"][name].states.entries == {("inputs", name)}
    }


def encoder_names(model: Model) -> set[str]:
    """Returns the names of all the model's encoders, be they towers or a language model."""
    backbone = model.module.backbone
    return {*backbone.encoders, *_encoded_inputs(backbone)}


def _trace(
    model: Model, function: ForwardFunction, params: Params, batch: Batch
) -> tuple[Outputs, Outputs]:
    """Returns the shape of each of a function's outputs, and the `ArgumentsRead` of each."""

    def outputs_of(params: Params, batch: Batch) -> Outputs:
        outputs: Any = model.module.apply({"params": params}, batch, Mode(), method=function)[0]
        return outputs

    program, shapes = jax.make_jaxpr(outputs_of, return_shape=True)(params, batch)
    read_by_output = [
        dependencies.arguments_read(program.jaxpr, params, batch, is_kept)
        for is_kept in np.eye(len(program.jaxpr.outvars), dtype=bool).tolist()
    ]
    return shapes, jax.tree.unflatten(jax.tree.structure(shapes), read_by_output)
