"""Querying as Prompt (Liang et al., CVPR 2024), rebuilt from its supplement.

Each modality's prompt goes before the text, and looks up that modality's frames through a Text
Conditioned Resampler. docs/qap.md lists which parts are our choice.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import jax.numpy as jnp
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Natural, Range, Settings
from mmprompt_jax.methods.prompts import layer_range
from mmprompt_jax.methods.query.blocks import Attention, Rows
from mmprompt_jax.methods.query.frames import FrameReader, has_language_model
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import Linear, NewLinear, Tokens, Tuning


class Querying(FrameReader):
    kind: Literal["linear", "attention", "none"] = "linear"  # The resampler's form.
    length: Annotated[int, Range(1, 64)] = 1  # Prompt rows for each modality.
    first_layer: Natural = 0  # The layers with a resampler, both ends included.
    last_layer: Natural | None = None  # By default the end of the first half.
    gate_start: Annotated[float, Range(0, 3)] = 0.0  # Before its tanh. At 0 it hides the features.

    @property
    def title(self) -> str:
        return "Querying" + " by attention" * (self.kind == "attention")

    def applies(self, settings: Settings) -> bool:
        return has_language_model(settings, self != Querying()) and self.kind != "none"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        self.layers(encoders["text"])

    def layers(self, spec: EncoderSpec) -> range:
        """The last layer is ruled out, since the text reads a resampler's result in the next."""
        return layer_range("query", self.first_layer, self.last_layer, spec.depth, spec.depth - 2)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return len(problem.features) * self.length

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        if not context.problem.features:
            return tokens
        shape = self.added_tokens("text", context.problem), context.problem.encoders["text"].width
        prompts = self.param("prompts", normal, shape)
        return tokens | {
            "query rows": Tokens.of(jnp.broadcast_to(prompts, (len(context.case), *shape)))
        }

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, names = context.problem.encoders[encoder], [x.name for x in context.problem.features]
        if not names:
            return {}
        layers, start = self.layers(spec), nn.initializers.constant(self.gate_start)
        gates = jnp.tanh(self.param("gates", start, (len(layers), len(names))))
        readers = [self._readers(name, context.tokens[name], spec) for name in names]
        rows, text_length = len(names) * self.length, context.tokens["text"].mask.shape[1]
        resample = functools.partial(_resample, rows=rows, text_length=text_length)
        return {
            layer: Tuning(after_attention=Partial(resample, own_gates, own_readers))
            for layer, own_gates, *own_readers in zip(layers, gates, *readers, strict=True)
        }

    def _readers(self, name: str, frames: Tokens, spec: EncoderSpec) -> list[Partial]:
        """Returns, for each layer, the function from a prompt's rows to what they find."""
        layers, width, channels = self.layers(spec), spec.width, frames.states.shape[-1]
        if self.frame_positions:
            frames = self.in_order(name, frames)
        if self.kind == "linear":
            maps = (NewLinear(name=f"{name}_{layer}")(channels, width) for layer in layers)
            return [Partial(read_linearly, linear, frames) for linear in maps]
        frames = self.projected(name, frames, width)
        attentions = (Attention.new(f"{name}_{layer}", spec) for layer in layers)
        return [Partial(_read_by_attention, attention, frames) for attention in attentions]


def read_linearly(linear: Linear, frames: Tokens, rows: Rows) -> Rows:
    """Attends with one head, whose keys and values are both `linear(frames)`.

    The map is applied to the query and to the result in place of every frame, which is equal (its
    bias shifts all scores alike), and makes the cost all but independent of the number of frames.
    """
    channels, width = linear.kernel.shape
    query = rows @ linear.kernel.T * (channels / width) ** 0.5  # For scores over sqrt(width).
    values = frames.states[:, :, None]
    pooled = plain_attention(query[:, :, None], values, values, frames.mask[:, None])
    return _unless_absent(linear(pooled[:, :, 0]), frames)


def _read_by_attention(attention: Attention, frames: Tokens, rows: Rows) -> Rows:
    return _unless_absent(attention(rows, frames), frames)


def _unless_absent(found: Rows, frames: Tokens) -> Rows:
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
