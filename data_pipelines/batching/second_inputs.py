"""The layout of an export that holds a second model, which a method consults."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data_pipelines.batching.collate import Batch, Layout
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import DataRules, Example, Row
from data_pipelines.modalities.images import Picture
from data_pipelines.modalities.kind import Modality
from data_pipelines.modalities.text import Text


@dataclasses.dataclass(frozen=True)
class SecondInputs:
    """Adds each text and image as the second model takes it, and does all else as `within`."""

    within: Layout
    text: Modality
    image: Modality

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "within"), attribute)

    def collate(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        found = {}
        for x in self.within.modalities:
            values: list[Any] = [row.get(x.name) for row in rows]
            if isinstance(x, Text):
                values = [None if ids is None else x.tokenizer.decode(ids) for ids in values]
            if isinstance(x, Text | Picture):
                own = self.text if isinstance(x, Text) else self.image
                arrays = [own.encode(Row("", {own.name: y}), DataRules())[0] for y in values]
                found[x.name] = {own.name: own.collate(arrays, own.longest)}
        return self.within.collate(rows, sizes, shape) | {"consulted": found}
