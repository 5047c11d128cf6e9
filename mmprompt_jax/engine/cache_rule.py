"""Decides which activations of a model can be cached.

A cached activation is always one of the pretrained backbone, computed without any method. The
rule takes each encoder's output, or else the input of its first adapted layer:

- A layer is adapted if a method's `tune` returns a `Tuning` for it, or if a weight of it trains.
- ViLT's joint encoder comes after the methods' `fuse`, so such a hook adapts its first layer.
- Nothing is cached where the backbone trains, or where a method has changed the layout's code.

A user's tower may do anything, so the choice is then checked on the backbone's traced program. That
may read only frozen weights and the encoder's own input, and must be the same in training as in
scoring, which rules out dropout.
"""

import dataclasses
import hashlib
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from data_pipelines import missing
from data_pipelines.batching.collate import Batch, Collator, collate_batch
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.engine import inputs
from mmprompt_jax.engine.dependencies import arguments_read
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.inference import OutputFunction
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.optimizer import group_of
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Network
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.models.towers import Towers
from mmprompt_jax.models.vilt import Vilt
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import mesh

JOINT = "joint"  # ViLT's one encoder, which reads all the modalities.
TRACED_LENGTH = 4096  # Past every limit on an input's length, so that a program shows them all.


@dataclasses.dataclass(frozen=True)
class Activation:
    """Describes a value in the backbone that depends only on frozen weights and an example."""

    encoder: str
    layer: int | None  # The layer whose input it is, or None for the encoder's output.
    bit: int | None  # The number of its one modality. With None it depends on all, and on the case.
    program: str  # A digest of the operations that compute it, whatever its input is called.
    weights: tuple[Path, ...]  # The parameters that those operations read.
    is_pooled: bool  # Whether it is one vector for each example, and not `Tokens`.
    # An example's parts (frames or windows of sound), tokens and channels. For a layer's input the
    # first two vary with the example, and these are the greatest.
    shape: tuple[int, int, int]
    dtype: Any

    @property
    def name(self) -> str:
        """The name under which `Context` knows it."""
        return _name_of(self.encoder, self.layer)


def cacheable_activations(
    engine: Engine, params: Params, training: bool, allow_layers: bool
) -> list[Activation]:
    """Returns, for each encoder that has one, the latest activation that training cannot change.

    That is the encoder's output, or else the input of its first adapted layer.

    Args:
        engine: The model with its methods.
        params: All of its parameters, or only their shapes.
        training: Whether the activations are for training steps, which may have dropout.
        allow_layers: Whether to take a layer's input where the encoder's output will not do.
    """
    model = engine.model
    has_known_layout = isinstance(model.layout, Collator) and inputs.is_ours(model.layout)
    if model.trains_backbone or not has_known_layout:
        return []
    encoders = _pretrained_encoders(model)
    if not encoders:
        return []
    tuned_layers = _first_tuned_layers(engine, params, training)
    has_fuse_hook = any(type(method).fuse is not Method.fuse for method in model.methods.values())
    if has_fuse_hook and isinstance(model.module.backbone, Vilt):
        tuned_layers[JOINT] = 0

    def activation_before(encoder: str, layer: int | None) -> Activation | None:
        if layer == 0 or (layer is not None and not allow_layers):
            return None
        return _checked_activation(engine, params, encoder, layer, training)

    def trained_weights(activation: Activation) -> list[Path]:
        return [path for path in activation.weights if group_of(model, path) != "frozen"]

    chosen = []
    for encoder, depth in sorted(encoders.items()):
        activation = activation_before(encoder, tuned_layers.get(encoder))
        if activation and (trained := trained_weights(activation)):
            activation = activation_before(encoder, _first_layer_of(trained, depth))
        if activation and not trained_weights(activation):
            chosen.append(activation)
    return chosen


def backbone_alone(engine: Engine, bit: int | None) -> Engine:
    """Returns an engine without methods, which skips the towers of other modalities than `bit`."""
    layout = engine.model.layout
    if bit is not None:
        # A modality with a placeholder is encoded even where it is absent.
        skippable = [
            number for number, kind in enumerate(layout.modalities) if not kind.placeholder_key
        ]
        layout = dataclasses.replace(layout, skipped=sum(1 << number for number in skippable))
    module = engine.model.module.clone(methods=())
    model = dataclasses.replace(engine.model, module=module, layout=layout)
    return dataclasses.replace(engine, model=model)


@dataclasses.dataclass(frozen=True)
class ReadActivation:
    """An output function that returns the backbone's activation of this name.

    The result is a list with one value for each time that the forward pass reached it.
    """

    name: str

    def __call__(self, network: Network, batch: Batch, mode: Mode) -> list[Any]:
        recorded: list[Any] = []
        context = network.context(batch, mode)
        network.backbone(
            dataclasses.replace(context, activation_to_record=self.name, recorded=recorded)
        )
        return recorded


def parts_and_tokens(
    engine: Engine, params: Params, activation: Activation, length: int
) -> tuple[int, int]:
    """Returns the parts and the tokens of a layer's input for one example, at this length.

    A part is a frame of a video or a window of a sound. Any other input has one.
    """
    traced, _ = _trace_backbone(engine, params, activation.name, activation.bit, length)
    (tokens,) = traced.out_info
    return tokens.mask.shape


def modalities_read(
    engine: Engine, params: Params, output_fn: OutputFunction, training: bool
) -> set[str]:
    """Returns the modalities whose arrays an output function depends on.

    A method or a head may read an encoder's input even when the encoder's output is cached.
    """
    batch = _blank_batch(engine.model, Shape(0, 1, TRACED_LENGTH), training)
    traced = _trace(on_one_device(engine), params, batch, output_fn)
    _, entries = arguments_read(traced.jaxpr.jaxpr, params, batch)
    return {name for name in engine.model.modalities if ("inputs", name) in entries}


def on_one_device(engine: Engine) -> Engine:
    """Returns the engine on one local device, with plain attention and no scan over layers.

    A batch may then have any number of rows, and a program is the same whatever the run's mesh.
    """
    one_device = mesh.make_mesh(devices=jax.local_devices()[:1])
    return dataclasses.replace(engine, mesh=one_device, attention="plain", scans=False)


def _pretrained_encoders(model: Model) -> dict[str, int]:
    """Returns the encoders that might be cached, each with its number of tunable layers."""
    backbone: Any = model.module.backbone
    if isinstance(backbone, LanguageModel):  # Its own LayerNorms train, so only towers are left.
        backbone = backbone.towers or Towers()
    if not isinstance(backbone, Towers):
        return {JOINT: backbone.encoders[JOINT].depth}
    # An input with a placeholder has an activation where it is absent too, but no digest for it.
    with_placeholder = {kind.name for kind in model.layout.modalities if kind.placeholder_key}
    return {
        name: tower.layers.depth if tower.layers else 0
        for name, tower in backbone.by_input.items()
        if tower.pretrained and name not in with_placeholder
    }


def _first_tuned_layers(engine: Engine, params: Params, training: bool) -> dict[str, int]:
    """Returns, for each encoder that methods tune, the first layer that any of them tunes."""
    if all(type(method).tune is Method.tune for method in engine.model.methods.values()):
        return {}
    first_layers: dict[str, int] = {}

    def run_backbone(network: Network, batch: Batch, mode: Mode) -> None:
        context = network.context(batch, mode)
        network.backbone(context)
        first_layers.update(context.first_tuned_layers)

    batch = _blank_batch(engine.model, Shape(0, 1, TRACED_LENGTH), training)
    _trace(on_one_device(engine), params, batch, run_backbone)
    return first_layers


def _first_layer_of(weights: Sequence[Path], depth: int) -> int:
    """Returns the first layer that holds one of these weights.

    A weight outside the layers, such as a final projection, counts as part of the last one. If it
    really comes before them, the caller's check of the weights finds that out.
    """
    matches = [re.fullmatch(r"layer_(\d+)", key) for path in weights for key in path]
    return min([max(depth - 1, 0), *(int(match[1]) for match in matches if match)])


def _checked_activation(
    engine: Engine, params: Params, encoder: str, layer: int | None, training: bool
) -> Activation | None:
    """Describes an activation of the backbone, or returns None if it is not fit to be cached.

    Whether its weights are frozen depends on the methods, and is left to the caller.
    """
    modalities = engine.model.modalities
    bit = modalities.index(encoder) if encoder in modalities else None
    name = _name_of(encoder, layer)
    # A user's tower may have this layer inside a scan, from which its input cannot be taken. JAX
    # then either refuses the escaped value, or makes it one more argument of the program.
    try:
        traced, batch = _trace_backbone(engine, params, name, bit, TRACED_LENGTH)
    except jax.errors.UnexpectedTracerError:
        return None
    if len(traced.jaxpr.in_avals) > len(jax.tree.leaves((_backbone_params(params), batch))):
        return None
    if len(traced.out_info) != 1:  # A user's tower never reaches this layer, or does so twice.
        return None
    weights, entries = arguments_read(traced.jaxpr.jaxpr, _backbone_params(params), batch)
    # Without weights there is no work to save.
    if not weights or (bit is not None and entries != {("inputs", encoder)}):
        return None
    program = _program_digest(traced)
    if training:
        in_training, _ = _trace_backbone(engine, params, name, bit, TRACED_LENGTH, training=True)
        if _program_digest(in_training) != program:
            return None
    (value,) = traced.out_info
    states = value.states if isinstance(value, Tokens) else value
    return Activation(
        encoder=encoder,
        layer=layer,
        bit=bit,
        program=program,
        weights=weights,
        is_pooled=not isinstance(value, Tokens),
        shape=(states.shape[0], math.prod(states.shape[1:-1]), states.shape[-1]),
        dtype=states.dtype,
    )


def _trace_backbone(
    engine: Engine, params: Params, name: str, bit: int | None, length: int, training: bool = False
) -> tuple[jax.stages.Traced, Batch]:
    """Traces the backbone's program for one example's activation, and returns its batch too."""
    engine = on_one_device(backbone_alone(engine, bit))
    model = engine.model
    case = missing.COMPLETE if bit is None else missing.case_with_only(bit, model.modalities)
    group = case & model.layout.skipped
    batch = _blank_batch(model, Shape(group, 1, length), training)
    return _trace(engine, _backbone_params(params), batch, ReadActivation(name)), batch


def _trace(
    engine: Engine, params: Params, batch: Batch, output_fn: OutputFunction
) -> jax.stages.Traced:
    """Traces an output function from the shapes of its arguments. JAX remembers the result."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (params, batch))
    return _apply.trace(*shapes, engine, output_fn)


@jax.jit(static_argnames=("engine", "output_fn"))
def _apply(params: Params, batch: Batch, engine: Engine, output_fn: OutputFunction) -> PyTree:
    """Returns all the results of an output function. It is only traced, and never run."""
    return engine.apply(params, batch, method=output_fn)


def _program_digest(traced: jax.stages.Traced) -> str:
    """Returns a digest of a program's StableHLO, which has its constants and no unused part."""
    # Newer versions of JAX would pass large constants as arguments, which the text does not show.
    option = "jax_embedded_constants_max_bytes"
    usual_limit = jax.config.values[option]
    jax.config.update(option, sys.maxsize)
    try:
        return hashlib.sha256(traced.lower().as_text().encode()).hexdigest()
    finally:
        jax.config.update(option, usual_limit)


def _blank_batch(model: Model, shape: Shape, training: bool) -> Batch:
    """Returns a micro-batch of padding, with all the keys that a real one has."""
    rows = shape.rows
    batch = collate_batch(model.layout, [{}] * rows, {}, shape)
    batch["case"] = np.zeros(rows, np.int32)
    batch["item"] = np.zeros(rows, np.uint32)
    if training:
        batch |= model.blank_training_entries(rows)
    return batch


def _backbone_params(params: Params) -> Params:
    return {"backbone": params["backbone"]}


def _name_of(encoder: str, layer: int | None) -> str:
    """Returns the name in `Context` of an encoder's output, or of one layer's input."""
    return encoder if layer is None else f"{encoder}/{layer}"
