"""LoRA: a trained low-rank addition to the frozen query and value matrices of every layer."""

from typing import Annotated, ClassVar

from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Amount, Range, Settings
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.tokens import Tokens, Tuning

PROJECTIONS = ("query", "value")


class Lora(Method):
    rank: Annotated[int, Range(0, 1024), "LoRA rank"] = 0  # 0 for no LoRA.
    alpha: Amount = 8.0  # The addition is scaled by alpha / rank.

    title = "LoRA"
    merges: ClassVar[bool] = True

    def applies(self, settings: Settings) -> bool:
        return self.rank > 0

    def group(self, path: Path) -> str:
        return "adapters"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, rank = context.problem.encoders[encoder], self.rank
        stack, start = (spec.depth, len(PROJECTIONS)), nn.initializers.normal(spec.width**-0.5)
        down = self.param(f"{encoder}_down", start, (*stack, spec.width, rank))
        up = self.param(f"{encoder}_up", nn.initializers.zeros, (*stack, rank, spec.width))
        up *= self.alpha / rank

        def deltas(layer: int) -> dict[str, Partial]:
            pairs = zip(PROJECTIONS, down[layer], up[layer], strict=True)
            return {name: Partial(_low_rank, a, b) for name, a, b in pairs}

        return {layer: Tuning(deltas=deltas(layer), tokenwise=True) for layer in range(spec.depth)}


def _low_rank(
    down: Float[Array, "D rank"], up: Float[Array, "rank D"], x: Float[Array, "B S D"]
) -> Float[Array, "B S D"]:
    """Never merged into the matrix, whose full gradient would then have to be computed."""
    return x @ down.astype(x.dtype) @ up.astype(x.dtype)
