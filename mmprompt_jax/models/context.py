"""What the parts of a model know during one forward pass."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from data_pipelines import missing
from data_pipelines.dataset import FeatureSpec, Task
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning

Arrays = Mapping[str, Array]  # Of one modality.
Batch = Mapping[str, Any]  # `Arrays` by the name of a modality, and "case", "label" and "weight".


@dataclasses.dataclass(frozen=True)
class Problem:
    """What is known before any example is seen."""

    task: Task
    modalities: tuple[str, ...]
    encoders: Mapping[str, EncoderSpec] = dataclasses.field(hash=False)  # Those that can be tuned.
    features: tuple[FeatureSpec, ...] = ()

    @property
    def cases(self) -> int:
        return missing.case_count(self.modalities)


@dataclasses.dataclass(frozen=True)
class Context:
    problem: Problem
    batch: Batch
    mode: Mode = dataclasses.field(default_factory=Mode)
    methods: Sequence[Any] = ()
    # Each modality's tokens, once they are made: embedded for ViLT, and encoded for a tower.
    tokens: dict[str, Tokens] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)  # Left for a later part.
    losses: list[Float[Array, "B"]] = dataclasses.field(default_factory=list)
    counted: Bool[Array, "B"] | bool = True  # False on rows whose tower would be skipped.

    @property
    def case(self) -> Int[Array, "B"]:
        """Bit m is set where modality m is absent."""
        return self.batch["case"]

    @property
    def present(self) -> Bool[Array, "B modalities"]:
        return self.case[:, None] >> jnp.arange(len(self.problem.modalities)) & 1 == 0

    def has(self, modality: str) -> Bool[Array, "B"]:
        return self.present[:, self.problem.modalities.index(modality)]

    def add_loss(self, loss: Float[Array, "#B"]) -> None:
        """Adds to each example's training loss."""
        self.losses.append(jnp.where(self.counted, loss, 0))

    def tune(self, encoder: str, tokens: Tokens) -> list[Tuning]:
        """Called by an encoder: returns what all methods together add to each of its layers."""
        tunings = [Tuning()] * self.problem.encoders[encoder].depth
        for method in self.methods:
            for layer, tuning in method.tune(encoder, tokens, self).items():
                tunings[layer] = tunings[layer].then(tuning)
        return tunings

    def fuse(self, tokens: dict[str, Tokens]) -> dict[str, Tokens]:
        """Called by a fusion: lets each method change or add to what is about to be joined."""
        self.tokens.update(tokens)
        for method in self.methods:
            tokens = method.fuse(tokens, self)
        return tokens
