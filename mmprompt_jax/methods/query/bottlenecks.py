"""Bottleneck adapters (Houlsby et al., 2019), one in the feed-forward branch of every layer."""

import functools
from typing import ClassVar

import jax
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from mmprompt_jax.config.settings import Natural, Settings
from mmprompt_jax.methods.query.frames import has_language_model
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Linear, NewLinear, Tokens, Tuning


class Bottlenecks(Method):
    adapter_factor: Natural = 8  # The width over that of an adapter; 0 for no adapters.

    title = "Adapters"
    tree: ClassVar[str] = "adapters"

    def applies(self, settings: Settings) -> bool:
        return has_language_model(settings, self != Bottlenecks()) and self.adapter_factor > 0

    def group(self, path: Path) -> str:
        return "adapters"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, tunings = context.problem.encoders[encoder], {}
        bottleneck = max(spec.width // self.adapter_factor, 1)
        for layer in range(spec.depth):
            down = NewLinear(name=f"down_{layer}")(spec.width, bottleneck)
            up = NewLinear(name=f"up_{layer}")(bottleneck, spec.width)
            adapt = functools.partial(_adapt, site=f"adapter_{layer}")
            tunings[layer] = Tuning(after_mlp=Partial(adapt, down, up, context.mode))
        return tunings


def _adapt(
    down: Linear,
    up: Linear,
    mode: Mode,
    branch: Float[Array, "B S D"],
    places: Int[Array, "B S"],
    site: str,
) -> Float[Array, "B S D"]:
    return branch + up(mode.dropout(jax.nn.relu(down(branch)), site, places))
