"""A fixed pool of prompts with learned keys, from which each example takes the nearest few.

This is our design for an idea in the paper's outlook. An example's query is its mean token beside
the code of its missing case, and the entries are ranked by cos(query, key).
"""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Count, Range, Settings
from mmprompt_jax.methods.prompts import MissingAwarePrompts, select_prompts
from mmprompt_jax.methods.vectors import l2_normalize
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.tokens import Tokens, Tuning

# Choosing has no gradient, so keys learn only from a loss that pulls them towards their queries.
KEY_LOSS_WEIGHT = 0.1


class PromptPool(MissingAwarePrompts):
    """Builds each example's prompts from a pool's entries, and attaches them as the paper does."""

    sharing: Literal["pool"] = "pool"  # type: ignore[assignment]
    pool_size: Annotated[int, Range(1, 1024)] = 12
    pool_picks: Count = 4  # Entries that an example takes. Together they have `length` rows.

    @property
    def title(self) -> str:
        return f"{super().title} pool"

    def applies(self, settings: Settings) -> bool:
        """Returns whether the pool is on, and refuses picks that cannot make up a prompt."""
        if self.kind == "none":
            return False
        multiple = self.pool_picks * (2 if self.kind == "attention" else 1)
        if self.pool_picks > self.pool_size or self.length % multiple:
            raise UserError(
                f"With prompt.pool_picks={self.pool_picks}, prompt.pool_size must be at least "
                f"that, and prompt.length a multiple of {multiple}."
            )
        return True

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Attaches the entries whose keys are nearest to each example, and adds the keys' loss."""
        spec = context.problem.encoders[encoder]
        layers = len(self.layers(spec))
        entry_shape = layers, self.length // self.pool_picks, spec.width
        pool = self.param(encoder, self.initial_values, (self.pool_size, *entry_shape))
        key_width = spec.width + context.problem.cases
        keys = self.param(f"{encoder}_keys", normal, (self.pool_size, key_width))

        # The mean of the embedded tokens costs no second pass through the backbone.
        content = l2_normalize(jax.lax.stop_gradient(tokens.mean()))
        query = l2_normalize(jnp.concatenate([content, context.case_code], axis=-1))
        cosines, nearest = jax.lax.top_k(query @ l2_normalize(keys).T, self.pool_picks)
        context.add_loss(KEY_LOSS_WEIGHT * (1 - cosines.mean(-1)))

        entries = select_prompts(jax.nn.one_hot(nearest.ravel(), self.pool_size), pool)
        entries = entries.reshape(-1, self.pool_picks, *entry_shape)
        # The entries' rows are interleaved, so that at attention level each gives keys and values.
        prompts = jnp.moveaxis(entries, 1, 3).reshape(-1, layers, self.length, spec.width)
        return self.attach(prompts, spec)

    def initial_values(self, key: Array, shape: tuple[int, ...]) -> Float[Array, "K layers L D"]:
        """Returns small random values for any `start`, since a pool has no case to mark."""
        return normal(key, shape) / self.scale

    def base_entries(self, encoder: str, problem: Problem) -> slice:
        """Returns all entries, since they are joined and not summed."""
        return slice(None)
