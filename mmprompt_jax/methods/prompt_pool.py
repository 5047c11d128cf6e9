"""A fixed pool of prompts with learned keys, from which each example takes the nearest few."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.config.settings import PromptSettings
from mmprompt_jax.methods import prompts
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import Tokens, Tuning

# Choosing has no gradient, so keys learn only from this pull towards the examples that chose them.
KEY_PULL = 0.1


class PromptPool(nn.Module):
    settings: PromptSettings
    cases: int

    @nn.compact
    def __call__(
        self, encoder: str, tokens: Tokens, case: Int[Array, "B"], tunings: Sequence[Tuning]
    ) -> tuple[list[Tuning], Float[Array, "B"]]:
        settings, width = self.settings, tokens.states.shape[-1]
        size, picks = settings.pool_size, settings.pool_picks
        layers, rows = len(settings.layers(len(tunings))), settings.length // picks
        pool = self.param(encoder, normal, (size, layers, rows, width))
        keys = self.param(f"{encoder}_keys", normal, (size, width + self.cases))

        # The mean of the embedded tokens, which costs no second pass through the backbone.
        content = prompts.unit(jax.lax.stop_gradient(tokens.mean()))
        query = prompts.unit(jnp.concatenate([content, jax.nn.one_hot(case, self.cases)], axis=-1))
        cosines, nearest = jax.lax.top_k(query @ prompts.unit(keys).T, picks)
        taken = prompts.mix(jax.nn.one_hot(nearest.ravel(), size), pool)
        # Interleaved, so that at attention level each entry gives both keys and values.
        joined = jnp.moveaxis(taken.reshape(-1, picks, layers, rows, width), 1, 3)
        joined = joined.reshape(-1, layers, rows * picks, width)
        return prompts.attach(settings, joined, tunings), KEY_PULL * (1 - cosines.mean(-1))
