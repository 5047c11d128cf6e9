"""Reads the whole examples of a prepared split through the tf.data pipeline.

A `StoredSplit` reads them in NumPy, which suits a single pass since TensorFlow takes seconds to
load. The pipeline's threads never wait for Python, so it suits training and accelerators.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from data_pipelines import parallel
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.store.stored import GroupRequest, StoredSplit

GROUP_EXAMPLES = 16  # So many examples are one element of the pipeline.


def through_pipeline(split: Split) -> Split:
    """Returns a prepared split that reads with tf.data, and any other split as it is."""
    return _PipelinedSplit(split) if isinstance(split, StoredSplit) else split


@dataclasses.dataclass(frozen=True)
class _PipelinedSplit:
    """Wraps a `StoredSplit`, so that each call of `read` is served by one pipeline."""

    stored: StoredSplit

    @property
    def index(self) -> Index:
        return self.stored.index

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields, in order, each (position, case) without the modalities that the case hides."""
        groups = []
        for pairs in parallel.batched(requests, GROUP_EXAMPLES):
            positions, cases = np.array(pairs, np.int64).T
            groups.append(GroupRequest(positions, cases, devices=np.zeros_like(cases)))
        for group in self.stored.read_groups(groups, {}) if groups else ():
            yield from group.examples

    def text(self, position: int, modality: str = "text") -> str:
        return self.stored.text(position, modality)
