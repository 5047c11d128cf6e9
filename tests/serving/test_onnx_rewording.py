"""The rewordings compute what JAX does, and the int8 products cannot overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from jax import lax

from mmprompt_jax.exporting.onnx import quantising, rewording

# Each takes numbers [4, 5, 6] and integers [4, 3], some of which are no index of any axis.
FUNCTIONS = {
    "products": lambda x, n: (x @ x[0].T) @ x,
    "other_product": lambda x, n: jnp.einsum("abc,dbc->bad", x, x[:2]),
    "rows": lambda x, n: x[n],
    "columns": lambda x, n: x[:, :2, n],
    "two_axes": lambda x, n: x[n, :, n[::-1]],
    "filled": lambda x, n: jnp.take(x, n, axis=1, mode="fill", fill_value=7),
    "for_each_row": lambda x, n: jnp.take_along_axis(x, n[..., None], axis=1),
    "windows": jax.vmap(lambda x, n: lax.dynamic_slice(x, (n[0], n[1]), (2, 3))),
    "padded_and_cut": lambda x, n: lax.pad(x, 3.0, [(1, 2, 0), (0, -2, 0), (2, -1, 0)]),
    "padded_between": lambda x, n: lax.pad(x, 3.0, [(-1, 0, 0), (0, 0, 1), (0, 0, 0)]),
    "bias": lambda x, n: x + x[0, 0] + jnp.broadcast_to(n[:, :1, None], x.shape),
    "remainder": lambda x, n: n % 3 + lax.rem(n, 5),
    "spectrum": lambda x, n: jnp.fft.rfft(x).real + 2 * jnp.fft.rfft(x).imag,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replayed_function_gives_what_jax_does(name):
    function, rng = jax.jit(FUNCTIONS[name]), np.random.default_rng(0)
    draws = [(rng.normal(size=(4, 5, 6)), rng.integers(-8, 9, (4, 3))) for _ in range(5)]
    program = jax.make_jaxpr(function)(*draws[0])
    replayed = jax.jit(lambda *arguments: rewording.replay(program, *arguments))
    for arguments in draws:
        np.testing.assert_allclose(replayed(*arguments)[0], function(*arguments), atol=1e-5)


def test_an_int8_product_is_close_for_tokens_of_any_size_even_where_all_terms_are_large():
    rng = np.random.default_rng(0)
    kernel = rng.normal(size=(64, 8)).astype(np.float32)
    kernel[:, 0], kernel[:, 1] = 1, 0  # Without VNNI, the first could overflow.
    tokens = np.stack([np.ones(64), 1e-3 * rng.normal(size=64), 1e3 * rng.normal(size=64)])
    x = ir.val("x", ir.DataType.FLOAT, tokens.shape)
    weight = ir.val("backbone/layer_0/up/kernel", const_value=ir.tensor(kernel))
    product = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [x], product.outputs, nodes=[product], initializers=[weight], opset_imports={"": 21}
    )
    model = ir.Model(graph, ir_version=10)
    quantising.quantise(model)

    assert "MatMul" not in [node.op_type for node in graph]
    integers = graph.initializers[f"{weight.name}/int8"].const_value.numpy().astype(int)
    assert 255 * np.abs(integers[:-1] + integers[1:]).max() < 2**15
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    (found,) = session.run(None, {"x": tokens.astype(np.float32)})
    errors = np.linalg.norm(found - tokens @ kernel, axis=1)
    assert (errors < 0.03 * np.linalg.norm(tokens @ kernel, axis=1)).all()
