"""A reconstruction of the Q-Former baseline (Li et al., 2023) of Querying as Prompt.

A small transformer turns each modality's frames into a fixed number of tokens before the text.
docs/qap.md lists which parts are our choice.
"""

from typing import Literal

from flax import linen as nn

from mmprompt_jax.methods.query.blocks import Attention, FeedForward, Norm, Rows
from mmprompt_jax.methods.query.frames import LatentReader, shown
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.tokens import NewLinear, Tokens


class QFormer(LatentReader):
    kind: Literal["qformer"] = "qformer"

    title = "Q-Former"

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return len(problem.features) * self.latents

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        spec = context.problem.encoders["text"]
        return {f"{x[0]} rows": self._queried(*x, spec) for x in self.inputs(context)} | tokens

    def _queried(self, name: str, rows: Rows, frames: Tokens, spec: EncoderSpec) -> Tokens:
        frames = frames.replace(states=Norm.new(f"{name}_frames", spec)(frames.states))
        rows = Norm.new(f"{name}_latents", spec)(rows)
        for layer in range(self.depth):
            own, cross, mlp = (f"{name}_{part}_{layer}" for part in ("self", "cross", "mlp"))
            rows = Norm.new(own, spec)(rows + Attention.new(own, spec)(rows, Tokens.of(rows)))
            if layer % 2 == 0:  # As in BLIP-2.
                rows = Norm.new(cross, spec)(rows + Attention.new(cross, spec)(rows, frames))
            rows = Norm.new(mlp, spec)(rows + FeedForward.new(mlp, spec)(rows))
        return shown(NewLinear(name=f"{name}_output")(spec.width, spec.width)(rows), frames)
