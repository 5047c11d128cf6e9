"""Querying as Prompt (Liang et al., CVPR 2024), rebuilt from its supplement, and a baseline.

Each turns features into rows that go before the text. docs/qap.md lists which parts are our choice.
"""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import QuerySettings
from mmprompt_jax.methods.linear import Linear, NewLinear
from mmprompt_jax.models.answering import Frames
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec, Tokens, Tuning

Rows = Float[Array, "B L D"]


class Queries(nn.Module):
    """Each modality's prompt looks up its frames, through a Text Conditioned Resampler."""

    settings: QuerySettings
    spec: EncoderSpec
    modalities: tuple[str, ...]

    @nn.compact
    def __call__(
        self, frames: Mapping[str, Frames], text_length: int
    ) -> tuple[Tokens, list[Tuning]]:
        settings, spec, count = self.settings, self.spec, len(self.modalities)
        layers = settings.layers(spec.depth)
        prompts = self.param("prompts", normal, (count * settings.length, spec.width))
        start = nn.initializers.constant(settings.gate_start)
        gates = jnp.tanh(self.param("gates", start, (len(layers), count)))
        readers = [self._readers(name, frames[name], layers) for name in self.modalities]
        resample = functools.partial(_resample, rows=len(prompts), text_length=text_length)
        tunings = [Tuning()] * spec.depth
        for layer, own_gates, *own_readers in zip(layers, gates, *readers, strict=True):
            tunings[layer] = Tuning(after_attention=Partial(resample, own_gates, own_readers))
        states = jnp.broadcast_to(prompts, (len(frames[self.modalities[0]].mask), *prompts.shape))
        return Tokens(states, jnp.ones(states.shape[:2], bool)), tunings

    @nn.nowrap
    def _readers(self, name: str, frames: Frames, layers: range) -> list[Partial]:
        """Returns, for each layer, the function from a prompt's rows to what they find."""
        width, channels = self.spec.width, frames.values.shape[-1]
        if self.settings.frame_positions:
            frames = _in_order(self, name, frames)
        if self.settings.kind == "linear":
            maps = (NewLinear(name=f"{name}_{layer}")(channels, width) for layer in layers)
            return [Partial(read_linearly, linear, frames) for linear in maps]
        frames = _projected(name, frames, width)
        read = functools.partial(_read_by_attention, heads=self.spec.heads)
        parts = "query", "key", "value", "output"
        return [
            Partial(read, [NewLinear(name=f"{name}_{n}_{x}")(width, width) for x in parts], frames)
            for n in layers
        ]


class Concatenation(nn.Module):
    """The baseline: every frame becomes a token."""

    spec: EncoderSpec
    modalities: tuple[str, ...]
    frame_positions: bool

    @nn.compact
    def __call__(
        self, frames: Mapping[str, Frames], text_length: int
    ) -> tuple[Tokens, list[Tuning]]:
        parts = []
        for name in self.modalities:
            own = _in_order(self, name, frames[name]) if self.frame_positions else frames[name]
            parts.append(_projected(name, own, self.spec.width))
        prefix = Tokens(*(jnp.concatenate(x, axis=1) for x in zip(*parts, strict=True)))
        return prefix, [Tuning()] * self.spec.depth


def read_linearly(linear: Linear, frames: Frames, rows: Rows) -> Rows:
    """Attends with one head, whose keys and values are both `linear(frames)`.

    The map is applied to the query and to the result in place of every frame, which is equal (its
    bias shifts all scores alike), and makes the cost all but independent of the number of frames.
    """
    channels, width = linear.kernel.shape
    query = rows @ linear.kernel.T * (channels / width) ** 0.5  # For scores over sqrt(width).
    values = frames.values[:, :, None]
    pooled = plain_attention(query[:, :, None], values, values, frames.mask[:, None])
    return _unless_absent(linear(pooled[:, :, 0]), frames)


def _read_by_attention(maps: Sequence[Linear], frames: Frames, rows: Rows, heads: int) -> Rows:
    query, key, value, output = maps
    projected = query(rows), key(frames.values), value(frames.values)
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in projected)
    attended = plain_attention(q, k, v, frames.mask[:, None])
    return _unless_absent(output(attended.reshape(rows.shape)), frames)


def _unless_absent(found: Rows, frames: Frames) -> Rows:
    return jnp.where(frames.mask.any(-1)[:, None, None], found, 0)


def _resample(
    gates: Float[Array, "modalities"],
    readers: Sequence[Partial],
    states: Float[Array, "B S D"],
    rows: int,
    text_length: int,
) -> Float[Array, "B S D"]:
    # Counted from the end, since missing-aware prompts join the sequence in front.
    first = states.shape[1] - text_length - rows
    prompts = jnp.split(states[:, first : first + rows].astype(jnp.float32), len(readers), axis=1)
    found = [gate * read(own) for gate, read, own in zip(gates, readers, prompts, strict=True)]
    update = jnp.concatenate(found, axis=1).astype(states.dtype)
    return states + jnp.pad(update, [(0, 0), (first, text_length), (0, 0)])


def _in_order(module: nn.Module, name: str, frames: Frames) -> Frames:
    positions = module.param(f"{name}_positions", normal, frames.values.shape[1:])
    return frames._replace(values=frames.values + positions)


def _projected(name: str, frames: Frames, width: int) -> Frames:
    linear = NewLinear(name=f"{name}_input")(frames.values.shape[-1], width)
    return frames._replace(values=linear(frames.values))
