"""The baseline of Querying as Prompt: every frame becomes a token before the text."""

from typing import Literal

from flax import linen as nn

from mmprompt_jax.config.settings import Settings
from mmprompt_jax.methods.query.frames import FrameReader, has_language_model
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.tokens import Tokens


class Concatenation(FrameReader):
    kind: Literal["concat"] = "concat"

    title = "Concatenation"

    def applies(self, settings: Settings) -> bool:
        return has_language_model(settings, is_asked_for=True)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return sum(x.frames for x in problem.features)

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        spec, rows = context.problem.encoders["text"], {}
        for name in (x.name for x in context.problem.features):
            # Only relative positions tell the order of rows that have no position of their own.
            is_ordered = self.frame_positions or not spec.longest
            frames = self.in_order(name, tokens[name]) if is_ordered else tokens[name]
            rows[f"{name} rows"] = self.projected(name, frames, spec.width)
        return rows | tokens
