"""Linear experts: a linear head for each modality, whose logits are combined. This is our design.

Each expert also has a loss of its own, on every row that has its modality. So none can lean on
another that may be absent, and with few rows they overfit less than one head on the joined outputs.
"""

import itertools
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config import defaults, sections
from mmprompt_jax.config.settings import Range, Settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method, is_vilt
from mmprompt_jax.tasks import objectives


def kind_of_experts(settings: Settings) -> Literal["none", "linear", "kernel", "stack"]:
    """Returns which head the settings ask for: these experts, `kernel.py` or the `stack` package.

    The last two are fitted on the encoders' outputs before any step, so nothing may be able to
    change those: neither fine-tuning, nor another method, nor any of the user's classes but a data
    source. Otherwise the experts are linear.
    """
    head = settings.head
    if not head.experts:
        return "none"
    if not (head.kernel or head.stack) or settings.backbone.trainable:
        return "linear"
    if any(section.use != settings.data.name for section in sections.user_sections(settings)):
        return "linear"
    if sections.methods(settings, defaults.METHODS.keys() - {"head"}):
        return "linear"
    return "kernel" if head.kernel else "stack"


class Experts(Method):
    """Replaces the head with an `ExpertHead`."""

    experts: bool = False
    dropout: Annotated[float, Range(0, 0.9)] = 0.3  # On each expert's input.

    title = "Experts"
    tree: ClassVar[str] = "experts"

    def applies(self, settings: Settings) -> bool:
        """Returns whether there are experts and they are linear, and refuses a second head."""
        if self.experts and settings.head.enlarged:
            raise UserError("head.experts and head.enlarged are two different heads. Choose one.")
        return kind_of_experts(settings) == "linear"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` if the backbone has no separate output for each modality."""
        if is_vilt(encoders, settings) or settings.data.template:
            raise UserError(
                "head.experts needs a tower for each modality, and this backbone joins them. "
                "Set head.experts=False, or name backbone.text and backbone.image."
            )

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return ExpertHead(len(problem.task.classes), self.dropout)


class ExpertHead(nn.Module):
    """Applies a linear classifier to each modality's output, and combines the present ones."""

    classes: int
    dropout: float

    @nn.compact
    def __call__(self, features: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        """Returns the logits for the towers' concatenated outputs, and adds each expert's loss."""
        task = context.problem.task
        modalities = context.problem.modalities
        mode = context.mode.replace(dropout_rate=self.dropout)
        widths = [context.tokens[name].states.shape[-1] for name in modalities]
        outputs = jnp.split(features, list(itertools.accumulate(widths[:-1])), axis=-1)

        expert_logits = []
        has_output = []
        for name, output in zip(modalities, outputs, strict=True):
            # An absent output is zero, unless a method has generated it.
            has_output.append(output.any(-1, keepdims=True))
            output = mode.dropout_at(output, f"head/{name}", jnp.arange(output.shape[-1]))
            logits = nn.Dense(self.classes, kernel_init=nn.initializers.zeros, name=name)(output)
            expert_logits.append(jnp.where(has_output[-1], logits, 0))
            if (labels := context.micro_batch.get("label")) is not None:
                loss = objectives.loss(task, logits, labels, context.class_weights)
                context.add_loss(jnp.where(context.has(name), loss, 0))

        # With one label, experts that agree should raise the confidence, so their sum is divided
        # by only the root of their number. A regression needs their mean. So do several labels,
        # whose log-odds would otherwise count a rare label's prior once for each expert.
        power = 0.5 if task.kind == "single_label" else 1
        return sum(expert_logits) / jnp.maximum(sum(has_output), 1) ** power
