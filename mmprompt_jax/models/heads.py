"""From the fused vector to logits."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.models.context import Context
from mmprompt_jax.models.encoder import gelu, layer_norm
from mmprompt_jax.models.tokens import NewLinear


class Head(nn.Module):
    classes: int
    hidden: int  # 0 for a linear head.
    pooler: bool = False  # ViLT's pretrained dense and tanh, which train with the head.
    uniform: bool = False  # Starts as PyTorch's dense layers do.

    @nn.compact
    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        def dense(name: str, x: Array, width: int) -> Array:
            return NewLinear(self.uniform, name=name)(x.shape[-1], width)(x.astype(jnp.float32))

        if self.pooler:
            x = jnp.tanh(dense("pooler", x, x.shape[-1]))
        if self.hidden:
            x = gelu(layer_norm(1e-5, jnp.float32, "norm")(dense("hidden", x, self.hidden)))
        return dense("output", x, self.classes)


class AnswerHead(nn.Module):
    """Has no parameters: an answer's vector is the mean embedding of its tokens."""

    answers: tuple[tuple[int, ...], ...]

    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        ids = np.zeros((len(self.answers), max(map(len, self.answers))), np.int32)
        shares = np.zeros(ids.shape, np.float32)
        for number, answer in enumerate(self.answers):
            ids[number, : len(answer)], shares[number, : len(answer)] = answer, 1 / len(answer)
        return x @ (context.shared["words"][ids] * shares[..., None]).sum(1).T
