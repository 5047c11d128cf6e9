"""A text model and an image model side by side, joined only at the end."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.batching.collate import MISSING_IMAGE, MISSING_TEXT
from mmprompt_jax.models.embeddings import ImageEmbeddings, ImageSpec, TextEmbeddings, TextSpec
from mmprompt_jax.models.encoder import Encoder, EncoderSpec, Tokens, Tune, layer_norm
from mmprompt_jax.models.mode import Mode


class TextTower(nn.Module):
    spec: EncoderSpec
    text_spec: TextSpec
    pooling: Literal["mean", "last"]
    projection: int = 0  # CLIP's output width.

    @nn.compact
    def __call__(self, batch: dict[str, Array], tune: Tune, mode: Mode) -> Float[Array, "B D"]:
        lengths = batch["text_length"]
        embed = TextEmbeddings(self.text_spec, self.spec.width, name="embeddings")
        tokens = embed(batch["tokens"], lengths, mode)
        wanted = lengths[:, None] - 1 if self.pooling == "last" else None
        states = Encoder(self.spec, name="encoder")(tokens, tune("text", tokens), mode, wanted)
        pooled = Tokens(states, tokens.mask).mean() if wanted is None else states[:, 0]
        return _project(pooled, self.projection)


class ImageTower(nn.Module):
    spec: EncoderSpec
    image_spec: ImageSpec
    embedding_norm: bool = False
    projection: int = 0

    @nn.compact
    def __call__(self, batch: dict[str, Array], tune: Tune, mode: Mode) -> Float[Array, "B D"]:
        embed = ImageEmbeddings(self.image_spec, self.spec.width, name="embeddings")
        tokens = embed(batch["patches"], mode)
        if self.embedding_norm:
            norm = layer_norm(self.spec.epsilon, jnp.float32, "embedding_norm")
            tokens = tokens.replace(states=norm(tokens.states))
        first = jnp.zeros((len(tokens.mask), 1), jnp.int32)
        states = Encoder(self.spec, name="encoder")(tokens, tune("image", tokens), mode, first)
        return _project(states[:, 0], self.projection)


class Towers(nn.Module):
    text: TextTower
    image: ImageTower

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        return {"text": self.text.spec, "image": self.image.spec}

    @property
    def width(self) -> int:
        return sum(tower.projection or tower.spec.width for tower in (self.text, self.image))

    def __call__(self, batch: dict[str, Array], tune: Tune, mode: Mode) -> Float[Array, "B D"]:
        """Joins the towers' outputs, each scaled to unit mean square, or zero where absent."""
        towers = (self.text, "tokens", MISSING_TEXT), (self.image, "patches", MISSING_IMAGE)
        halves = []
        for tower, needs, absent in towers:
            half = jnp.zeros((len(batch["case"]), tower.projection or tower.spec.width))
            if needs in batch:  # A micro-batch in which no row has the modality leaves it out.
                pooled = tower(batch, tune, mode)
                pooled *= jax.lax.rsqrt(jnp.square(pooled).mean(-1, keepdims=True) + 1e-12)
                half = jnp.where(batch["case"][:, None] == absent, half, pooled)
            halves.append(half)
        return jnp.concatenate(halves, axis=-1)


def _project(pooled: Float[Array, "B D"], width: int) -> Float[Array, "B width"]:
    return nn.Dense(width, use_bias=False, name="projection")(pooled) if width else pooled
