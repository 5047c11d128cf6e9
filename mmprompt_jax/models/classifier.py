"""A backbone, the methods that adapt it, and a head."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.batching.collate import MISSING_IMAGE, MISSING_TEXT
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import Tokens, Tuning, gelu, layer_norm
from mmprompt_jax.models.mode import Mode


class Output(NamedTuple):
    """What every model returns."""

    logits: Float[Array, "B C"]
    penalty: Float[Array, "B"]  # A method's own addition to each example's loss.


class Head(nn.Module):
    classes: int
    hidden: int
    pooler: bool  # ViLT's pretrained dense and tanh, which train with the head.

    @nn.compact
    def __call__(self, x: Float[Array, "B D"]) -> Float[Array, "B C"]:
        if self.pooler:
            x = jnp.tanh(nn.Dense(x.shape[-1], kernel_init=normal, name="pooler")(x))
        x = nn.Dense(self.hidden, kernel_init=normal, name="hidden")(x)
        x = gelu(layer_norm(1e-5, jnp.float32, "norm")(x))
        return nn.Dense(self.classes, kernel_init=normal, name="output")(x)


class Classifier(nn.Module):
    """Each field is one top-level tree of parameters.

    A method is called with an encoder's name, its embedded tokens, the cases and the tunings so
    far, and returns new tunings and a penalty for each example.
    """

    backbone: nn.Module
    head: Head
    prompts: nn.Module | None = None
    lora: nn.Module | None = None

    def __call__(self, batch: dict[str, Array], mode: Mode) -> Output:
        if "pooled" in batch:  # Computed beforehand, where nothing below the head can change.
            features, penalty = batch["pooled"], jnp.zeros(len(batch["case"]))
        else:
            features, penalty = self.features(batch, mode)
        return Output(self.head(features), penalty)

    def features(
        self, batch: dict[str, Array], mode: Mode
    ) -> tuple[Float[Array, "B D"], Float[Array, "B"]]:
        penalties = [jnp.zeros(len(batch["case"]))]

        def tune(encoder: str, tokens: Tokens) -> Sequence[Tuning]:
            tunings: Sequence[Tuning] = [Tuning()] * self.backbone.encoders[encoder].depth
            for method in (self.prompts, self.lora):
                if method is not None:
                    tunings, penalty = method(encoder, tokens, batch["case"], tunings)
                    # A tower adds nothing for an example that it would normally skip.
                    absent = {"text": MISSING_TEXT, "image": MISSING_IMAGE}.get(encoder, -1)
                    penalties.append(jnp.where(batch["case"] == absent, 0, penalty))
            return tunings

        features = self.backbone(batch, tune, mode)
        return features, jnp.stack(penalties).sum(0)
