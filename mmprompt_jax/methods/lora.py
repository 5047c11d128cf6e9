"""LoRA: a trained low-rank addition to the frozen query and value matrices of every layer."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from mmprompt_jax.config.settings import LoraSettings
from mmprompt_jax.models.encoder import Tokens, Tuning

PROJECTIONS = ("query", "value")


class Lora(nn.Module):
    settings: LoraSettings

    @nn.compact
    def __call__(
        self, encoder: str, tokens: Tokens, case: Int[Array, "B"], tunings: Sequence[Tuning]
    ) -> tuple[list[Tuning], Float[Array, "B"]]:
        width, rank = tokens.states.shape[-1], self.settings.rank
        stack = (len(tunings), len(PROJECTIONS))
        down = self.param(
            f"{encoder}_down", nn.initializers.normal(width**-0.5), (*stack, width, rank)
        )
        up = self.param(f"{encoder}_up", nn.initializers.zeros, (*stack, rank, width))
        up *= self.settings.alpha / rank

        def deltas(layer: int) -> dict[str, Partial]:
            pairs = zip(PROJECTIONS, down[layer], up[layer], strict=True)
            return {name: Partial(_low_rank, a, b) for name, a, b in pairs}

        adapted = [tuning.replace(deltas=deltas(n)) for n, tuning in enumerate(tunings)]
        return adapted, jnp.zeros(len(case))


def _low_rank(
    down: Float[Array, "D rank"], up: Float[Array, "rank D"], x: Float[Array, "B S D"]
) -> Float[Array, "B S D"]:
    """Never merged into the matrix, whose full gradient would then have to be computed."""
    return x @ down.astype(x.dtype) @ up.astype(x.dtype)
