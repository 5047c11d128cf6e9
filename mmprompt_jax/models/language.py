"""A masked language model (BERT, RoBERTa or DeBERTa-v2) whose text may follow other rows."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models.deberta import DebertaEncoder, DebertaSpec
from mmprompt_jax.models.embeddings import TextSpec, normal
from mmprompt_jax.models.encoder import Encoder, EncoderSpec, Tokens, Tune, gelu, layer_norm, take
from mmprompt_jax.models.mode import Mode


class Text(NamedTuple):
    ids: Int[Array, "B T"]
    lengths: Int[Array, "B"]
    read_at: Int[Array, "B"]  # The place of [MASK], or else of [CLS].


class LanguageModel(nn.Module):
    spec: EncoderSpec
    text_spec: TextSpec
    deberta: DebertaSpec | None
    fills_mask: bool  # Ends with the pretrained transform from a state to a word's vector.

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        return {"text": self.spec}

    @nn.compact
    def __call__(
        self, prefix: Tokens, text: Text, tune: Tune, mode: Mode
    ) -> tuple[Float[Array, "B D"], Float[Array, "words D"]]:
        """Returns the state that is read, and the word embeddings to compare it with."""
        spec, (_, length) = self.spec, text.ids.shape
        words = self.param("words", normal, (self.text_spec.vocabulary, spec.width))
        x = jnp.take(words, text.ids, axis=0, mode="clip")
        if not self.deberta:  # The text keeps its pretrained positions, and the prefix has none.
            x += self.param("positions", normal, (self.text_spec.positions, spec.width))[:length]
        x = jnp.concatenate([prefix.states, x], axis=1)
        mask = jnp.concatenate([prefix.mask, jnp.arange(length) < text.lengths[:, None]], axis=1)
        tokens = Tokens(layer_norm(spec.epsilon, jnp.float32, "embedding_norm")(x), mask)
        tokens = tokens.replace(states=mode.dropout(tokens.states, "embeddings", tokens.places))
        wanted = prefix.mask.shape[1] + text.read_at[:, None]

        encoder: nn.Module
        if self.deberta:
            encoder = DebertaEncoder(spec, self.deberta, name="encoder")
        else:
            encoder = Encoder(spec, name="encoder")
            if not mode.padded:  # The fused kernels cannot skip a hole, such as an absent frame.
                order = jnp.argsort(~mask, axis=1, stable=True)
                wanted = take(tokens.places, wanted)
                tokens = Tokens(take(tokens.states, order), take(mask, order))
        state = encoder(tokens, tune("text", tokens), mode, wanted)[:, 0]
        if self.fills_mask:
            state = gelu(nn.Dense(spec.width, dtype=jnp.float32, name="transform")(state))
            state = layer_norm(spec.epsilon, jnp.float32, "transform_norm")(state)
        return state, words
