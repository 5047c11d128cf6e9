"""Runs each of a run's towers as a program of its own, on the rows that have its input."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from data_pipelines.batching.collate import Batch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example
from mmprompt_jax.engine import example_digests, inference
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.named_outputs import OneTower
from mmprompt_jax.prediction import chunks
from mmprompt_jax.prediction.description import ModelDescription, length_buckets, shapes_of
from mmprompt_jax.prediction.tower_reuse import TowerOutputs
from mmprompt_jax.pretrained.parts import Params

# The most lengths for a tower whose shapes are compiled only as they are needed. A sound's lengths
# span three powers of ten, so that with fewer, much of the work would be padding.
MAX_LENGTHS_ON_DEMAND = 32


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
        engine: The model on its device.
        params: All its parameters. A tower's program keeps only those that it reads, so it is the
            same for every head, and runs share it through JAX's cache of programs.
        widths: By input, how many numbers its tower's output has.
    """

    description: ModelDescription
    engine: Engine
    params: Params
    widths: Mapping[str, int]

    def outputs(self, examples: Sequence[Example], is_warm: bool) -> TowerOutputs:
        """Returns each tower's output for each example, with zeros where the input is absent.

        Args:
            examples: The arrays of each example, by input.
            is_warm: Whether the `blank_passes` have been run, so that only their shapes are used.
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

    def blank_passes(self) -> list[Callable[[], ArrayLike]]:
        """Returns, for each tower and each of its usual shapes, a function that runs on padding."""

        def run_blank(name: str, shape: Shape) -> Array:
            return self._forward(name, self.description.blank(shape))

        return [
            functools.partial(run_blank, name, shape)
            for name in self.widths
            for shape in self._usual_shapes[name]
        ]

    @functools.cached_property
    def _usual_shapes(self) -> dict[str, list[Shape]]:
        """By input, the shapes that warming up compiles."""
        return {name: self._shapes(name, most_lengths=None) for name in self.widths}

    @functools.cached_property
    def _shapes_on_demand(self) -> dict[str, list[Shape]]:
        """By input, the shapes of which a few are chosen and compiled as rows come."""
        return {name: self._shapes(name, MAX_LENGTHS_ON_DEMAND) for name in self.widths}

    def _shapes(self, name: str, most_lengths: int | None) -> list[Shape]:
        """Returns the shapes of micro-batches that hold only one input."""
        group = self._others(name)
        lengths = length_buckets(self.description.layout, group, most_lengths)
        pairs = [(group, length) for length in lengths]
        return shapes_of(pairs, self.engine.cost_model, self.engine.accelerated)

    def _others(self, name: str) -> int:
        """Returns the bits of all the inputs but one."""
        names = self.description.preprocessor.names
        return sum(1 << bit for bit, other in enumerate(names) if other != name)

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
        sizes = Sizes(np.full(len(lengths), self._others(name)), lengths)
        shapes = self._usual_shapes[name] if is_warm else self._shapes_on_demand[name]
        micro_batches = chunks.plan(sizes, shapes, self.engine.cost_model, is_warm)

        def start(shape: Shape, members: Int[np.ndarray, "n"]) -> Array:
            return self._forward(name, self.description.collate(shape, distinct, members))

        return _TowerWork(chunks.Pass(micro_batches, start), rows, np.array(sources))

    def _forward(self, name: str, batch: Batch) -> Float[Array, "B 1 width"]:
        """Starts a tower on one micro-batch."""
        return inference.forward(self.params, batch, self.engine, OneTower(name))


def digests_by_row(name: str, examples: Sequence[Example]) -> dict[int, bytes]:
    """Returns a digest of one input's array, by the position of each example that has it."""
    return {
        row: example_digests.digest_of([example[name]]).tobytes()
        for row, example in enumerate(examples)
        if name in example
    }
