"""Modality-specific prompts (Jang et al., arXiv 2312.15890).

An example uses the sum of the prompts of the modalities that it has. So parameters grow with the
modalities and not the cases, and a case that training never saw can still have a trained prompt.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.config.settings import PromptSettings
from mmprompt_jax.methods import prompts
from mmprompt_jax.models.encoder import Tokens, Tuning


class ModalityPrompts(nn.Module):
    settings: PromptSettings
    modalities: int

    @nn.compact
    def __call__(
        self, encoder: str, tokens: Tokens, case: Int[Array, "B"], tunings: Sequence[Tuning]
    ) -> tuple[list[Tuning], Float[Array, "B"]]:
        settings, width = self.settings, tokens.states.shape[-1]
        shape = (self.modalities, *prompts.prompt_shape(settings, len(tunings), width))
        table = self.param(encoder, lambda key: prompts.start_values(settings, key, shape))
        present = 1.0 - (case[:, None] >> jnp.arange(self.modalities) & 1)
        penalty = jnp.full(len(case), settings.orthogonality * overlap(table))
        return prompts.attach(settings, prompts.mix(present, table), tunings), penalty


def overlap(table: Float[Array, "modalities layers L D"]) -> Float[Array, ""]:
    """Returns the mean absolute cosine between the flattened prompts of two modalities."""
    flat = prompts.unit(table.reshape(len(table), -1))
    first, second = np.triu_indices(len(table), k=1)
    return jnp.abs((flat[first] * flat[second]).sum(-1)).sum() / max(len(first), 1)
