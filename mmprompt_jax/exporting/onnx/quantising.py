"""Makes the encoders' layers multiply in int8, which a CPU does faster. All else stays float32.

A kernel gets one scale for each of its columns, and its input one for each token. ONNX Runtime's
own `quantize_dynamic` has one scale for the whole input. A row's answer would then depend on the
other rows of its batch, and a transformer's few outlying tokens would cost all others their
precision.
"""

import re

import numpy as np
import onnx_ir as ir
from jaxtyping import Float

LARGEST = 127  # Values are rounded to the integers from -127 to 127.
ZERO_POINT = 128  # Inputs are stored as unsigned bytes, for which x86 has its fastest products.
TINY = 1e-20  # The least scale, so that zeros are not divided by zero.

# The names of the weights of a transformer's layers. Those under "merged" include LoRA's changes.
_ENCODER_KERNEL = re.compile(r"(backbone|consulted)/(.+/)?layer_\d+/.*kernel|merged/.*")


def quantise(model: ir.Model) -> int:
    """Quantises the kernels of the encoders' layers, and returns how many there were."""
    count = 0
    for kernel in list(model.graph.initializers.values()):
        if _ENCODER_KERNEL.fullmatch(str(kernel.name)) and kernel.const_value:
            products = [node for node, at in kernel.uses() if node.op_type == "MatMul" and at == 1]
            if products:
                _quantise_products(model.graph, kernel.const_value.numpy(), kernel.name, products)
                count += 1
    return count


def _column_scales(kernel: Float[np.ndarray, "D E"]) -> Float[np.ndarray, "E"]:
    """Returns what one integer step stands for in each column of a kernel.

    An x86 CPU without VNNI adds the products of two neighbouring rows in 16 bits. Those cannot
    overflow if the sum of the two weights is in range too, as well as each weight. That costs less
    precision than the usual remedy, which is to give up one of the eight bits.
    """
    neighbour_sums = kernel[:-1] + kernel[1:]
    largest = np.abs(np.concatenate([kernel, neighbour_sums])).max(axis=0)
    return np.maximum(largest, TINY) / LARGEST


def _quantise_products(
    graph: ir.Graph, kernel: Float[np.ndarray, "D E"], name: str | None, products: list[ir.Node]
) -> None:
    """Replaces the products `x @ kernel`, of which there are several if inputs share a tower."""

    def constant(suffix: str, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(array, name=f"{name}/{suffix}")
        value = ir.val(tensor.name, const_value=tensor)
        graph.register_initializer(value)
        return value

    column_scales = _column_scales(kernel)
    integers = constant("int8", np.round(kernel / column_scales).astype(np.int8))
    output_scales = constant("scales", column_scales / LARGEST)
    step = constant("step", np.array(1 / LARGEST, np.float32))
    zero_point = constant("zero_point", np.array(ZERO_POINT, np.uint8))
    tiny = constant("tiny", np.array(TINY, np.float32))
    last_axis = constant("last_axis", np.array([-1]))

    for product in products:
        x = product.inputs[0]
        tape = ir.tape.Tape()
        largest = tape.op("ReduceMax", [tape.op("Abs", [x]), last_axis])
        token_scales = tape.op("Max", [largest, tiny])
        rounded = tape.op("QuantizeLinear", [tape.op("Div", [x, token_scales]), step, zero_point])
        sums = tape.op("MatMulInteger", [rounded, integers, zero_point])
        floats = tape.op("Cast", [sums], {"to": ir.DataType.FLOAT})
        result = tape.op("Mul", [tape.op("Mul", [floats, output_scales]), token_scales])
        assert product.graph is not None
        ir.convenience.replace_nodes_and_values(
            product.graph, product, [product], tape.nodes, product.outputs, [result]
        )
