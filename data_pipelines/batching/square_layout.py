"""ViLT's layout with every image squashed to a square, so that all have the same patches."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int
from PIL import Image

from data_pipelines.batching.collate import Batch
from data_pipelines.batching.shaping import Shape
from data_pipelines.batching.vilt_layout import ViltLayout
from data_pipelines.dataset import Example


class SquareLayout(ViltLayout):
    def collate(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        # A filler row gets the shortest text, and a blank batch room for its image.
        rows = [self._squashed(row) if row else {"text": np.zeros(1, int)} for row in rows]
        length = max(shape.length, self.image_rule.max_patches + 2)
        return super().collate(rows, sizes, shape._replace(length=length))

    def _squashed(self, row: Example) -> Example:
        if "image" not in row:
            return row
        side = self.image_rule.size - self.image_rule.size % self.image_rule.patch
        image = Image.fromarray(row["image"]).resize((side, side), Image.Resampling.BILINEAR)
        return {**row, "image": np.asarray(image)}

    def _grids(self, sizes: np.ndarray, absent: np.ndarray) -> Int[np.ndarray, "N 2"]:
        return np.full((len(absent), 2), self.image_rule.size // self.image_rule.patch, np.int32)
