"""Runs a tower on each part of an input: the frames of a video, or the windows of a sound."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from data_pipelines.batching.batches import PACKS
from mmprompt_jax.models.context import Arrays, Context
from mmprompt_jax.models.tokens import Tokens, resized

BoundTower = Callable[[str, Context], Tokens]  # A `Tower` that has its parameters.


def encode_video(tower: BoundTower, modality: str, context: Context) -> Tokens:
    """Returns an image tower's tokens for all the frames of each video, one after another.

    It reads "patches" [B, frames, P, pixels], and "mask" [B, frames], which marks the real frames.
    """
    video = context.inputs[modality]
    return _encode_parts(tower, modality, context, {"patches": video["patches"]}, video["mask"])


def encode_sound(
    tower: BoundTower, modality: str, context: Context, window: int = 30 * 16_000
) -> Tokens:
    """Returns an audio tower's tokens for each whole sound, encoded `window` samples at a time.

    It reads "waveform" [B, samples], and "length" [B], the number of real samples.
    """
    sound = context.inputs[modality]
    rows, samples = sound["waveform"].shape
    window_count = (samples + window - 1) // window
    window = jax.core.min_dim(window, samples)  # Unlike `min`, it takes an export's symbolic sizes.
    windows = resized(sound["waveform"], window_count * window).reshape(rows, window_count, window)
    lengths = (sound["length"][:, None] - window * jnp.arange(window_count)).clip(0, window)
    parts = {"waveform": windows, "length": lengths}
    return _encode_parts(tower, modality, context, parts, lengths > 0)


def _encode_parts(
    tower: BoundTower, modality: str, context: Context, parts: Arrays, is_real: Bool[Array, "B K"]
) -> Tokens:
    """Runs a tower on arrays [B, K, ...], and joins the tokens of each example's K parts.

    A loss that a method adds within the tower is averaged over the example's real parts.
    """
    rows, part_count = is_real.shape
    parts_context = _context_by_part(modality, context, parts, is_real)
    tokens = tower(modality, parts_context)
    for caller, loss in parts_context.losses.items():
        mean_loss = loss.reshape(rows, part_count).sum(1) / jnp.maximum(is_real.sum(1), 1)
        context.for_caller(caller).add_loss(mean_loss)
    mask = (tokens.mask & is_real.reshape(-1, 1)).reshape(rows, -1)
    return Tokens(tokens.states.reshape(*mask.shape, -1), mask)


def _context_by_part(
    modality: str, context: Context, parts: Arrays, is_real: Bool[Array, "B K"]
) -> Context:
    """Returns a context of B * K rows, in which the tower and the methods see a part as a row."""
    rows, part_count = is_real.shape

    def repeat_for_parts(leaf: Any) -> Any:
        has_rows = jnp.shape(leaf)[:1] == (rows,)
        return jnp.repeat(leaf, part_count, axis=0) if has_rows else leaf

    other_inputs = {**context.inputs, modality: None}
    batch = jax.tree.map(repeat_for_parts, {**context.micro_batch, "inputs": other_inputs})
    batch["inputs"][modality] = {
        key: array.reshape(-1, *array.shape[2:]) for key, array in parts.items()
    }
    if modality in batch.get(PACKS, ()):
        pack, live = batch[PACKS][modality]
        batch[PACKS] = {modality: (pack, live & is_real.ravel())}
    mode = context.mode
    if mode.dropout_keys is not None:  # Each part draws a mask of its own.
        keys = mode.dropout_keys[:, None] + jnp.arange(part_count, dtype=jnp.uint32) * 0x3779B9
        mode = mode.replace(dropout_keys=keys.ravel())
    return dataclasses.replace(
        context,
        micro_batch=batch,
        mode=mode,
        tokens=jax.tree.map(repeat_for_parts, context.tokens),
        shared=jax.tree.map(repeat_for_parts, context.shared),
        losses={},
        counted=is_real.ravel(),
    )
