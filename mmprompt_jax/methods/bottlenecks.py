"""Bottleneck adapters (Houlsby et al., 2019), one in the feed-forward branch of every layer."""

import functools
from collections.abc import Sequence

import jax
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from mmprompt_jax.methods.linear import Linear, NewLinear
from mmprompt_jax.models.encoder import Tuning
from mmprompt_jax.models.mode import Mode


class Bottlenecks(nn.Module):
    width: int
    bottleneck: int

    @nn.compact
    def __call__(self, tunings: Sequence[Tuning], mode: Mode) -> list[Tuning]:
        adapted = []
        for layer, tuning in enumerate(tunings):
            down = NewLinear(name=f"down_{layer}")(self.width, self.bottleneck)
            up = NewLinear(name=f"up_{layer}")(self.bottleneck, self.width)
            adapt = Partial(functools.partial(_adapt, site=f"adapter_{layer}"), down, up, mode)
            adapted.append(tuning.replace(after_mlp=adapt))
        return adapted


def _adapt(
    down: Linear,
    up: Linear,
    mode: Mode,
    branch: Float[Array, "B S D"],
    places: Int[Array, "B S"],
    site: str,
) -> Float[Array, "B S D"]:
    return branch + up(mode.dropout(jax.nn.relu(down(branch)), site, places))
