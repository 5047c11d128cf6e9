"""Modality-specific prompts (Jang et al., arXiv 2312.15890).

An example uses the sum of the prompts of the modalities that it has. So parameters grow with the
modalities and not the cases, and a case that training never saw can still have a trained prompt.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Amount
from mmprompt_jax.methods.prompts import PromptTable, mix, unit
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.tokens import Tokens, Tuning


class ModalityPrompts(PromptTable):
    sharing: Literal["modality"] = "modality"
    orthogonality: Amount = 1.0  # The weight of the loss that keeps modalities' prompts apart.

    @property
    def title(self) -> str:
        return f"{super().title} by modality"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, count = context.problem.encoders[encoder], len(context.problem.modalities)
        table = self.param(encoder, self.start_values, (count, *self.shape(spec)))
        context.add_loss(self.orthogonality * overlap(table))
        return self.attach(mix(context.present.astype(jnp.float32), table), spec)


def overlap(table: Float[Array, "modalities layers L D"]) -> Float[Array, ""]:
    """Returns the mean absolute cosine between the flattened prompts of two modalities."""
    flat = unit(table.reshape(len(table), -1))
    first, second = np.triu_indices(len(table), k=1)
    return jnp.abs((flat[first] * flat[second]).sum(-1)).sum() / max(len(first), 1)
