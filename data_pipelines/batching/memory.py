"""A split held in memory: what `predict` runs on, and the reference for a prepared split."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import Example, Index


@dataclasses.dataclass(frozen=True)
class MemorySplit:
    examples: Sequence[Example]
    modalities: tuple[str, ...]
    index: Index

    @classmethod
    def of(
        cls,
        examples: Sequence[Example],
        modalities: tuple[str, ...],
        labels: np.ndarray | None = None,
    ) -> "MemorySplit":
        ids = np.arange(len(examples)).astype(str)
        shapes = [{name: x.shape for name, x in example.items()} for example in examples]
        index = Index.of(shapes, modalities, ids=ids, items=ids, labels=labels)
        return cls(examples, modalities, index)

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        for position, case in requests:
            yield missing.hide(self.examples[position], case, self.modalities)

    def text(self, position: int, modality: str = "text") -> str:
        return ""
