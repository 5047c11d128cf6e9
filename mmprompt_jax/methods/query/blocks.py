"""New transformer parts as plain values, which a `Tuning` can carry into a layer.

Each `new` makes parameters in the method that calls it, and sizes them like the language model's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jaxtyping import Array, Float

from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.encoder import EncoderSpec, gelu
from mmprompt_jax.models.tokens import Linear, NewLinear, Tokens

Rows = Float[Array, "B L D"]


class Attention(struct.PyTreeNode):
    maps: tuple[Linear, ...]
    heads: int = struct.field(pytree_node=False)

    @classmethod
    def new(cls, name: str, spec: EncoderSpec) -> "Attention":
        parts = (NewLinear(name=f"{name}_{x}") for x in ("query", "key", "value", "output"))
        return cls(tuple(part(spec.width, spec.width) for part in parts), spec.heads)

    def __call__(self, rows: Rows, source: Tokens) -> Rows:
        query, key, value, output = self.maps
        projected = query(rows), key(source.states), value(source.states)
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1) for x in projected)
        return output(plain_attention(q, k, v, source.mask[:, None]).reshape(rows.shape))


class FeedForward(NamedTuple):
    up: Linear
    down: Linear

    @classmethod
    def new(cls, name: str, spec: EncoderSpec) -> "FeedForward":
        up = NewLinear(name=f"{name}_up")(spec.width, spec.mlp_width)
        return cls(up, NewLinear(name=f"{name}_down")(spec.mlp_width, spec.width))

    def __call__(self, rows: Rows) -> Rows:
        return self.down(gelu(self.up(rows)))


class Norm(NamedTuple):
    scale: Float[Array, "D"]
    bias: Float[Array, "D"]

    @classmethod
    def new(cls, name: str, spec: EncoderSpec) -> "Norm":
        return _NewNorm(name=f"{name}_norm")(spec.width)

    def __call__(self, rows: Rows) -> Rows:
        x = rows.astype(jnp.float32)
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return (x * self.scale + self.bias).astype(rows.dtype)


class _NewNorm(nn.Module):
    @nn.compact
    def __call__(self, width: int) -> Norm:
        scale = self.param("scale", nn.initializers.ones, (width,))
        return Norm(scale, self.param("bias", nn.initializers.zeros, (width,)))
