"""A reconstruction of the Flamingo baseline (Alayrac et al., 2022) of Querying as Prompt.

A Perceiver resampler sums up each modality, and the text reads the result through gated
cross-attention before the language model's layers. docs/qap.md lists which parts are our choice.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Natural, Range, Settings
from mmprompt_jax.methods.prompts import layer_range
from mmprompt_jax.methods.query.blocks import Attention, FeedForward, Norm, Rows
from mmprompt_jax.methods.query.frames import LatentReader, shown
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import Tokens, Tuning


class _Block(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: FeedForward

    @classmethod
    def new(cls, name: str, spec: EncoderSpec) -> "_Block":
        attention = Norm.new(f"{name}_attention", spec), Attention.new(name, spec)
        return cls(*attention, Norm.new(f"{name}_mlp", spec), FeedForward.new(name, spec))


class Flamingo(LatentReader):
    kind: Literal["flamingo"] = "flamingo"
    first_layer: Natural = 0  # The layers with cross-attention before them, both ends included.
    last_layer: Natural | None = None  # By default the model's last.
    gate_start: Annotated[float, Range(0, 3)] = 0.0

    title = "Flamingo"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        self.layers(encoders["text"])

    def layers(self, spec: EncoderSpec) -> range:
        last = spec.depth - 1 if self.last_layer is None else self.last_layer
        return layer_range("query", self.first_layer, last, spec.depth, spec.depth - 1)

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec = context.problem.encoders[encoder]
        summaries = {x[0]: self._resampled(*x, spec) for x in self.inputs(context)}
        if not summaries:
            return {}
        layers, start = self.layers(spec), nn.initializers.constant(self.gate_start)
        gates = jnp.tanh(self.param("gates", start, (len(layers), len(summaries), 2)))
        tunings = {}
        for layer, own_gates in zip(layers, gates, strict=True):
            blocks = [_Block.new(f"{name}_gated_{layer}", spec) for name in summaries]
            tunings[layer] = Tuning(before=Partial(_read, own_gates, blocks, [*summaries.values()]))
        return tunings

    def _resampled(self, name: str, rows: Rows, frames: Tokens, spec: EncoderSpec) -> Tokens:
        for prefix in (f"{name}_resampler_{layer}" for layer in range(self.depth)):
            block = _Block.new(prefix, spec)
            source = frames.replace(states=Norm.new(f"{prefix}_frames", spec)(frames.states))
            queries = block.attention_norm(rows)
            rows += block.attention(queries, Tokens.join([source, Tokens.of(queries)]))
            rows += block.mlp(block.mlp_norm(rows))
        return shown(Norm.new(f"{name}_resampled", spec)(rows), frames)


def _read(
    gates: Float[Array, "modalities 2"],
    blocks: Sequence[_Block],
    summaries: Sequence[Tokens],
    tokens: Tokens,
) -> Tokens:
    x = tokens.states
    for gate, block, summary in zip(gates.astype(x.dtype), blocks, summaries, strict=True):
        read = x + gate[0] * block.attention(block.attention_norm(x), summary)
        read += gate[1] * block.mlp(block.mlp_norm(read))
        # Padding stays as it is, since DeBERTa's convolution needs it to be zero.
        x = jnp.where((tokens.mask & summary.mask[:, :1])[..., None], read, x)
    return tokens.replace(states=x)
