"""Lays examples out as the arrays of one micro-batch, for each family of image-text models."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

import numpy as np
from jaxtyping import Int, UInt8

from data_pipelines import missing
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example, Index
from data_pipelines.modalities.images import ImageRule

Arrays = dict[str, np.ndarray]

MISSING_TEXT, MISSING_IMAGE = 1, 2


class Layout(Protocol):
    """The host's side of a model: how large examples are, and how they become arrays."""

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes: ...

    def row_tokens(self, group: int, length: int) -> int:
        """Returns the tokens that one row computes, averaged over the layers."""
        ...

    def collate(self, rows: Sequence[Example], image_sizes: np.ndarray, shape: Shape) -> Arrays:
        """Returns one row for each example; `Example()` is a row that only fills the shape.

        `image_sizes` come from the index, so they also describe images that are now hidden.
        """
        ...


@dataclasses.dataclass(frozen=True)
class JointLayout:
    """For ViLT, where an example's length is that of its text and image side by side."""

    image_rule: ImageRule
    max_text_length: int
    empty_text: tuple[int, ...]  # The tokens of "", which stand for absent text.
    absent_image: Literal["white", "original_size", "omit"]
    prompt_tokens: int

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        text = np.where(cases & MISSING_TEXT, len(self.empty_text), index.text_lengths)
        patches = self._grids(index.image_sizes, (cases & MISSING_IMAGE) > 0).prod(-1)
        return Sizes(np.zeros_like(cases), text + patches + (patches > 0))

    def row_tokens(self, group: int, length: int) -> int:
        return length + self.prompt_tokens

    def collate(self, rows: Sequence[Example], image_sizes: np.ndarray, shape: Shape) -> Arrays:
        texts = [self.empty_text if row.tokens is None else row.tokens for row in rows]
        absent = np.array([row.image is None for row in rows])
        grids = self._grids(image_sizes, absent)
        # A filler row gets no image, so that it fits any shape.
        grids[[row.tokens is None and row.image is None for row in rows]] = 0
        patches = min(self.image_rule.max_patches, shape.length)
        return {
            **pad_texts(texts, min(self.max_text_length, shape.length)),
            "patches": _cut_patches(rows, patches, self.image_rule.patch),
            "grid": grids,
            "white": absent,
            # The model reads the length of the joint sequence from this array's shape.
            "slots": np.tile(np.arange(shape.length, dtype=np.int32), (len(rows), 1)),
        }

    def _grids(self, image_sizes: np.ndarray, absent: np.ndarray) -> Int[np.ndarray, "N 2"]:
        stand_in = 0 if self.absent_image == "omit" else self.image_rule.size
        if self.absent_image == "original_size":
            absent = image_sizes[:, 0] == 0
        pixels = np.where(absent[:, None], stand_in, image_sizes)
        return (pixels // self.image_rule.patch).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class TowerLayout:
    """For two towers. The group is the case, so that an absent modality's tower is skipped."""

    image_rule: ImageRule
    max_text_length: int
    text_prompt_tokens: int
    image_prompt_tokens: int

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        return Sizes(cases, np.where(cases & MISSING_TEXT, 0, index.text_lengths))

    def row_tokens(self, group: int, length: int) -> int:
        text = length + self.text_prompt_tokens
        image = 1 + self.image_rule.max_patches + self.image_prompt_tokens
        return text * (group != MISSING_TEXT) + image * (group != MISSING_IMAGE)

    def collate(self, rows: Sequence[Example], image_sizes: np.ndarray, shape: Shape) -> Arrays:
        arrays = {}
        if shape.group != MISSING_TEXT:
            texts = [(0,) if row.tokens is None else row.tokens for row in rows]
            arrays.update(pad_texts(texts, min(self.max_text_length, shape.length)))
        if shape.group != MISSING_IMAGE:
            rule = self.image_rule
            arrays["patches"] = _cut_patches(rows, rule.max_patches, rule.patch)
        return arrays


def possible_sizes(
    layout: Layout, index: Index, modalities: Sequence[str], cases: Iterable[int]
) -> Sizes:
    """Returns the size of every example in each of these cases that it can take."""
    possible = missing.possible_cases(index, modalities)
    return Sizes.join(
        layout.sizes(index, np.full(len(index), case)).take(possible[:, case]) for case in cases
    )


def pad_texts(texts: Sequence[Sequence[int] | np.ndarray], length: int) -> Arrays:
    tokens = np.zeros((len(texts), length), np.int32)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text)] = text
    return {"tokens": tokens, "text_length": np.array([len(text) for text in texts], np.int32)}


def _cut_patches(rows: Sequence[Example], count: int, side: int) -> UInt8[np.ndarray, "B P pixels"]:
    patches = np.zeros((len(rows), count, side * side * 3), np.uint8)
    for target, row in zip(patches, rows, strict=True):
        if row.image is not None:
            down, across = row.image.shape[0] // side, row.image.shape[1] // side
            tiles = row.image.reshape(down, side, across, side * 3).swapaxes(1, 2)
            target[: down * across].reshape(tiles.shape)[...] = tiles
    return patches
