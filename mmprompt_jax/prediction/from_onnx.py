"""Predicts with an export for ONNX Runtime. It needs no JAX, and compiles nothing."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import missing
from data_pipelines.batching.collate import Batch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape, Sizes
from mmprompt_jax.prediction import encoding, export_format, samples
from mmprompt_jax.prediction.export_format import Export
from mmprompt_jax.prediction.export_overrides import with_overrides
from mmprompt_jax.prediction.onnx_graph import OnnxGraph
from mmprompt_jax.prediction.predictor import Outputs, Predictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.prediction.tower_reuse import TowerReuse

# The most tokens in a micro-batch of several rows. The activations of more leave a CPU's cache.
BATCH_TOKENS = 512
# What one call of the graph costs apart from its rows, in tokens.
CALL_OVERHEAD = 24


class OnnxPredictor(Predictor):
    """Predicts with an export's graph, which takes any number of rows and any missing case."""

    def __init__(self, export: Export, overrides: Mapping[str, Any]):
        """Opens the export's graph, with `overrides` applied to its data settings."""
        description = export.description
        data = with_overrides(description.data, overrides)
        budget = CostModel(BATCH_TOKENS, CALL_OVERHEAD, 1, description.layout.row_tokens)
        super().__init__(dataclasses.replace(description, data=data), budget, accelerated=False)
        self._export = export
        self._graph = OnnxGraph(export, export_format.GRAPH)
        reused_inputs = export.tower_reuse.inputs if export.tower_reuse else ()
        tower_outputs = [export_format.TOWER_OUTPUTS + name for name in reused_inputs]
        self._graph.check_outputs(["logits", "features", *tower_outputs])

    @functools.cached_property
    def statistics(self) -> RowStatistics:
        """What the export has stored of its run's rows."""
        return self._export.read_statistics()

    @functools.cached_property
    def tower_reuse(self) -> TowerReuse | None:
        """The towers that the export has a graph for reusing."""
        return self._export.tower_reuse

    @functools.cached_property
    def _reuse_graph(self) -> OnnxGraph:
        """The graph that starts from the towers' outputs."""
        graph = OnnxGraph(self._export, export_format.REUSE_GRAPH)
        graph.check_outputs(["logits"])
        return graph

    def warm_up(self) -> None:
        """Loads the tokenizers, the decoders and both graphs, by predicting a made-up row."""
        self._is_warm = True
        description = self.description
        example = encoding.encode_made_up(description, samples.random_row(description, size=2))
        split = MemorySplit.of([example], self.preprocessor.names)
        _, reused = self.first_pass(split)
        if reused:
            self.logits_in_cases(split, np.zeros(1, int), split.index.cases, reused)

    def logits_in_one_batch(self, split: MemorySplit) -> Float[np.ndarray, "N C"]:
        """Returns the logits from a single call of the graph, however unlike the examples are."""
        sizes = self.description.layout.sizes(split.index, split.index.cases)
        length = max(shape.length for shape, _ in self._micro_batches(sizes, reuses_towers=False))
        everyone = np.arange(len(split.examples))
        shape = Shape(missing.COMPLETE, len(everyone), length)
        return self._graph.run(self.description.collate(shape, split, everyone))["logits"]

    def _micro_batches(
        self, sizes: Sizes, reuses_towers: bool
    ) -> list[tuple[Shape, Int[np.ndarray, "n"]]]:
        """Returns micro-batches without padding rows, each as long as its longest example.

        Each has the arrays of all inputs that the graph reads. It skips the tower of an input that
        no row has, so only the examples of one group go together.
        """
        layout = self.description.layout
        left_out = missing.COMPLETE
        if reuses_towers and self.tower_reuse:
            left_out = self.tower_reuse.unread
        lengths = sizes.lengths
        if not self._export.takes_any_length:
            lengths = np.full_like(lengths, layout.longest(missing.COMPLETE))
        # Padding changes the last bits of attention. Rounding to int8 would magnify that, and a
        # row's answer would then depend on the rows beside it.
        most_padding = 0 if self._export.is_int8 else CALL_OVERHEAD
        micro_batches = []
        for group in sorted(set(sizes.groups.tolist())):
            members = np.flatnonzero(sizes.groups == group)
            members = members[np.argsort(-lengths[members], kind="stable")]
            row_tokens = [layout.row_tokens(group, length) for length in lengths[members].tolist()]
            for part in split_by_tokens(row_tokens, most_padding):
                length = max(1, int(lengths[members[part.start]]))
                micro_batches.append((Shape(left_out, len(members[part]), length), members[part]))
        return micro_batches

    def _forward(self, shape: Shape, batch: Batch) -> Outputs:
        graph = self._reuse_graph if "tower_outputs" in batch else self._graph
        return graph.run(batch)


def split_by_tokens(row_tokens: list[int], most_padding: int) -> list[slice]:
    """Cuts rows, the longest first, into micro-batches whose rows are padded to their first.

    A micro-batch ends where it would pass `BATCH_TOKENS`, or `most_padding` tokens of padding.
    """
    parts = []
    start = 0
    padding = 0
    for position, tokens in enumerate(row_tokens):
        padding += row_tokens[start] - tokens
        is_too_large = (position - start + 1) * row_tokens[start] > BATCH_TOKENS
        if position > start and (is_too_large or padding > most_padding):
            parts.append(slice(start, position))
            start = position
            padding = 0
    return [*parts, slice(start, len(row_tokens))]
