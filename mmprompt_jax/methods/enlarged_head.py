"""The paper's control: no prompts, and a head with as many more parameters as they would have."""

import math
from collections.abc import Mapping
from typing import ClassVar

from flax import linen as nn

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Settings
from mmprompt_jax.methods.prompts import Prompts
from mmprompt_jax.models.context import Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method


class EnlargedHead(Method):
    enlarged: bool = False

    title = "Enlarged head"
    tree: ClassVar[str] = "enlarged_head"
    also_reads: ClassVar[tuple[str, ...]] = ("prompt",)

    def applies(self, settings: Settings) -> bool:
        if self.enlarged and settings.data.template:
            raise UserError("head.enlarged is for image-text models, so not with data.template.")
        if self.enlarged and settings.prompt.kind != "none":
            raise UserError("head.enlarged replaces the prompts: set prompt.kind=none with it.")
        return self.enlarged

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        _replaced(settings).check(encoders, settings)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        shapes = map(_replaced(settings).shape, problem.encoders.values())
        # A hidden unit has a weight for each input and class, a bias, and a LayerNorm's two.
        each = head.hidden // 2 + head.classes + 3
        added = round(problem.cases * sum(map(math.prod, shapes)) / each)
        return head.clone(hidden=head.hidden + added)


def _replaced(settings: Settings) -> Prompts:
    prompt = settings.prompt
    return Prompts("input", prompt.length, prompt.first_layer, prompt.last_layer)
