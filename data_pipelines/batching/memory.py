"""A split held in memory: what `predict` runs on, and the plain twin of a prepared split."""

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
        sizes = [(0, 0) if x.image is None else x.image.shape[:2] for x in examples]
        index = Index(
            ids=ids,
            items=ids,
            cases=np.array([missing.case_of(x, modalities) for x in examples], np.int32),
            text_lengths=np.array(
                [0 if x.tokens is None else x.tokens.shape[-1] for x in examples]
            ),
            image_sizes=np.array(sizes).reshape(-1, 2),
            labels=labels,
            bare_lengths=np.array(
                [0 if x.bare_tokens is None else len(x.bare_tokens) for x in examples]
            ),
        )
        return cls(examples, modalities, index)

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        for position, case in requests:
            yield missing.hide(self.examples[position], case, self.modalities)

    def text(self, position: int) -> str:
        return ""
