"""Defines `Model`: a network, together with the way that examples are batched for it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from data_pipelines import missing
from data_pipelines.batching.collate import Batch, Collator, collate_batch
from data_pipelines.batching.sampler import Sampler
from data_pipelines.batching.shaping import EncoderCost, Shape
from data_pipelines.batching.unmasked import UNMASKED
from data_pipelines.dataset import Task
from mmprompt_jax.models.method import reads_unmasked
from mmprompt_jax.models.network import Network
from mmprompt_jax.pretrained.parts import Params


@dataclasses.dataclass(frozen=True)
class Model:
    """Describes a model without its parameters. Equal models share their compiled steps.

    Attributes:
        module: The Flax module.
        layout: How examples become the module's arrays.
        dropout: The dropout rate in training, which applies in a frozen backbone too.
        trains_backbone: Whether all of the backbone trains, as in full fine-tuning.
        class_weights: The classes' weights in the training loss, or empty if all are 1. A step
            takes them as an argument, so they do not count when models are compared.
        leave_one_out: Whether there are so many inputs that only single absences are simulated.
        encoder_costs: The cost of each encoder, for packing. Empty if it cannot be packed.
        head_owners: For each class of head that the methods have made or been given, the name
            under which its parameters are counted: "head", or that of the user's method.
    """

    module: Network
    layout: Collator
    dropout: float
    trains_backbone: bool
    class_weights: tuple[float, ...] = dataclasses.field(default=(), compare=False)
    leave_one_out: bool = False
    encoder_costs: tuple[EncoderCost, ...] = ()
    head_owners: tuple[tuple[type, str], ...] = dataclasses.field(default=(), compare=False)

    @property
    def simulated(self) -> list[int]:
        """The missing cases that complete examples are put into, the complete case first."""
        return missing.simulated_cases(self.modalities, self.leave_one_out)

    @property
    def task(self) -> Task:
        return self.module.problem.task

    @property
    def modalities(self) -> tuple[str, ...]:
        return self.module.problem.modalities

    @property
    def methods(self) -> dict[str, Any]:
        """The methods, by the names of their trees of parameters."""
        return {child.name: child.module for child in self.module.methods}

    @property
    def reads_unmasked(self) -> bool:
        """Whether a method trains on the inputs that the missing rule hides."""
        return any(map(reads_unmasked, self.methods.values()))

    def training_examples(
        self, sampler: Sampler, steps: int
    ) -> tuple[Int[np.ndarray, "n"], Int[np.ndarray, "n"]]:
        """Returns the positions and cases of all that the backbone reads in so many steps.

        An example is listed once for each case that it has in some step.
        """
        is_read = sampler.seen(steps)  # [examples, missing cases]
        if self.reads_unmasked:
            seen_positions = np.flatnonzero(is_read.any(axis=1))
            is_read[seen_positions, sampler.index.cases[seen_positions]] = True
        positions, cases = np.nonzero(is_read)
        return positions, cases

    def initialise(self, key: jax.Array) -> Params:
        """Returns random values for every parameter."""
        batch = self.blank_batch(rows=1, length=3)
        if self.reads_unmasked:  # Only training calls that hook, which may make parameters too.
            batch |= self.blank_training_entries(rows=1)
        return self.module.init(key, batch)["params"]

    def blank_batch(self, rows: int, length: int) -> Batch:
        """Returns a micro-batch of padding that has every input, to trace the module with."""
        batch = collate_batch(self.layout, [{}] * rows, {}, Shape(missing.COMPLETE, rows, length))
        return {**batch, "case": np.zeros(rows, np.int32)}

    def blank_training_entries(self, rows: int) -> Batch:
        """Returns the entries that make a blank micro-batch one for training."""
        task = self.task
        labels: np.ndarray
        if task.kind == "multi_label":
            labels = np.zeros((rows, len(task.classes)), bool)
        else:
            labels = np.zeros(rows, np.float32 if task.kind == "regression" else np.int32)
        return {
            "item": np.zeros(rows, np.uint32),
            "label": labels,
            "weight": np.ones(rows, np.float32),
            "row position": np.zeros(rows, np.int32),
            "dropout_key": np.zeros(rows, np.uint32),
            UNMASKED: {},
        }
