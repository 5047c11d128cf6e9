"""Defines the whole model: a pretrained backbone, the methods that adapt it, and a head."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, UInt8

from data_pipelines.batching.collate import with_inputs_nested
from data_pipelines.batching.image_patches import JOINED
from data_pipelines.batching.unmasked import UNMASKED, unmasked_batch
from data_pipelines.errors import UserError
from mmprompt_jax.models.context import Arrays, Batch, Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import ForwardPass, Path, reads_unmasked
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.packing import gather


class Output(NamedTuple):
    """Holds the result of a forward pass."""

    logits: Float[Array, "B C"]
    penalty: Float[Array, "B"]  # What the methods add to each example's loss.


@dataclasses.dataclass(frozen=True)
class Child:
    """Holds a module with the name of its tree of parameters.

    Flax would name a module in a tuple by its index, which changes as others come and go.
    """

    name: str
    module: nn.Module

    def bind(self, parent: nn.Module) -> nn.Module:
        """Returns the module as a submodule of `parent`, under this name."""
        return self.module.clone(parent=parent, name=self.name)


class Fusion(nn.Module):
    """The base class of backbones, which encode all of an example's inputs into one vector.

    There are three: `Vilt`, `Towers` and `LanguageModel`.
    """

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        """The architecture of each transformer that methods can tune, by its name."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The length of the vector that it returns for an example."""
        raise NotImplementedError

    @property
    def packable(self) -> dict[str, EncoderSpec]:
        """All the transformers that it runs, or none if one of them cannot pack its input."""
        return self.encoders

    @nn.nowrap
    def unfreezes(self, path: Path) -> str | None:
        """Returns a parameter's optimiser group if it trains whatever the method, or else None."""
        return None

    @nn.nowrap
    def with_towers(self, towers: tuple[Child, ...]) -> "Fusion":
        """Returns the backbone with further towers, whose sizes are known only from the data."""
        return self

    @nn.nowrap
    def expand_candidates(self, batch: Batch, mode: Mode) -> tuple[Batch, Mode]:
        """Returns the batch and the mode with a row for each candidate answer of each example."""
        return batch, mode

    def __call__(self, context: Context) -> Float[Array, "B D"]:
        """Returns the features that the head reads, which `Method.head` describes."""
        raise NotImplementedError


class Network(nn.Module):
    """Computes logits from a micro-batch.

    Its parameters have the top-level trees "backbone" and "head", and one for each method.
    """

    problem: Problem
    backbone: Fusion
    head: nn.Module
    methods: tuple[Child, ...] = ()

    def __call__(self, batch: Batch, mode: Mode = Mode()) -> Output:  # noqa: B008
        """Returns each example's logits, and what the methods add to its loss."""
        output, _ = self.with_method_losses(batch, mode)
        return output

    def with_method_losses(
        self, batch: Batch, mode: Mode
    ) -> tuple[Output, dict[str, Float[Array, "B"]]]:
        """Returns the output, and its penalty split up by the method, or "head", that added it."""
        logits, losses = self.each_candidate(batch, mode)
        penalty = sum(losses.values(), jnp.zeros(len(logits)))
        if logits.shape[1] == 1:
            return Output(logits[:, 0], penalty), losses
        # In multiple choice, the head says "Yes" or "No" to each candidate.
        log_odds_of_yes = logits[..., 0] - logits[..., 1]
        return Output(log_odds_of_yes, penalty), losses

    def each_candidate(
        self, batch: Batch, mode: Mode
    ) -> tuple[Float[Array, "B candidates C"], dict[str, Float[Array, "B"]]]:
        """Returns the logits of each candidate answer, and the losses that methods have added.

        Only a multiple-choice question has more than one candidate.
        """
        rows = len(batch["case"])
        context, _, logits = self.run(batch, mode)
        losses = {
            caller: jnp.broadcast_to(loss, len(logits)).reshape(rows, -1).mean(1)
            for caller, loss in context.losses.items()
        }
        return logits.reshape(rows, -1, logits.shape[-1]), losses

    @nn.nowrap
    def run(self, batch: Batch, mode: Mode) -> ForwardPass:
        """Runs the backbone and the head, and in training each method's `unmasked_loss`.

        The unmasked rows get a pass of their own after the logits are computed, so they can change
        nothing but the loss.

        Raises:
            UserError: If a method needs the unmasked rows, and a training batch lacks them.
        """
        masked = self._forward_pass(batch, mode)
        methods = [method for method in masked.context.methods if reads_unmasked(method)]
        is_training = "weight" in batch
        if not (methods and is_training):
            return masked
        if UNMASKED not in batch:
            raise UserError(
                f"{methods[0].title} needs the entry {UNMASKED!r} in a training batch. Pass on "
                "all the entries that Setup.batches() gives."
            )
        unmasked = masked
        if batch[UNMASKED]:  # It is empty in a blank batch, which hides nothing.
            unmasked = self._forward_pass(unmasked_batch(batch), mode.replace(dropout_keys=None))
        for method in methods:
            context = masked.context.for_caller(method.name)
            context.add_loss(method.unmasked_loss(masked._replace(context=context), unmasked))
        return masked

    @nn.nowrap
    def _forward_pass(self, batch: Batch, mode: Mode) -> ForwardPass:
        """Runs the backbone and then the head, once."""
        context = self.context(batch, mode)
        features = self.backbone(context)
        return ForwardPass(context, features, self.head(features, context))

    def features(self, batch: Batch, mode: Mode) -> tuple[Float[Array, "B D"], None]:
        """Returns the pair (features that the head reads, None).

        It is a pair so that the features are at index 0, as the logits are in an `Output`.
        """
        return self.backbone(self.context(batch, mode)), None

    @nn.compact
    def context(self, batch: Batch, mode: Mode) -> Context:
        """Returns the context of a forward pass, with every input as padded arrays."""
        methods = [child.bind(self) for child in self.methods]
        batch = with_inputs_nested(batch)
        batch.pop(UNMASKED, None)  # No hook of this pass may see what is hidden from it.
        inputs = batch["inputs"]
        for name, joined in batch.pop(JOINED, {}).items():
            inputs[name] = {**inputs[name], "patches": _padded_patches(joined)}
        inputs.update(jax.tree.map(_zeros_for_unread, batch.pop("unread", {})))
        cached = batch.pop("cached_activations", {})
        class_weights = batch.pop("class_weights", ())
        batch, mode = self.backbone.expand_candidates(batch, mode)
        return Context(
            self.problem,
            batch,
            mode,
            methods,
            cached_activations=cached,
            class_weights=class_weights,
        )


def _padded_patches(joined: Arrays) -> UInt8[Array, "B P pixels"]:
    """Returns each row's patches, from images that reached the devices joined without padding."""
    values = joined["values"]  # [devices, patches, pixels]
    indices = joined["indices"]  # [B, P]
    patches = gather(values, indices.reshape(len(values), -1))
    return patches.reshape(*indices.shape, -1)


def _zeros_for_unread(shape_only: Array) -> Array:
    """Returns zeros to trace an encoder with, in place of an input that the cache makes needless.

    Such an input is sent as its shape with a last axis of length 0, which takes no memory.
    """
    return jnp.zeros(shape_only.shape[:-1], shape_only.dtype)
