"""Traces a model once for any number of rows and any lengths, with each tower under a condition."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax import export as jax_export
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval
from jaxtyping import Array, Float

from data_pipelines.batching.collate import Batch
from mmprompt_jax.engine import portable
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.portable import Weights
from mmprompt_jax.exporting.onnx import rewording
from mmprompt_jax.models.attention import Keys, Lengths, Queries
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.prediction.export_format import TOWER_OUTPUTS

# Arrays, or just their shapes, by their paths in a nested dict, joined with "/".
Named = dict[str, Any]
# Takes the weights and a batch in one dict, and returns the outputs of the given names.
Forward = Callable[[Named, Sequence[str]], Named]


def symbolic_batch(short: Batch, longest: Batch) -> Named:
    """Returns a batch's shapes, with a symbol for the rows and for each axis whose size varies.

    Args:
        short: A batch that is padded to a small length.
        longest: One that is padded to the greatest.
    """
    short_arrays = traverse_util.flatten_dict(short, sep="/")
    long_arrays = traverse_util.flatten_dict(longest, sep="/")
    shapes = {}
    bounds: list[str] = []
    for name, array in long_arrays.items():
        sizes = ["rows"]
        for small, greatest in zip(short_arrays[name].shape[1:], array.shape[1:], strict=True):
            if small == greatest:
                sizes.append(str(greatest))
            else:
                sizes.append(f"length_{len(bounds) + 1}")
                bounds.append(f"{sizes[-1]} <= {greatest}")
        shapes[name] = ",".join(sizes)
    scope = jax_export.SymbolicScope(bounds)
    return {
        name: jax.ShapeDtypeStruct(
            jax_export.symbolic_shape(shape, scope=scope), long_arrays[name].dtype
        )
        for name, shape in shapes.items()
    }


@dataclasses.dataclass(frozen=True)
class Program:
    """Holds a traced forward pass, whose weights, inputs and outputs all go by name."""

    jaxpr: core.ClosedJaxpr
    arguments: Named  # The shapes of the weights and of the batch, in the jaxpr's order.
    outputs: Named  # Likewise.

    @classmethod
    def trace(cls, model: Model, weights: Weights, unused: Weights, batch: Named) -> "Program":
        """Traces `portable.forward_pass` on a symbolic batch, which may have towers' outputs."""
        mode: Any = Mode(attention=_attention)  # type: ignore[arg-type]
        forward = portable.forward_pass(model, unused, mode)
        arguments = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in weights.items()}
        arguments = dict(sorted((arguments | batch).items()))

        def named_outputs(arrays: Named) -> Named:
            inputs = traverse_util.unflatten_dict({name: arrays[name] for name in batch}, sep="/")
            inputs.setdefault("inputs", {})  # A head may read nothing but the towers' outputs.
            with nn.intercept_methods(_mark_layer_norms):
                outputs = forward({name: arrays[name] for name in weights}, inputs)
            return traverse_util.flatten_dict(outputs, sep="/")

        jaxpr, outputs = jax.make_jaxpr(named_outputs, return_shape=True)(arguments)
        return cls(jaxpr, arguments, outputs)

    def compute(self, arrays: Named, names: Sequence[str]) -> Named:
        """Returns some of the outputs, by just the operations that they need."""
        is_wanted = [name in names for name in self.outputs]
        jaxpr, is_read = partial_eval.dce_jaxpr(self.jaxpr.jaxpr, is_wanted)
        read = [arrays[name] for name, flag in zip(self.arguments, is_read, strict=True) if flag]
        results = rewording.replay(core.ClosedJaxpr(jaxpr, self.jaxpr.consts), *read)
        return dict(zip([name for name in self.outputs if name in names], results, strict=True))


def skipping_absent_towers(
    model: Model, weights: Weights, unused: Weights, batch: Named
) -> Forward:
    """Returns the forward pass in which a tower runs only if some row has its input.

    One trace gives the towers' outputs, and another gives the rest from those.
    """
    whole = Program.trace(model, weights, unused, batch)
    # A tower that is given a placeholder for an absent input has to run in any case.
    bits = {}
    for number, modality in enumerate(model.layout.modalities):
        name = TOWER_OUTPUTS + modality.name
        if model.layout.skipped and not modality.placeholder_key and name in whole.outputs:
            bits[name] = 1 << number
    if not bits:
        return whole.compute
    tower_outputs = {name: whole.outputs[name] for name in bits}
    rest = Program.trace(model, weights, unused, batch | tower_outputs)

    def forward(arrays: Named, names: Sequence[str]) -> Named:
        outputs = {name: _if_present(whole, name, bit, arrays) for name, bit in bits.items()}
        outputs |= rest.compute(arrays | outputs, ["logits", "features"])
        return {name: outputs[name] for name in names}

    return forward


def _if_present(whole: Program, name: str, bit: int, arrays: Named) -> Float[Array, "rows width"]:
    """Returns a tower's output, or zeros if its bit is set in every row's missing case."""
    is_absent = lax.bitwise_and(arrays["case"], np.int32(bit))
    shape = whole.outputs[name].shape
    return lax.cond(
        lax.reduce_min(is_absent, [0]) == 0,
        lambda: whole.compute(arrays, [name])[name],
        lambda: rewording.broadcast_to(np.zeros((1, 1), np.float32), shape),
    )


# ONNX has one fast operator for each of the two functions below. Under `jax.jit` they keep their
# names in the trace, by which `rewording` finds them.
@jax.jit
def softmax_of_last_axis(x: Float[Array, "... S"]) -> Float[Array, "... S"]:
    """Returns the softmax of the last axis."""
    return jax.nn.softmax(x)


@jax.jit
def layer_norm_of_last_axis(
    x: Float[Array, "... D"], scale: Float[Array, "D"], bias: Float[Array, "D"], epsilon: float
) -> Float[Array, "... D"]:
    """Returns what Flax's LayerNorm does with these parameters."""
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias


def _mark_layer_norms(
    method: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], call: Any
) -> Any:
    """Runs a Flax method, or `layer_norm_of_last_axis` in place of an ordinary LayerNorm."""
    module = call.module
    if isinstance(module, nn.LayerNorm) and call.method_name == "__call__" and not kwargs:
        params = module.variables.get("params", {})
        is_of_last_axis = module.reduction_axes == module.feature_axes == -1
        if is_of_last_axis and params.keys() == {"scale", "bias"}:
            return layer_norm_of_last_axis(*args, params["scale"], params["bias"], module.epsilon)
    return method(*args, **kwargs)


def _attention(query: Queries, key: Keys, value: Keys, lengths: Lengths, causal: bool) -> Queries:
    """Is the attention kernel of an ONNX graph, whose softmax is a single pass over the scores."""
    key_positions = jnp.arange(key.shape[1])
    is_visible = key_positions < lengths[:, None, None, None]
    if causal:
        is_visible &= key_positions <= jnp.arange(query.shape[1])[:, None]
    scaled_query = query * query.shape[-1] ** -0.5
    scores = scaled_query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1)
    weights = softmax_of_last_axis(scores + jnp.where(is_visible, 0.0, -1e30))
    return (weights @ value.swapaxes(1, 2)).swapaxes(1, 2)
