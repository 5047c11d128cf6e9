"""Shows a method that learns from what the missing rule hid: self-distillation, for any backbone.

The model is its own teacher. Its prediction for an example with nothing hidden is the target for
its prediction with an input hidden. Training thereby reads inputs that other methods never see.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mmprompt_jax import Method, Range
from mmprompt_jax.config import Settings
from mmprompt_jax.models.method import ForwardPass


class SelfDistillation(Method):
    """Draws the prediction for each masked example towards that for the unmasked one."""

    # Fields are settings: they are checked, stored with the run, and can be swept.
    weight: Annotated[float, Range(0)] = 1.0  # 0 turns the method off.
    temperature: Annotated[float, Range(0.01)] = 2.0  # A higher one softens both predictions.

    title = "Self-distillation"

    def applies(self, settings: Settings) -> bool:
        return self.weight > 0

    def unmasked_loss(self, masked: ForwardPass, unmasked: ForwardPass) -> Float[Array, "B"]:
        """Returns how far each prediction is from the teacher's, or 0 if nothing is hidden."""
        student = masked.logits
        teacher = jax.lax.stop_gradient(unmasked.logits)
        kind = masked.context.problem.task.kind
        if kind == "regression":
            loss = jnp.abs(student - teacher)[:, 0]
        elif kind == "multi_label":
            loss = self._divergence(_yes_and_no(student), _yes_and_no(teacher)).mean(axis=1)
        else:
            loss = self._divergence(student, teacher)
        is_masked = masked.context.case != unmasked.context.case
        return self.weight * jnp.where(is_masked, loss, 0)

    def _divergence(
        self, student: Float[Array, "... C"], teacher: Float[Array, "... C"]
    ) -> Float[Array, "..."]:
        """Returns KL(teacher || student), times T² so that its gradient keeps its size at any T."""
        log_student = jax.nn.log_softmax(student / self.temperature)
        log_teacher = jax.nn.log_softmax(teacher / self.temperature)
        divergence = optax.losses.kl_divergence_with_log_targets(log_student, log_teacher)
        return self.temperature**2 * divergence


def _yes_and_no(logits: Float[Array, "B C"]) -> Float[Array, "B C 2"]:
    """Returns each label's logit as a choice between two classes."""
    return jnp.stack([logits, jnp.zeros_like(logits)], axis=-1)
