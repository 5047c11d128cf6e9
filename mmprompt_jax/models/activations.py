"""The LayerNorm and the activation functions that all backbones, methods and heads share."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array

_RecomputedLayerNorm = nn.remat(nn.LayerNorm)


def layer_norm(
    epsilon: float, dtype: jnp.dtype, name: str, recompute: bool = False
) -> nn.LayerNorm:
    """Returns a LayerNorm that stays exact on near-constant rows, which is how prompts start.

    With `recompute`, the backward pass works out the variance again. Storing it takes a GPU one
    more pass over the tokens.
    """
    module = _RecomputedLayerNorm if recompute else nn.LayerNorm
    return module(epsilon, dtype=dtype, use_fast_variance=False, name=name)


def gelu(x: Array) -> Array:
    """Returns the exact GELU that the backbones were trained with; JAX's default approximates."""
    return _exact_gelu(x)


@jax.jit  # It then keeps its name in a trace, by which an ONNX export makes it one operator.
def _exact_gelu(x: Array) -> Array:
    return x * 0.5 * (1 + jax.lax.erf(x * 0.5**0.5))


def quick_gelu(x: Array) -> Array:
    """Returns CLIP's approximation of GELU."""
    return x * jax.nn.sigmoid(1.702 * x)


ACTIVATIONS = {"gelu": gelu, "quick_gelu": quick_gelu, "gelu_pytorch_tanh": jax.nn.gelu}
