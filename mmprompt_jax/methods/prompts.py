"""Missing-aware prompts (Lee et al., CVPR 2023): one learned prompt for each case and layer."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.config.settings import PromptSettings
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import Tokens, Tuning


def prompt_shape(settings: PromptSettings, depth: int, width: int) -> tuple[int, int, int]:
    """Returns layers, rows and width. An odd attention-level length gains a row, to be halved."""
    rows = settings.length + settings.length % 2 * (settings.kind == "attention")
    return len(settings.layers(depth)), rows, width


def added_tokens(settings: PromptSettings, depth: int) -> int:
    """Returns how much longer input-level prompts make the sequence, averaged over the layers."""
    if settings.kind != "input":
        return 0
    return math.ceil(sum(depth - n for n in settings.layers(depth)) * settings.length / depth)


def start_values(settings: PromptSettings, key: Array, shape: tuple[int, ...]) -> Array:
    """Returns [K, layers, L, D] values. The paper's are zero, but for a row of ones per case."""
    if settings.start == "normal":
        return normal(key, shape)
    cases, _, rows, _ = shape
    halves = 2 if settings.kind == "attention" else 1
    # The authors mark row 1 for a missing image (case 2) and row 2 for missing text (case 1).
    # A prompt too short to have that row wraps round.
    marked = jnp.array([0, 2, 1, *range(3, cases)][:cases]) % (rows // halves)
    ones = jnp.tile(jax.nn.one_hot(marked, rows // halves), halves)
    return jnp.broadcast_to(ones[:, None, :, None], shape)


def mix(weights: Float[Array, "B K"], table: Float[Array, "K layers L D"]) -> Array:
    """Selects prompts by a product, whose gradient, unlike a scatter's, sums in a fixed order."""
    return jnp.einsum("bk,knld->bnld", weights, table, precision="highest")


def unit(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def attach(
    settings: PromptSettings, prompts: Float[Array, "B layers L D"], tunings: Sequence[Tuning]
) -> list[Tuning]:
    """Hands each prompted layer its prompt: as tokens, or half as keys and half as values."""
    attached = list(tunings)
    for layer, prompt in zip(settings.layers(len(tunings)), prompts.swapaxes(0, 1), strict=True):
        if settings.kind == "input":
            attached[layer] = tunings[layer].replace(tokens=prompt)
        else:
            keys, values = jnp.split(prompt, 2, axis=1)
            attached[layer] = tunings[layer].replace(keys=keys, values=values)
    return attached


class MissingAwarePrompts(nn.Module):
    settings: PromptSettings
    cases: int

    @nn.compact
    def __call__(
        self, encoder: str, tokens: Tokens, case: Int[Array, "B"], tunings: Sequence[Tuning]
    ) -> tuple[list[Tuning], Float[Array, "B"]]:
        shape = (self.cases, *prompt_shape(self.settings, len(tunings), tokens.states.shape[-1]))
        table = self.param(encoder, lambda key: start_values(self.settings, key, shape))
        prompts = mix(jax.nn.one_hot(case, self.cases), table)
        return attach(self.settings, prompts, tunings), jnp.zeros(len(case))
