"""Runs a model over examples, each exactly once, and collects the results on every host."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from data_pipelines import missing
from data_pipelines.batching import shaping
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.collate import possible_sizes
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Index, Split
from mmprompt_jax.assembly import compiling
from mmprompt_jax.assembly.engine import Engine
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs.case_logits import columns_of
from mmprompt_jax.runtime import mesh

MAX_SHAPES = 4
SAMPLE = 256
IN_FLIGHT = 4


@compiling.jit(static=["method"])
def forward(params: Params, batch: dict[str, Array], engine: Engine, method: str) -> Array:
    return mesh.replicate(engine.apply(params, batch, method=method)[0], engine.mesh)


def every_case(
    engine: Engine, index: Index
) -> tuple[Int[np.ndarray, "N K"], Bool[np.ndarray, "N K"]]:
    """Returns the case of each cell of a table of logits, and whether that cell is filled."""
    model, own = engine.model, index.cases[:, None]
    cases = np.where(own == missing.COMPLETE, model.simulated, own)
    return cases, columns_of(cases, model.singly) == np.arange(cases.shape[1])


@dataclasses.dataclass(frozen=True)
class Scorer:
    engine: Engine
    shapes: Sequence[Shape]

    @classmethod
    def for_splits(cls, engine: Engine, splits: Iterable[Split]) -> "Scorer":
        """Chooses one set of shapes for every case of these splits, going by an even sample."""
        model = engine.model
        # Resampling can also hide all that may be skipped at once.
        cases = {*model.simulated, model.layout.skipped * model.singly}
        sizes = Sizes.join(possible_sizes(model.layout, split.index, cases) for split in splits)
        order = np.lexsort((sizes.lengths, sizes.groups))
        sample = sizes.take(order[:: max(1, len(order) // SAMPLE)])
        return cls(engine, shaping.choose_shapes([sample], sizes, engine.budget, MAX_SHAPES))

    def warm_up(self, params: Params, split: Split, cases: Int[np.ndarray, "N"]) -> None:
        """Does now what the first `run` with these arguments would begin with."""
        self._plan(params, split.index, cases, "__call__")

    def _plan(
        self, params: Params, index: Index, cases: Int[np.ndarray, "n"], method: str
    ) -> list[tuple[Shape, Int[np.ndarray, "m"]]]:
        """Returns the micro-batches, with their shapes warmed up."""
        engine = self.engine
        planned = shaping.plan(engine.model.layout.sizes(index, cases), self.shapes, engine.budget)
        warm = engine.warm_shapes[method]
        new = sorted({shape for shape, _ in planned} - warm)
        blanks = (engine.blank(shape, index, training=False) for shape in new)
        compiling.warm_up(engine, [(forward, (params, x, engine, method)) for x in blanks])
        warm.update(new)
        return planned

    def run(
        self,
        params: Params,
        split: Split,
        cases: Int[np.ndarray, "n"],
        positions: Int[np.ndarray, "n"] | None = None,
        method: str = "__call__",
        between: Callable[[], None] = lambda: None,  # May raise, to give up early.
    ) -> Float[np.ndarray, "n C"]:
        """Returns, in order, the logits of the examples at `positions`, or of all, in `cases`."""
        positions = np.arange(len(cases)) if positions is None else positions
        planned = self._plan(params, split.index.take(positions), cases, method)
        micro_batches = [MicroBatch(shape, positions[own], cases[own]) for shape, own in planned]
        running: collections.deque[tuple[Array, int]] = collections.deque()
        done = []

        def collect(leave: int) -> None:
            while len(running) > leave:
                output, real_rows = running.popleft()
                done.append(np.asarray(output)[:real_rows])

        for micro, batch in self.engine.load(split, lambda: micro_batches):
            running.append((forward(params, batch, self.engine, method), len(micro.positions)))
            collect(leave=IN_FLIGHT)
            between()
        collect(leave=0)
        return np.concatenate(done)[np.argsort(np.concatenate([own for _, own in planned]))]

    def run_every_case(self, params: Params, split: Split) -> Float[np.ndarray, "N K C"]:
        """Scores each complete example in each simulated case, and any other in its own."""
        cases, wanted = every_case(self.engine, split.index)
        outputs = self.run(params, split, cases[wanted], np.nonzero(wanted)[0])
        table = np.full((*wanted.shape, *outputs.shape[1:]), np.nan, np.float32)
        table[wanted] = outputs
        return table
