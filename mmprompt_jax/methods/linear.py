"""A new linear map as a plain value, which a `Tuning` can carry into a rematerialised layer."""

from typing import NamedTuple

from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.models.embeddings import normal


class Linear(NamedTuple):
    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, "outputs"]

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return x @ self.kernel.astype(x.dtype) + self.bias.astype(x.dtype)


class NewLinear(nn.Module):
    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> Linear:
        kernel = self.param("kernel", normal, (inputs, outputs))
        return Linear(kernel, self.param("bias", nn.initializers.zeros, (outputs,)))
