"""Inputs for towers that run even where their modality is absent."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from jaxtyping import Int

from data_pipelines.modalities.images import Picture
from data_pipelines.modalities.kind import Arrays, Modality
from data_pipelines.modalities.text import Text


class TextOrEmpty(Text):
    stand_in: ClassVar[str] = "empty text"  # No example has it: `collate` makes it.

    @property
    def empty(self) -> Int[np.ndarray, "T"]:
        return np.array(self.tokenizer.encode("").ids or [0])

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        return super().lengths(sizes).clip(len(self.empty))

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        empty = self.empty
        return super().collate([empty if x is None else x for x in arrays], length)


class PictureOrWhite(Picture):
    stand_in: ClassVar[str] = "white image"

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        white = np.full((self.rule.size, self.rule.size, 3), 255, np.uint8)
        return super().collate([white if x is None else x for x in arrays], length)


def with_stand_in(modality: Modality) -> Modality:
    """The other kinds keep the zeros that they collate for an absent row."""
    kinds: dict[type, type[Modality]] = {Text: TextOrEmpty, Picture: PictureOrWhite}
    fields = {x.name: getattr(modality, x.name) for x in dataclasses.fields(modality)}
    return kinds.get(type(modality), type(modality))(**fields)
