"""Turns token ids and patches of pixels into vectors."""

import dataclasses

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int, UInt8

from mmprompt_jax.models.encoder import layer_norm
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens

normal = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class TextSpec:
    vocabulary: int
    positions: int
    epsilon: float | None  # None for no LayerNorm.


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    patch: int  # The side of a patch, in pixels.
    grid: int  # The side of the table of positions, in patches.
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


class TextEmbeddings(nn.Module):
    """BERT's. Its constant token-type vector is folded into the positions when loading."""

    spec: TextSpec
    width: int

    @nn.compact
    def __call__(self, ids: Int[Array, "B T"], lengths: Int[Array, "B"], mode: Mode) -> Tokens:
        words = self.param("words", normal, (self.spec.vocabulary, self.width))
        positions = self.param("positions", normal, (self.spec.positions, self.width))
        places = jnp.arange(ids.shape[1])[None]
        x = jnp.take(words, ids, axis=0, mode="clip") + positions[: ids.shape[1]]
        if self.spec.epsilon is not None:
            x = layer_norm(self.spec.epsilon, jnp.float32, "norm")(x)
        return Tokens(mode.dropout(x, "/".join(self.path), places), places < lengths[:, None])


class ImageEmbeddings(nn.Module):
    """ViT's: a class token and then the patches, row by row."""

    spec: ImageSpec
    width: int

    @nn.compact
    def __call__(
        self,
        patches: UInt8[Array, "B P pixels"],
        mode: Mode,
        grids: Int[Array, "B 2"] | None = None,
        white: Bool[Array, "B"] | None = None,
    ) -> Tokens:
        """With `grids`, each image has its own patch rows and columns, and is padded to P."""
        spec = self.spec
        class_token = self.param("class_token", normal, (self.width,))
        positions = self.param("positions", normal, (1 + spec.grid**2, self.width))
        if white is not None:
            patches = jnp.where(white[:, None, None], jnp.uint8(255), patches)
        mean, std = (jnp.tile(jnp.array(x), spec.patch**2) for x in (spec.mean, spec.std))
        x = nn.Dense(self.width, dtype=mode.dtype, name="projection")((patches / 255 - mean) / std)

        rows, count = patches.shape[:2]
        places = jnp.arange(1 + count)[None]
        if grids is None:
            x, mask = x + positions[1:], jnp.ones((rows, 1 + count), bool)
        else:
            x += _resampling(grids, count, spec.grid) @ positions[1:]
            real = grids.prod(-1, keepdims=True)
            mask = (places <= real) & (real > 0)
        first = jnp.broadcast_to(class_token + positions[0], (rows, 1, self.width))
        x = jnp.concatenate([first, x], axis=1)
        return Tokens(mode.dropout(x, "/".join(self.path), places), mask)


def _resampling(grids: Int[Array, "B 2"], count: int, side: int) -> Float[Array, "B P table"]:
    """Weights that resize a square table to each image's grid: bilinear, with aligned corners."""

    def along(place: Int[Array, "B P"], size: Int[Array, "B 1"]) -> Float[Array, "B P side"]:
        source = place * (side - 1) / jnp.maximum(size - 1, 1)
        return jnp.maximum(1 - jnp.abs(source[..., None] - jnp.arange(side)), 0)

    down, across = grids[:, :1], jnp.maximum(grids[:, 1:], 1)
    row, column = jnp.divmod(jnp.arange(count), across)
    weights = along(row, down)[..., :, None] * along(column, across)[..., None, :]
    return weights.reshape(len(grids), count, side * side)
