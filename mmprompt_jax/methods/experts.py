"""A linear head for each modality, whose logits are summed.

Each also has a loss of its own, on every row that has its modality. So none can lean on another
that may be absent, and with few rows they overfit less than one head on the joined outputs.
"""

import itertools
from collections.abc import Mapping
from typing import Annotated, ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config import defaults, sections
from mmprompt_jax.config.settings import Range, Settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.tasks import objectives


def are_kernels(settings: Settings) -> bool:
    """Kernel experts remember the encoders' outputs, so nothing may be able to change those."""
    if not (settings.head.experts and settings.head.kernel) or settings.backbone.trainable:
        return False
    has_own_code = any(x.use != settings.data.name for x in sections.of_user(settings))
    return not (has_own_code or sections.methods(settings, defaults.METHODS.keys() - {"head"}))


class Experts(Method):
    experts: bool = False
    dropout: Annotated[float, Range(0, 0.9)] = 0.3  # Of what each of them reads.

    title = "Experts"
    tree: ClassVar[str] = "experts"

    def applies(self, settings: Settings) -> bool:
        if self.experts and settings.head.enlarged:
            raise UserError("head.experts and head.enlarged are two different heads. Choose one.")
        return self.experts and not are_kernels(settings)

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if "joint" in encoders or settings.data.template:
            raise UserError(
                "head.experts needs a tower for each modality, and this backbone joins them. "
                "Set head.experts=False, or name backbone.text and backbone.image."
            )

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return ExpertHead(len(problem.task.classes), self.dropout)


class ExpertHead(nn.Module):
    classes: int
    dropout: float

    @nn.compact
    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        task, names = context.problem.task, context.problem.modalities
        ends = itertools.accumulate(context.tokens[name].states.shape[-1] for name in names)
        mode, opinions, counts = context.mode.replace(dropout_rate=self.dropout), [], []
        for name, own in zip(names, jnp.split(x, list(ends)[:-1], -1), strict=True):
            # An absent output is zero, unless a method has generated it.
            counts.append(own.any(-1, keepdims=True))
            own = mode.dropout_at(own, f"head/{name}", jnp.arange(own.shape[-1]))
            logits = nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name=name)(own)
            opinions.append(jnp.where(counts[-1], logits, 0))
            if "label" in context.batch:
                loss = objectives.loss(task, logits, context.batch["label"], context.class_weights)
                context.add_loss(jnp.where(context.has(name), loss, 0))
        # Several opinions make one more certain. But a number has to be their mean, and so do
        # log-odds, which would otherwise count a rare label's prior several times.
        power = 0.5 if task.kind == "single_label" else 1
        return sum(opinions) / jnp.maximum(sum(counts), 1) ** power
