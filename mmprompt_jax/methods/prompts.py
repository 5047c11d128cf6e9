"""Missing-aware prompts (Lee et al., CVPR 2023): one learned prompt for each case and layer."""

from typing import Annotated, Literal

import jax
from flax import linen as nn

from mmprompt_jax.methods.prompting import PromptTable, mix
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.tokens import Tokens, Tuning


class MissingAwarePrompts(PromptTable):
    sharing: Annotated[Literal["case"], "Prompt sharing"] = "case"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, cases = context.problem.encoders[encoder], context.problem.cases
        table = self.param(encoder, self.start_values, (cases, *self.shape(spec)))
        return self.attach(mix(jax.nn.one_hot(context.case, cases), table), spec)
