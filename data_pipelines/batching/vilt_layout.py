"""ViLT reads its text and image side by side, and a stand-in for whichever is absent."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines.batching.collate import Batch, Layout
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example, Index
from data_pipelines.modalities.images import ImageRule, cut_patches
from data_pipelines.modalities.kind import Sequences

MISSING_TEXT, MISSING_IMAGE = 1, 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViltLayout(Layout):
    image_rule: ImageRule
    empty_text: tuple[int, ...]  # The tokens of "".
    absent_image: Literal["white", "original_size", "omit"]

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        text = np.where(cases & MISSING_TEXT, len(self.empty_text), index.sizes["text"][:, 0])
        patches = self._grids(index.sizes["image"], (cases & MISSING_IMAGE) > 0).prod(-1)
        return Sizes(np.zeros_like(cases), text + patches + (patches > 0))

    def sequences(self, index: Index, cases: Int[np.ndarray, "N"]) -> dict[str, Sequences]:
        return {"joint": (1, self.sizes(index, cases).lengths)}

    def longest(self, group: int) -> int:
        return self.max_text_length + 1 + self.image_rule.max_patches

    def row_tokens(self, group: int, length: int) -> int:
        return length + sum(self.added_tokens)

    def collate(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        texts = [row.get("text", np.array(self.empty_text)) for row in rows]
        rule, absent = self.image_rule, np.array(["image" not in row for row in rows])
        grids = self._grids(sizes.get("image", np.zeros((1, 2), int)), absent)
        grids[[not row for row in rows]] = 0  # Without an image, a filler row fits any shape.
        count = min(rule.max_patches, shape.length)
        patches = cut_patches([row.get("image") for row in rows], count, rule.patch)
        return {
            "text": self.modalities[0].collate(texts, shape.length),
            "image": {"patches": patches, "grid": grids, "white": absent},
            # The model reads the length of the joint sequence from this array's shape.
            "slots": np.tile(np.arange(shape.length, dtype=np.int32), (len(rows), 1)),
        }

    def _grids(
        self, sizes: Int[np.ndarray, "#N 2"], absent: Bool[np.ndarray, "N"]
    ) -> Int[np.ndarray, "N 2"]:
        if self.absent_image == "original_size":
            absent = absent & (sizes[:, 0] == 0)
        stand_in = 0 if self.absent_image == "omit" else self.image_rule.size
        return (np.where(absent[:, None], stand_in, sizes) // self.image_rule.patch).astype(
            np.int32
        )
