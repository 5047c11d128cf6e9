"""Lays examples out as the arrays of one micro-batch, for a language model with features."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from data_pipelines.batching.collate import MISSING_TEXT, Arrays
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example, FeatureSpec, Index
from data_pipelines.modalities import features
from data_pipelines.modalities.templates import PADDING


@dataclasses.dataclass(frozen=True)
class FramesLayout:
    """An example's length is that of its longest text. Absent text leaves the template."""

    max_text_length: int
    texts: int  # For each example: one, or one for each candidate.
    mask_token: int | None
    features: tuple[FeatureSpec, ...]
    standardized: tuple[str, ...]  # The names of some of the features.
    added_tokens: int  # The rows before the text, and any missing-aware prompts.

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        assert index.bare_lengths is not None
        lengths = np.where(cases & MISSING_TEXT, index.bare_lengths, index.text_lengths)
        return Sizes(np.zeros_like(cases), lengths // self.texts)

    def row_tokens(self, group: int, length: int) -> int:
        return self.texts * (length + self.added_tokens)

    def collate(self, rows: Sequence[Example], image_sizes: np.ndarray, shape: Shape) -> Arrays:
        length = min(shape.length, self.max_text_length)
        tokens = np.full((len(rows), self.texts, length), PADDING, np.int32)
        for target, row in zip(tokens, rows, strict=True):
            ids = row.bare_tokens if row.tokens is None else row.tokens
            if ids is not None:
                target[:, : len(ids) // self.texts] = ids.reshape(self.texts, -1)
        arrays = {
            "tokens": np.maximum(tokens, 0),
            "text_length": np.maximum((tokens != PADDING).sum(-1, dtype=np.int32), 1),
            "read_at": (tokens == self.mask_token).argmax(-1).astype(np.int32),
        }
        for spec in self.features:
            arrays[f"frames/{spec.name}"], arrays[f"frame_mask/{spec.name}"] = self._pad(rows, spec)
        return arrays

    def _pad(self, rows: Sequence[Example], spec: FeatureSpec) -> tuple[np.ndarray, np.ndarray]:
        values = np.zeros((len(rows), spec.frames, spec.width), np.float32)
        mask = np.zeros(values.shape[:2], bool)
        for number, row in enumerate(rows):
            if spec.name in row.features:
                frames = features.sample(row.features[spec.name], spec.frames)
                values[number, : len(frames)], mask[number, : len(frames)] = frames, True
        if spec.name in self.standardized:
            values[mask] = features.standardize(values[mask], spec)
        return values, mask
