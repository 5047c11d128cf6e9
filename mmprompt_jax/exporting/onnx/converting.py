"""Calls jax2onnx, and makes its graph hold the weights."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import onnx_ir as ir
from onnx_ir.passes import common as passes

from mmprompt_jax.engine.portable import Weights
from mmprompt_jax.exporting.onnx.tracing import Forward, Named

OPSET = 21  # ONNX Runtime has run it since version 1.19.


def convert(forward: Forward, weights: Weights, batch: Named, outputs: Sequence[str]) -> ir.Model:
    """Returns a forward pass as an ONNX model, with only the inputs and weights that it reads.

    Args:
        forward: The forward pass.
        weights: The values of the weights.
        batch: The symbolic shapes of the batch.
        outputs: Which of the results the graph is to give.
    """
    # The weights are inputs at first, so that they keep their names and are never copied.
    shapes = batch | {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in weights.items()}

    def function(*arrays: jax.Array) -> list[jax.Array]:
        results = forward(dict(zip(shapes, arrays, strict=True)), outputs)
        return [results[name] for name in outputs]

    _let_nnx_be_imported()
    with _contained_side_effects():
        import jax2onnx

        model = jax2onnx.to_onnx(
            function,
            list(shapes.values()),
            model_name="mmprompt",
            opset=OPSET,
            return_mode="ir",
            input_names=list(shapes),
            output_names=list(outputs),
            normalization_mode="prefer_native",
        )
    graph = model.graph
    for value in list(graph.inputs):
        if value.name in weights:
            graph.inputs.remove(value)
            value.const_value = ir.tensor(weights[value.name], name=value.name)
            graph.register_initializer(value)
    passes.IdentityEliminationPass()(model)
    for subgraph in graph, *graph.subgraphs():
        _read_each_shape_once(subgraph)
    passes.RemoveUnusedNodesPass()(model)
    for value in list(graph.inputs):
        if not value.uses():
            graph.inputs.remove(value)
    return model


def _read_each_shape_once(graph: ir.Graph) -> None:
    """Makes all the arrays of one symbolic shape share a Shape node.

    The converter reads the shape of nearly every array that it reshapes. Once those reads are
    shared, ONNX Runtime merges the arithmetic on them too, which is half of all the nodes.
    """
    first_reads: dict[tuple[str, str], ir.Value] = {}
    for node in graph:
        if node.op_type != "Shape":
            continue
        shape = node.inputs[0].shape if node.inputs[0] else None
        if shape is not None and not shape.has_unknown_dim():
            key = str(shape), str(node.attributes)
            first_read = first_reads.setdefault(key, node.outputs[0])
            if first_read is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(first_read)


class _PytreeClasses:
    """Stands for the set of the classes that JAX treats as pytrees."""

    def __contains__(self, cls: type) -> bool:
        return jax.tree_util.default_registry.is_node(cls)


def _let_nnx_be_imported() -> None:
    """Gives JAX 0.12.2 back a private name that Flax's NNX imports, and so the converter too."""
    from jax._src import tree_util

    vars(tree_util).setdefault("_registry", _PytreeClasses())


@contextlib.contextmanager
def _contained_side_effects() -> Iterator[None]:
    """Keeps the loading of jax2onnx's plugins from changing JAX for good, and from being heard.

    One plugin replaces `jnp.cumsum` with a function that takes fewer arguments. Those for libraries
    that we do not use, such as Equinox, each warn that they cannot be imported.
    """
    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    cumsum = jnp.cumsum
    try:
        yield
    finally:
        jnp.cumsum = cumsum
