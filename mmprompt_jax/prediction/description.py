"""All that predicting needs to know besides the forward pass, whether of a run or of an export."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from data_pipelines import missing, reading
from data_pipelines.batching import batches
from data_pipelines.batching.collate import Batch, Collator
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape
from data_pipelines.dataset import DataRules, FeatureSpec, Task
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import label_types
from data_pipelines.sources.row_reader import RowReader
from mmprompt_jax.runs.calibration import Calibration

MAX_LENGTHS = 8  # For each group of cases.
MIN_COST_RATIO = 1.15  # Each length has to be compiled, so neighbours differ this much in cost.
ROW_OVERHEAD = 48  # What a row costs apart from its tokens, in tokens.
# The most rows in a micro-batch.
CPU_ROWS = 16
ACCELERATOR_ROWS = 256
SHORT_ROW_TOKENS = 8  # A CPU takes more of any shorter rows, such as a table's, in proportion.


@dataclasses.dataclass(frozen=True)
class ModelDescription:
    """Describes a trained model: how rows become batches, and how logits become predictions.

    Attributes:
        task: What is predicted.
        data: How tables are read.
        preprocessor: Turns a row into an example's arrays.
        layout: Collates examples into a batch.
        lengths: Each (group, length) that inputs are padded to. A group is the missing cases that
            skip the same encoders, and so can share a program.
        features: The shapes and statistics of the inputs that are precomputed features.
        class_weights: The weights that training's loss gave the classes, if it gave any.
        calibration: The fitted temperatures and thresholds, if there are any.
        untrained_cases: The names of the missing cases that training never saw.
    """

    task: Task
    data: DataSettings
    preprocessor: Preprocessor
    layout: Collator
    lengths: tuple[tuple[int, int], ...]
    features: tuple[FeatureSpec, ...] = ()
    class_weights: tuple[float, ...] = ()
    calibration: Calibration | None = None
    untrained_cases: tuple[str, ...] = ()

    @functools.cached_property
    def case_names(self) -> list[str]:
        """The name of each missing case, in the order of their numbers."""
        return missing.case_names(self.preprocessor.names)

    @functools.cached_property
    def labels(self) -> dict[str, label_types.Label]:
        """Maps each class's name to its label, in the type that the training labels had."""
        label_type = (self.preprocessor.rules or DataRules()).label_type
        values = label_types.values_of(self.task.classes, label_type)
        return dict(zip(self.task.classes, values, strict=True))

    @functools.cached_property
    def class_of_label(self) -> dict[label_types.Label, str]:
        """Maps each of the `labels` back to its class's name."""
        return {label: name for name, label in self.labels.items()}

    @functools.cached_property
    def reader(self) -> RowReader:
        """The reader of rows that come from Python, the command line or a request."""
        names = self.preprocessor.names
        inputs = {entry.name: entry for entry in self.data.all_inputs(names)}
        return reading.row_reader(self.data, self.preprocessor, [inputs[name] for name in names])

    @functools.cached_property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """The columns that a table has each input in."""
        return {name: tuple(columns) for name, (_, columns) in self.reader.inputs.items()}

    def group_with_only(self, name: str) -> int:
        """Returns the group of the micro-batches that hold only this input."""
        names = self.preprocessor.names
        return missing.case_with_only(names.index(name), names)

    def only_input_of(self, group: int) -> str:
        """Undoes `group_with_only`."""
        return next(name for name in self.preprocessor.names if self.group_with_only(name) == group)

    def collate(self, shape: Shape, split: MemorySplit, positions: Int[np.ndarray, "n"]) -> Batch:
        """Returns the examples at these positions as one micro-batch, padded to `shape`."""
        micro_batch = batches.MicroBatch(shape, positions, split.index.cases[positions])
        examples = [split.examples[position] for position in positions]
        all_rows = np.arange(shape.rows)
        return batches.collate(micro_batch, all_rows, examples, split.index, self.layout)

    def blank(self, shape: Shape) -> Batch:
        """Returns a micro-batch of this shape that holds only padding."""
        return self.collate(shape, MemorySplit.of([{}], self.preprocessor.names), np.zeros(0, int))


def shapes_of(
    lengths: Iterable[tuple[int, int]], budget: CostModel, accelerated: bool
) -> list[Shape]:
    """Returns the shapes to compile: at each (group, length) one row, a few, and a full batch."""
    shapes = set()
    for group, length in lengths:
        row_tokens = budget.row_tokens(group, length)
        rows_in_budget = max(1, budget.tokens // row_tokens)
        cpu_rows = CPU_ROWS * max(1, SHORT_ROW_TOKENS // row_tokens)
        full = min(rows_in_budget, ACCELERATOR_ROWS if accelerated else cpu_rows)
        shapes |= {Shape(group, rows, length) for rows in (1, math.isqrt(full), full)}
    return sorted(shapes)


def standard_lengths(layout: Collator, modalities: tuple[str, ...]) -> tuple[tuple[int, int], ...]:
    """Returns each (group, length) that a model with this layout pads rows to predict to."""
    groups = sorted({case & layout.skipped for case in range(missing.case_count(modalities))})
    return tuple((group, length) for group in groups for length in length_buckets(layout, group))


def length_buckets(layout: Collator, group: int, most: int | None = None) -> list[int]:
    """Returns lengths up to that of the longest input, whose costs rise by a constant factor."""

    def row_cost(length: int) -> int:
        return ROW_OVERHEAD + layout.row_tokens(group, length)

    longest = layout.longest(group)
    candidates = [*range(8, longest, 8), longest]
    lowest_cost = row_cost(candidates[0])
    highest_cost = row_cost(longest)
    count = min(most or MAX_LENGTHS, 1 + int(math.log(highest_cost / lowest_cost, MIN_COST_RATIO)))
    lengths = {longest}
    for target_cost in np.geomspace(lowest_cost, highest_cost, count)[:-1].round():
        lengths.add(candidates[bisect.bisect_left(candidates, target_cost, key=row_cost)])
    return sorted(lengths)
