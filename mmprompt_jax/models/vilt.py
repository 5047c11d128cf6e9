"""ViLT: one encoder over the text's tokens and then the image's."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models.embeddings import (
    ImageEmbeddings,
    ImageSpec,
    TextEmbeddings,
    TextSpec,
    normal,
)
from mmprompt_jax.models.encoder import Encoder, EncoderSpec, Tokens, Tune, take
from mmprompt_jax.models.mode import Mode


class Vilt(nn.Module):
    spec: EncoderSpec
    text_spec: TextSpec
    image_spec: ImageSpec

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        return {"joint": self.spec}

    @property
    def width(self) -> int:
        return self.spec.width

    @nn.compact
    def __call__(self, batch: dict[str, Array], tune: Tune, mode: Mode) -> Float[Array, "B D"]:
        """Returns the final state of the text's [CLS] token."""
        width = self.width
        text = TextEmbeddings(self.text_spec, width, name="text")(
            batch["tokens"], batch["text_length"], mode
        )
        image = ImageEmbeddings(self.image_spec, width, name="image")(
            batch["patches"], mode, batch["grid"], batch["white"]
        )
        text_type, image_type = self.param("modality_types", normal, (2, width))
        states = jnp.concatenate([text.states + text_type, image.states + image_type], axis=1)
        tokens = Tokens(states.astype(mode.dtype), jnp.concatenate([text.mask, image.mask], axis=1))
        if not mode.padded:
            tokens = _side_by_side(tokens, text, batch["slots"])
        first = jnp.zeros((len(states), 1), jnp.int32)
        return Encoder(self.spec, name="encoder")(tokens, tune("joint", tokens), mode, first)[:, 0]


def _side_by_side(tokens: Tokens, text: Tokens, slots: Int[Array, "B S"]) -> Tokens:
    """Moves each image up against its text, so that all padding is at the end."""
    text_length = text.mask.sum(-1, keepdims=True)
    gap = text.mask.shape[1] - text_length
    states = take(tokens.states, jnp.where(slots < text_length, slots, slots + gap))
    return Tokens(states, slots < tokens.mask.sum(-1, keepdims=True))
