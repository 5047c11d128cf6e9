"""Encodes each input separately with its tower, the pretrained encoder of that input.

A tower gets only the rows that have its input, so nothing is computed for a missing one.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from data_pipelines.batching.collate import Batch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape, Sizes
from data_pipelines.dataset import Example
from mmprompt_jax.engine.cache_store import digest_of
from mmprompt_jax.prediction import chunks
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.tower_reuse import TowerOutputs


class _TowerWork(NamedTuple):
    """Holds a tower's pass over the distinct values of its input, and where the outputs go."""

    distinct: chunks.Pass
    rows: Int[np.ndarray, "n"]  # The positions of the examples that have the input.
    sources: Int[np.ndarray, "n"]  # For each of those, the number of its distinct input.


@dataclasses.dataclass(frozen=True)
class TowerRunner:
    """Computes the outputs of towers that depend on nothing but their own input.

    Attributes:
        description: The model, and how its rows are collated.
        widths: By input, how many numbers its tower's output has.
        forward: Starts the named input's tower on a micro-batch that holds only that input.
        cost_model: What a micro-batch of each shape costs.
        shapes: The shapes that warming up compiles. A shape's group tells whose it is.
        shapes_on_demand: The shapes of which a few are chosen and compiled as rows come.
    """

    description: ModelDescription
    widths: Mapping[str, int]
    forward: Callable[[str, Shape, Batch], ArrayLike]
    cost_model: CostModel
    shapes: Sequence[Shape]
    shapes_on_demand: Sequence[Shape]

    def outputs(self, examples: Sequence[Example], is_warm: bool) -> TowerOutputs:
        """Returns each tower's output for each example, with zeros where the input is absent.

        Args:
            examples: The arrays of each example, by input.
            is_warm: Whether the model has been warmed up, so that only `shapes` are used.
        """
        outputs = {
            name: np.zeros((len(examples), width), np.float32)
            for name, width in self.widths.items()
        }
        present = [name for name in self.widths if any(name in example for example in examples)]
        works = {name: self._work(name, examples, is_warm) for name in present}
        passes = [work.distinct for work in works.values()]
        computed = chunks.run_passes(passes, shows_progress=not is_warm)
        for (name, work), distinct_outputs in zip(works.items(), computed, strict=True):
            outputs[name][work.rows] = distinct_outputs[work.sources]
        return outputs

    def run_blank(self, shape: Shape) -> ArrayLike:
        """Starts the tower that a shape is for on a micro-batch of padding."""
        name = self.description.only_input_of(shape.group)
        return self.forward(name, shape, self.description.blank(shape))

    def _work(self, name: str, examples: Sequence[Example], is_warm: bool) -> _TowerWork:
        """Plans a tower's pass over the distinct values of an input that some example has."""
        digests = digests_by_row(name, examples)
        rows = np.array(list(digests))
        # Rows often share an input, as several questions do about one image.
        number_of: dict[bytes, int] = {}
        sources = [number_of.setdefault(digest, len(number_of)) for digest in digests.values()]
        _, firsts = np.unique(sources, return_index=True)
        distinct_inputs = [{name: examples[row][name]} for row in rows[firsts]]
        distinct = MemorySplit.of(distinct_inputs, self.description.preprocessor.names)

        _, lengths = self.description.layout.sizes(distinct.index, distinct.index.cases)
        group = self.description.group_with_only(name)
        sizes = Sizes(np.full(len(lengths), group), lengths)
        all_shapes = self.shapes if is_warm else self.shapes_on_demand
        shapes = [shape for shape in all_shapes if shape.group == group]
        micro_batches = chunks.plan(sizes, shapes, self.cost_model, is_warm)

        def start(shape: Shape, members: Int[np.ndarray, "n"]) -> ArrayLike:
            return self.forward(name, shape, self.description.collate(shape, distinct, members))

        return _TowerWork(chunks.Pass(micro_batches, start), rows, np.array(sources))


def digests_by_row(name: str, examples: Sequence[Example]) -> dict[int, bytes]:
    """Returns a digest of one input's array, by the position of each example that has it."""
    return {
        row: digest_of([example[name]]).tobytes()
        for row, example in enumerate(examples)
        if name in example
    }
