"""Attention over padded keys: a plain version, and the fused kernels that must agree with it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mmprompt_jax.runtime import mesh

Queries = Float[Array, "B Q H E"]
Keys = Float[Array, "B S H E"]
Weights = Float[Array, "B H Q S"]

CUDNN_BLOCK = 8  # Its backward pass refuses odd lengths, which prompts and patches can make.
SPLASH_BLOCK = 128
BUCKETS = 32  # Of MPNet's distances: half for each direction.


def rotate(x: Keys, positions: Int[Array, "B S"], base: float) -> Keys:
    """Rotary positions, which pair each channel of a head's first half with one of its second."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * np.float32(base ** -(np.arange(half) / half))
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1, x.dtype)


def relative_bias(table: Float[Array, "buckets H"], ahead: Int[Array, "B Q S"]) -> Weights:
    """MPNet's: a bucket for each distance below 8, then two for each doubling up to 128."""
    buckets = jnp.array([n if n < 8 else (n * n).bit_length() + 1 for n in range(128)])
    bucket = jnp.take(buckets, jnp.abs(ahead), mode="clip") + (ahead > 0) * (BUCKETS // 2)
    return jnp.moveaxis(table[bucket], -1, 1)


def plain_attention(
    query: Queries,
    key: Keys,
    value: Keys,
    mask: Bool[Array, "B #Q S"],
    drop_weights: Callable[[Weights], Weights] | None = None,
    bias: Weights | float = 0.0,
) -> Queries:
    # Scaling the keys leaves queries and values alike, so that one kernel rearranges both.
    q, k, v = (x.swapaxes(1, 2) for x in (query, key * key.shape[-1] ** -0.5, value))
    scores = jnp.matmul(q, k.mT, preferred_element_type=jnp.float32)
    scores += jnp.where(mask[:, None], bias, -1e30)  # Finite, for rows without any key.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    total = weights.sum(-1, keepdims=True)
    if drop_weights:
        weights = drop_weights(weights)
    # Dividing the output and not the weights saves passes over the largest array, both ways.
    return _divide(weights.astype(v.dtype) @ v, total).astype(v.dtype).swapaxes(1, 2)


@jax.custom_jvp
def _divide(x: Array, total: Array) -> Array:
    """Its derivative reuses the result, in place of further kernels for 1 / total**2."""
    return x / total


@_divide.defjvp
def _divide_jvp(given: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    result = _divide(*given)
    return result, (changes[0] - result * changes[1]) / given[1]


def cudnn_attention(query: Queries, key: Keys, value: Keys, mask: Bool[Array, "B S"]) -> Queries:
    """Needs real keys side by side, since cuDNN takes lengths in place of a mask."""
    lengths = mask.sum(-1, dtype=jnp.int32)
    q, k, v = (_in_blocks(x, CUDNN_BLOCK) for x in (query, key, value))
    output = jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return output[:, : query.shape[1]]


def splash_attention(
    query: Queries, key: Keys, value: Keys, mask: Bool[Array, "B S"], interpret: bool = False
) -> Queries:
    """The Pallas kernel for TPUs. With `interpret` it runs, slowly, anywhere."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    in_blocks = functools.partial(_in_blocks, block=SPLASH_BLOCK)
    queries, heads, width = query.shape[1:]
    q, k, v = (in_blocks(x).swapaxes(1, 2) for x in (query * width**-0.5, key, value))
    full = splash.MultiHeadMask([splash.FullMask((q.shape[2], k.shape[2]))] * heads)
    kernel = splash.make_splash_mha_single_device(full, interpret=interpret)
    # Every query is in segment 1, and so are the real keys.
    segments = splash.SegmentIds(
        q=jnp.ones((len(q), q.shape[2]), jnp.int32), kv=in_blocks(mask).astype(jnp.int32)
    )
    return jax.vmap(kernel)(q, k, v, segments).swapaxes(1, 2)[:, :queries]


def fused_attention(
    kernel: str, query: Queries, key: Keys, value: Keys, mask: Bool[Array, "B S"]
) -> Queries:
    kernels: dict[str, Callable[..., Array]] = {
        "cudnn": cudnn_attention,
        "splash": splash_attention,
        "splash_interpreted": functools.partial(splash_attention, interpret=True),
    }
    return mesh.on_each_device(kernels[kernel])(query, key, value, mask)


def _in_blocks(x: Array, block: int) -> Array:
    """Pads the sequence axis with zeros, to a multiple of `block`."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % block), *[(0, 0)] * (x.ndim - 2)])
