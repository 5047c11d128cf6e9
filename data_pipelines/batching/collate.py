"""Lays examples out as the arrays of one micro-batch."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example, Index
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.kind import Modality, Sequences
from data_pipelines.modalities.text import Text

Batch = dict[str, Any]  # Each modality's arrays under its name, beside "case", "label" and so on.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The host's side of a model. An example's length is that of its longest modality."""

    modalities: tuple[Modality, ...]
    added_tokens: tuple[int, ...]  # What the methods add to each of them.
    # The bits of those whose encoder is skipped where they are absent. They make the group.
    skipped: int = 0
    candidates: int = 1  # How many times the model reads each example.
    standardized: tuple[str, ...] = ()  # The names of some of the features.

    @property
    def max_text_length(self) -> int:
        return max(x.limit for x in self.modalities if isinstance(x, Text))

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        lengths = (x.lengths(sizes) for x, sizes, _ in self._shown(index, cases))
        return Sizes(cases & self.skipped, functools.reduce(np.maximum, lengths))

    def sequences(self, index: Index, cases: Int[np.ndarray, "N"]) -> dict[str, Sequences]:
        """By encoder, how many sequences it reads of each example, and the longest one's tokens."""
        found: dict[str, Sequences] = {}
        for x, sizes, is_absent in self._shown(index, cases):
            count, tokens = x.sequences(sizes)
            is_skipped = is_absent & bool(self.skipped and not x.stand_in)
            found[x.name] = self.candidates * count * ~is_skipped, tokens
        return found

    def longest(self, group: int) -> int:
        """Returns the greatest length that an example of this group can have."""
        return max(x.longest for _, x in self._used(group))

    def row_tokens(self, group: int, length: int) -> int:
        """Returns the tokens that one row computes, averaged over the layers."""
        each = (x.tokens(length) + self.added_tokens[bit] for bit, x in self._used(group))
        return max(1, self.candidates * sum(each))

    def collate(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        """An empty example only fills the shape. `sizes` also describe what is now hidden."""
        batch = {}
        for _, x in self._used(shape.group):
            if isinstance(x, Features):
                x = dataclasses.replace(x, standardized=x.name in self.standardized)
            arrays = [row.get(x.name, row.get(x.stand_in)) for row in rows]
            batch[x.name] = x.collate(arrays, shape.length)
        return batch

    def _used(self, group: int) -> list[tuple[int, Modality]]:
        return [(bit, x) for bit, x in enumerate(self.modalities) if not group >> bit & 1]

    def _shown(
        self, index: Index, cases: Int[np.ndarray, "N"]
    ) -> Iterator[tuple[Modality, Int[np.ndarray, "N 2"], Bool[np.ndarray, "N"]]]:
        """Yields each modality with the sizes of it or of its stand-in, and where it is absent."""
        none = np.zeros((1, 2), int)
        for bit, x in enumerate(self.modalities):
            own, other = (index.sizes.get(key, none) for key in (x.name, x.stand_in))
            is_absent = (cases >> bit & 1 > 0) | (own[:, 0] == 0)
            yield x, np.where(is_absent[:, None], other, own), is_absent
