"""Modality-specific prompts (Jang et al., arXiv 2312.15890).

Each modality m has one prompt P_m, and an example uses the sum over the modalities that it has.
So parameters grow with the modalities and not the cases, and a case that training never saw can
still have a trained prompt. The loss gains λ |cos(P_m, P_n)|, which keeps the prompts apart.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Amount
from mmprompt_jax.methods.prompts import MissingAwarePrompts, select_prompts
from mmprompt_jax.methods.vectors import l2_normalize
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.tokens import Tokens, Tuning


class ModalityPrompts(MissingAwarePrompts):
    """Learns a prompt for each modality and layer, and attaches their sums as the paper does."""

    sharing: Literal["modality"] = "modality"  # type: ignore[assignment]
    orthogonality: Amount = 1.0  # λ, the weight of the loss that keeps the prompts apart.

    @property
    def title(self) -> str:
        return f"{super().title} by modality"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Attaches the sum of the present modalities' prompts, and adds the orthogonality loss."""
        spec = context.problem.encoders[encoder]
        shape = len(context.problem.modalities), *self.shape(spec)
        table = self.param(encoder, self.initial_values, shape)
        context.add_loss(self.orthogonality * mean_absolute_cosine(table))
        return self.attach(select_prompts(context.present.astype(jnp.float32), table), spec)

    def base_entries(self, encoder: str, problem: Problem) -> slice:
        """Returns the entry of a tower's own input, which is present whenever that tower runs."""
        if encoder not in problem.modalities:  # On ViLT no entry is part of every prompt.
            return slice(None)
        bit = problem.modalities.index(encoder)
        return slice(bit, bit + 1)


def mean_absolute_cosine(table: Float[Array, "modalities layers L D"]) -> Float[Array, ""]:
    """Returns the mean of |cos| between the flattened prompts, over all pairs of modalities."""
    flattened = l2_normalize(table.reshape(len(table), -1))
    first, second = np.triu_indices(len(table), k=1)
    cosines = (flattened[first] * flattened[second]).sum(-1)
    return jnp.abs(cosines).sum() / max(len(cosines), 1)
