"""Towers that run another tower on each part of an input: frames of a video, windows of a sound."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool

from mmprompt_jax.models.context import Arrays, Context
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.models.towers import Tower


class InParts(Tower):
    """Has the inner tower's parameters, under the same paths, and none of its own."""

    inner: Tower

    def setup(self) -> None:
        nn.share_scope(self, self.inner)

    @property
    def pretrained(self) -> bool:  # type: ignore[override]
        return self.inner.pretrained

    @property
    def patch(self) -> int:  # type: ignore[override]
        return self.inner.patch

    @property
    def width(self) -> int:
        return self.inner.width

    @property
    def layers(self) -> EncoderSpec | None:
        return self.inner.layers

    @nn.nowrap
    def read_weights(self) -> dict[str, Any]:
        return self.inner.read_weights()

    def each(
        self, modality: str, context: Context, parts: Arrays, real: Bool[Array, "B K"]
    ) -> Tokens:
        """Takes arrays [B, K, ...]. To the inner tower and to methods, each part is a row."""
        rows, count = real.shape

        def repeated(x: Any) -> Any:
            has_rows = jnp.shape(x)[:1] == (rows,)
            return jnp.repeat(x, count, axis=0) if has_rows else x

        batch = jax.tree.map(repeated, {**context.batch, modality: None})
        batch[modality] = {name: x.reshape(-1, *x.shape[2:]) for name, x in parts.items()}
        mode = context.mode
        if mode.dropout_keys is not None:  # Each part draws a mask of its own.
            keys = mode.dropout_keys[:, None] + jnp.arange(count, dtype=jnp.uint32) * 0x3779B9
            mode = mode.replace(dropout_keys=keys.ravel())
        own = dataclasses.replace(
            context,
            batch=batch,
            mode=mode,
            tokens=jax.tree.map(repeated, context.tokens),
            shared=jax.tree.map(repeated, context.shared),
            losses=[],
            counted=real.ravel(),
        )
        tokens = self.inner(modality, own)
        for loss in own.losses:
            context.add_loss(loss.reshape(rows, count).sum(1) / jnp.maximum(real.sum(1), 1))
        mask = (tokens.mask & real.reshape(-1, 1)).reshape(rows, -1)
        return Tokens(tokens.states.reshape(*mask.shape, -1), mask)


class VideoTower(InParts):
    """Reads `patches` [B, frames, P, pixels] and `length` [B], the number of real frames."""

    def __call__(self, modality: str, context: Context) -> Tokens:
        patches, lengths = (context.batch[modality][key] for key in ("patches", "length"))
        real = jnp.arange(patches.shape[1]) < lengths[:, None]
        return self.each(modality, context, {"patches": patches}, real)


class SoundTower(InParts):
    """Reads `waveform` [B, samples] and `length` [B], and hears all of it, a window at a time."""

    window: int = 30 * 16_000  # In samples: the most that the inner tower takes.

    def __call__(self, modality: str, context: Context) -> Tokens:
        waveform, lengths = (context.batch[modality][key] for key in ("waveform", "length"))
        rows, samples = waveform.shape
        window = min(self.window, samples)
        windows = jnp.pad(waveform, [(0, 0), (0, -samples % window)]).reshape(rows, -1, window)
        lengths = (lengths[:, None] - window * jnp.arange(windows.shape[1])).clip(0, window)
        return self.each(modality, context, {"waveform": windows, "length": lengths}, lengths > 0)
