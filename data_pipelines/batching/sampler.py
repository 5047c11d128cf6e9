"""Decides which examples each training step sees, and in which case, from the seed and the step."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines import missing, seeding
from data_pipelines.batching import shape_selection
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.bin_packing import BinPacker
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.example_sizes import possible_sizes, sizes_of_examples
from data_pipelines.batching.shaping import CostModel
from data_pipelines.dataset import Index


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Shuffles a training split into batches. It has no state, so a run can resume at any step."""

    index: Index
    modalities: tuple[str, ...]
    masks: Callable[[int], Int[np.ndarray, "N"]]  # From a seed to the cases before resampling.
    resample: bool  # Whether complete items draw a new case in every epoch.
    batch_size: int
    seed: int
    leave_one_out: bool = False  # See `missing.resample`.

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. The last may be smaller, so that none is left out."""
        return math.ceil(len(self.index) / self.batch_size)

    def cases(self, epoch: int) -> Int[np.ndarray, "N"]:
        """Returns the case of every example in an epoch."""
        cases = self.masks(self.seed)
        if not self.resample:
            return cases
        return missing.resample(
            cases,
            self.index,
            self.modalities,
            seed=self.seed,
            epoch=epoch,
            leave_one_out=self.leave_one_out,
        )

    def batches(self, epoch: int) -> list[Int[np.ndarray, "n"]]:
        """Returns the positions of the examples in each batch of an epoch."""
        order = np.argsort(seeding.draw(self.index.example_keys, "order", self.seed, epoch))
        return np.split(order, range(self.batch_size, len(order), self.batch_size))

    def seen(self, steps: int) -> Bool[np.ndarray, "N cases"]:
        """Returns a table [examples, missing cases] of what the first `steps` steps train on.

        An entry is True if that example is in some batch with that missing case.
        """
        seen = np.zeros((len(self.index), missing.case_count(self.modalities)), bool)
        for epoch, first_step in enumerate(range(0, steps, self.steps_per_epoch)):
            positions = np.concatenate(self.batches(epoch)[: steps - first_step])
            seen[positions, self.cases(epoch)[positions]] = True
        return seen

    def packer(self, layout: Collator, cost_model: CostModel, steps: int, limit: int) -> BinPacker:
        """Selects up to `limit` shapes for a run of so many steps, and returns their packer.

        They are fitted to the cases of seed 0, so that the seeds of a sweep share compiled steps.
        """
        cases_of_seed_0 = dataclasses.replace(self, seed=0).cases(epoch=0)
        usual = sizes_of_examples(layout, self.index, cases_of_seed_0, cost_model)
        possible = possible_sizes(layout, self.index, self._cases_to_fit(layout), cost_model)
        return shape_selection.choose_shapes(
            usual, possible, self.batch_size, steps, cost_model, limit
        )

    def _cases_to_fit(self, layout: Collator) -> set[int]:
        """Returns the missing cases that training may give a complete example.

        The shapes must be large enough for every complete example in each of these cases.
        """
        if not self.resample:
            return set(self.cases(epoch=0).tolist())  # Which cases occur is the same for any seed.
        cases = set(missing.simulated_cases(self.modalities, self.leave_one_out))
        if self.leave_one_out:
            # Several inputs can be hidden at once. Only those that are skipped change an example's
            # group; hiding any other only makes it shorter.
            cases.add(layout.skipped)
        return cases

    def micro_batches(
        self, steps: range, layout: Collator, packer: BinPacker
    ) -> Iterator[MicroBatch]:
        """Yields the micro-batches of some steps. Each step's loss is the mean over its rows."""
        for step in steps:
            epoch, batch_number = divmod(step, self.steps_per_epoch)
            if batch_number == 0 or step == steps.start:
                cases = self.cases(epoch)
                batches = self.batches(epoch)
                all_sizes = sizes_of_examples(layout, self.index, cases, packer.cost_model)
            positions = batches[batch_number]
            sizes = all_sizes.take(positions)
            plans = packer.assign(sizes)
            for plan in plans:
                yield dataclasses.replace(
                    MicroBatch.of(plan, positions, cases[positions], sizes, packer.cost_model),
                    weight=1 / len(positions),
                    dropout_stream=(self.seed, step),
                    ends_step=plan is plans[-1],
                )
