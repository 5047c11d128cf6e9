"""Replays a traced program for jax2onnx, in the JAX operations that it converts well.

jax2onnx converts what JAX traces, one operation at a time. It refuses a few operations if a length
is symbolic, and turns a few into something that ONNX Runtime runs slowly. `replay` computes those
with other JAX functions, and passes on all the rest. No ONNX is written here.

While jax2onnx traces, it replaces functions such as `jnp.matmul`, `jnp.take` and `jax.nn.gelu` with
its own, which each become one ONNX operator. That is why the rewordings call them. It leaves `lax`
as it is, so they use that for all else.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend import core
from jaxtyping import Array, Float

Size = Any  # An integer, or a symbolic expression of the inputs' lengths.

# These only tell JAX how to compile or differentiate the one program that they hold.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def replay(program: Any, *arguments: Array) -> list[Array]:
    """Returns the outputs of a jaxpr, closed or not, as `jax.core.eval_jaxpr` would."""
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Array:
        return variable.val if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(variable) for variable in equation.invars])
        results = results if isinstance(results, list | tuple) else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: core.JaxprEqn, operands: Sequence[Array]) -> Any:
    """Returns the result or results of one operation, reworded if there is a rewording for it."""
    primitive = equation.primitive
    params = equation.params
    if primitive.name in _CALLS:
        if params.get("name") in _FUNCTIONS:
            return _FUNCTIONS[params["name"]](*operands)
        return replay(params.get("jaxpr") or params["call_jaxpr"], *operands)
    if primitive.name in _PRIMITIVES:
        return _PRIMITIVES[primitive.name](*operands, **params)
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def _matrix_product(left: Array, right: Array, **params: Any) -> Array:
    """Returns `lax.dot_general`, as a MatMul where it is `left @ right`.

    The converter would give an Einsum, which is slower, and has no form in int8.
    """
    leading_axes = tuple(range(right.ndim - 2))
    summed_axes = (left.ndim - 1,), (right.ndim - 2,)
    is_matmul = params["dimension_numbers"] == (summed_axes, (leading_axes, leading_axes))
    if is_matmul and right.ndim in (2, left.ndim) and left.dtype == right.dtype == np.float32:
        return jnp.matmul(left, right)
    return lax.dot_general_p.bind(left, right, **params)


def _gather(
    table: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Size],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    """Returns `lax.gather` as a lookup of rows, since the converter's needs fixed sizes."""
    numbers = dimension_numbers
    indices = lax.convert_element_type(indices, np.int32)
    batch_shape = indices.shape[:-1]
    # Each of the table's axes is either indexed or taken from its start. An indexed axis gives a
    # window if its slices are longer than 1.
    indexed = [*numbers.operand_batching_dims, *numbers.start_index_map]
    windows = [axis for axis in numbers.start_index_map if slice_sizes[axis] != 1]
    others = [axis for axis in range(table.ndim) if axis not in indexed]
    shape = (*batch_shape, *[slice_sizes[axis] for axis in windows])

    # The indexed axes are joined into one. `rows` says where each result is along it.
    rows = None
    is_inside: Any = np.True_
    for axis in indexed:
        if axis in numbers.operand_batching_dims:
            batch_axis = numbers.start_indices_batching_dims[indexed.index(axis)]
            index = lax.broadcasted_iota(np.int32, shape, batch_axis)
        else:
            start = lax.index_in_dim(indices, numbers.start_index_map.index(axis), -1, False)
            last_start = _int32(table.shape[axis] - slice_sizes[axis])
            clipped = lax.min(lax.max(start, np.int32(0)), last_start)
            is_inside = lax.bitwise_and(is_inside, lax.eq(start, clipped))
            index = lax.reshape(clipped, (*batch_shape, *[1] * len(windows)))
        if axis in windows:
            window_axis = len(batch_shape) + windows.index(axis)
            index = lax.add(index, lax.broadcasted_iota(np.int32, shape, window_axis))
        rows = index if rows is None else lax.add(lax.mul(rows, _int32(table.shape[axis])), index)

    for axis in others:
        table = _cut(table, axis, slice_sizes[axis])
    row_count = math.prod(table.shape[axis] for axis in indexed)
    row_shape = [table.shape[axis] for axis in others]
    table = lax.reshape(_transposed(table, [*indexed, *others]), (row_count, *row_shape))
    result = jnp.take(table, broadcast_to(rows, shape), axis=0)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = lax.reshape(is_inside, (*batch_shape, *[1] * (len(windows) + len(others))))
        result = jnp.where(is_inside, result, np.array(fill_value, result.dtype))

    # The slices' axes go back in the table's order, and then to their places among the others.
    sliced = [*windows, *others]
    in_order = [len(batch_shape) + sliced.index(axis) for axis in sorted(sliced)]
    result = _transposed(result, [*range(len(batch_shape)), *in_order])
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept_shape = [size for axis, size in enumerate(slice_sizes) if axis not in dropped]
    result = lax.reshape(result, (*batch_shape, *kept_shape))
    batch_places = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    return _transposed(result, np.argsort([*batch_places, *numbers.offset_dims]).tolist())


def _broadcast(
    x: Array, *, shape: Sequence[Size], broadcast_dimensions: Sequence[int], **_: Any
) -> Array:
    """Returns `lax.broadcast_in_dim`, without a copy where it only adds axes of size 1."""
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, np.shape(x), strict=True):
        sizes[axis] = size
    return broadcast_to(lax.reshape(x, sizes), shape)


def broadcast_to(x: Any, shape: Sequence[Size]) -> Array:
    """Returns an array with its axes of size 1 repeated to fill a shape of the same rank."""
    if x.shape == tuple(shape):
        return x
    for size in shape:
        if is_symbolic_dim(size) and size not in x.shape:
            # The converter reads a symbolic size off an array, so there has to be one of that size.
            lax.iota(np.int32, size)  # type: ignore[arg-type]
    return lax.broadcast_in_dim(x, shape, range(len(shape)))


def _add(left: Array, right: Array, **_: Any) -> Array:
    """Returns a sum with any bias as a vector, which ONNX Runtime joins with the product before."""
    is_bias = (
        np.ndim(left) > 1 and np.ndim(right) > 1 and all(size == 1 for size in right.shape[:-1])
    )
    if is_bias and jnp.issubdtype(left.dtype, np.floating):
        return jnp.add(left, lax.reshape(right, right.shape[-1:]))
    return lax.add(left, right)


def _remainder(x: Array, y: Array) -> Array:
    """Returns `lax.rem`, which the converter takes for integers only in fixed shapes."""
    return x - lax.div(x, y) * y if jnp.issubdtype(x.dtype, np.integer) else lax.rem(x, y)


def _pad(x: Array, value: Array, *, padding_config: Sequence[tuple[Size, Size, int]]) -> Array:
    """Returns `lax.pad` by concatenating and cutting, since the converter pads only fixed sizes."""
    if any(
        between or is_symbolic_dim(before) or before < 0 for before, _, between in padding_config
    ):
        return lax.pad(x, value, padding_config)

    def filler(axis: int, size: Size) -> Array:
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        return _broadcast(value, shape=shape, broadcast_dimensions=())

    for axis, (before, after, _) in enumerate(padding_config):
        length = before + x.shape[axis] + after
        # A symbolic amount may turn out negative, so the filler is then as long as the result.
        after = length if is_symbolic_dim(after) else after
        if before:
            x = lax.concatenate([filler(axis, before), x], axis)
        if is_symbolic_dim(after) or after > 0:
            x = lax.concatenate([x, filler(axis, after)], axis)
        x = _cut(x, axis, length)
    return x


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array]:
    """Returns a stable `lax.sort`, for which a symbolic length is padded to a fixed one."""
    length = operands[0].shape[dimension]
    if not is_symbolic_dim(length):
        return lax.sort(operands, dimension, num_keys=num_keys)
    powers_of_two = (2**exponent for exponent in range(31))
    bound = next(power for power in powers_of_two if jax.core.max_dim(length, power) == power)
    config = [(0, 0, 0)] * operands[0].ndim
    config[dimension] = 0, bound - length, 0
    padded = [_pad(x, _largest(x.dtype), padding_config=config) for x in operands]
    return [_cut(x, dimension, length) for x in lax.sort(padded, dimension, num_keys=num_keys)]


@dataclasses.dataclass(frozen=True)
class _Spectrum:
    """Stands for a complex array of which only the two parts are read. ONNX has no such type."""

    real: Array
    imag: Array


def _fourier_transform(x: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int]) -> Any:
    """Returns `lax.fft`, and that of real frames as products with cosines and sines.

    ONNX Runtime refuses the converter's own transform of real numbers.
    """
    if fft_type != lax.FftType.RFFT or len(fft_lengths) != 1:
        return lax.fft(x, fft_type, fft_lengths)
    matrix = np.fft.rfft(np.eye(fft_lengths[0]))
    real = jnp.matmul(x, matrix.real.astype(np.float32))
    return _Spectrum(real, jnp.matmul(x, matrix.imag.astype(np.float32)))


def _layer_norm(
    x: Float[Array, "... D"], scale: Float[Array, "D"], bias: Float[Array, "D"], epsilon: float
) -> Float[Array, "... D"]:
    """Returns `layer_norm_of_last_axis` by the Flax module, which becomes one operator."""
    module = nn.LayerNorm(float(epsilon), parent=None)
    result: Any = module.apply({"params": {"scale": scale, "bias": bias}}, x)
    return result


def _transposed(x: Array, axes: Sequence[int]) -> Array:
    """Returns an array with its axes in this order, by no operation if they already are."""
    return x if list(axes) == sorted(axes) else lax.transpose(x, axes)


def _cut(x: Array, axis: int, length: Size) -> Array:
    """Returns the first entries along an axis."""
    limits = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return x if limits == x.shape else lax.slice(x, [0] * x.ndim, limits)


def _int32(size: Size) -> Array:
    """Returns a size as a scalar to compute with."""
    return lax.convert_element_type(jnp.asarray(size), np.int32)


def _largest(dtype: Any) -> Any:
    """Returns the value of a type that sorts last."""
    if dtype == np.bool_:
        return np.True_
    return np.array(np.iinfo(dtype).max if np.issubdtype(dtype, np.integer) else np.inf, dtype)


# By the names of functions that were traced under `jax.jit`. The lambdas look theirs up late, when
# the converter has replaced them.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "_exact_gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "softmax_of_last_axis": lambda x: jax.nn.softmax(x),
    "layer_norm_of_last_axis": _layer_norm,
}
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "broadcast_in_dim": _broadcast,
    "dot_general": _matrix_product,
    "fft": _fourier_transform,
    "gather": _gather,
    "imag": lambda x: x.imag,
    "pad": _pad,
    "real": lambda x: x.real,
    "rem": _remainder,
    "sort": _sort,
}
