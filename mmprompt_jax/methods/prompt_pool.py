"""A fixed pool of prompts with learned keys, from which each example takes the nearest few."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Count, Range, Settings
from mmprompt_jax.methods.prompts import Prompts, mix, unit
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.tokens import Tokens, Tuning

# Choosing has no gradient, so keys learn only from this pull towards the examples that chose them.
KEY_PULL = 0.1


class PromptPool(Prompts):
    sharing: Literal["pool"] = "pool"
    pool_size: Annotated[int, Range(1, 1024)] = 12
    pool_picks: Count = 4  # Entries that an example takes. Together they have `length` rows.

    @property
    def title(self) -> str:
        return f"{super().title} pool"

    def applies(self, settings: Settings) -> bool:
        step = self.pool_picks * (2 if self.kind == "attention" else 1)
        if self.kind != "none" and (self.pool_picks > self.pool_size or self.length % step):
            raise UserError(
                f"With prompt.pool_picks={self.pool_picks}, prompt.pool_size must be at least "
                f"that, and prompt.length a multiple of {step}."
            )
        return self.kind != "none"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, cases = context.problem.encoders[encoder], context.problem.cases
        size, picks = self.pool_size, self.pool_picks
        layers, rows, width = len(self.layers(spec)), self.length // picks, spec.width
        pool = self.param(encoder, normal, (size, layers, rows, width))
        keys = self.param(f"{encoder}_keys", normal, (size, width + cases))

        # The mean of the embedded tokens, which costs no second pass through the backbone.
        content = unit(jax.lax.stop_gradient(tokens.mean()))
        query = unit(jnp.concatenate([content, context.case_code], axis=-1))
        cosines, nearest = jax.lax.top_k(query @ unit(keys).T, picks)
        context.add_loss(KEY_PULL * (1 - cosines.mean(-1)))
        taken = mix(jax.nn.one_hot(nearest.ravel(), size), pool)
        # Interleaved, so that at attention level each entry gives both keys and values.
        joined = jnp.moveaxis(taken.reshape(-1, picks, layers, rows, width), 1, 3)
        return self.attach(joined.reshape(-1, layers, rows * picks, width), spec)
