"""A language model, the methods that show it other modalities and adapt it, and a head."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float

from mmprompt_jax.models.classifier import Output
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import Tokens, Tuning
from mmprompt_jax.models.language import LanguageModel, Text
from mmprompt_jax.models.mode import Mode


class Frames(NamedTuple):
    """The features of one modality. An example that lacks it has no real frame."""

    values: Float[Array, "B frames channels"]
    mask: Bool[Array, "B frames"]


class AnswerHead(nn.Module):
    """Has no parameters: an answer's vector is the mean embedding of its tokens."""

    answers: tuple[tuple[int, ...], ...]

    def __call__(
        self, state: Float[Array, "B D"], words: Float[Array, "words D"]
    ) -> Float[Array, "B C"]:
        ids = np.zeros((len(self.answers), max(map(len, self.answers))), np.int32)
        shares = np.zeros(ids.shape, np.float32)
        for number, answer in enumerate(self.answers):
            ids[number, : len(answer)], shares[number, : len(answer)] = answer, 1 / len(answer)
        return state @ (words[ids] * shares[..., None]).sum(1).T


class LinearHead(nn.Module):
    outputs: int

    @nn.compact
    def __call__(
        self, state: Float[Array, "B D"], words: Float[Array, "words D"]
    ) -> Float[Array, "B C"]:
        return nn.Dense(self.outputs, kernel_init=normal, name="output")(state)


class Answerer(nn.Module):
    """Each field is one top-level tree of parameters."""

    backbone: LanguageModel
    head: nn.Module
    fusion: nn.Module | None = None  # Frames by modality -> a prefix, and a tuning for each layer.
    prompts: nn.Module | None = None
    adapters: nn.Module | None = None
    lora: nn.Module | None = None

    def __call__(self, batch: dict[str, Array], mode: Mode) -> Output:
        logits, penalty = self.each_text(batch, mode)
        if logits.shape[1] == 1:
            return Output(logits[:, 0], penalty)
        return Output(logits[..., 0] - logits[..., 1], penalty)  # Each candidate's log-odds of Yes.

    def each_text(
        self, batch: dict[str, Array], mode: Mode
    ) -> tuple[Float[Array, "B texts C"], Float[Array, "B"]]:
        """A multiple-choice question has a text for each candidate, and any other example one."""
        rows, texts, _ = batch["tokens"].shape

        def for_each_text(x: Array) -> Array:
            return jnp.repeat(x, texts, axis=0)

        if mode.dropout_keys is not None:
            keys = mode.dropout_keys[:, None] + jnp.arange(texts, dtype=jnp.uint32)
            mode = mode.replace(dropout_keys=keys.reshape(-1))
        spec = self.backbone.spec
        prefix = Tokens(
            jnp.zeros((rows * texts, 0, spec.width)), jnp.zeros((rows * texts, 0), bool)
        )
        tunings: Sequence[Tuning] = [Tuning()] * spec.depth
        if self.fusion is not None:
            frames = {
                name: Frames(batch[f"frames/{name}"], batch[f"frame_mask/{name}"])
                for name in self.fusion.modalities
            }
            prefix, tunings = self.fusion(
                jax.tree.map(for_each_text, frames), batch["tokens"].shape[2]
            )
        if self.adapters is not None:
            tunings = self.adapters(tunings, mode)
        penalties = [jnp.zeros(rows * texts)]

        def tune(encoder: str, tokens: Tokens) -> Sequence[Tuning]:
            tuned = tunings
            for method in filter(None, (self.prompts, self.lora)):
                tuned, penalty = method(encoder, tokens, for_each_text(batch["case"]), tuned)
                penalties.append(penalty)
            return tuned

        text = Text(
            *(jax.lax.collapse(batch[x], 0, 2) for x in ("tokens", "text_length", "read_at"))
        )
        logits = self.head(*self.backbone(prefix, text, tune, mode))
        penalty = jnp.stack(penalties).sum(0).reshape(rows, texts).mean(1)
        return logits.reshape(rows, texts, -1), penalty
