"""Describes a source's rows as the first pass sees them, and the splits that they are put in."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import UInt32

from data_pipelines.store.set_aside import ArrayLocation


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """Holds what drawing the splits needs to know of one row, without the row's content."""

    ordinal: int  # Its number among the rows of its part of the source.
    where: str
    id: str
    labels: tuple[str, ...] | None
    image_hash: bytes  # Of the image file. The first release drew splits by it.
    content_hash: bytes  # Of all its inputs.
    item: str
    recordings: tuple[str, ...]
    keys: Mapping[str, int]  # For a training row, each modality's key for finding duplicates.
    peak: int  # The brightest value of a training row's 16-bit images, or 0.
    cell_keys: Mapping[str, UInt32[np.ndarray, "columns"]]  # By table input, a hash of each cell.
    group: str  # In one spelling, or "" for none.
    time_cell: Any  # As the source has it.
    weight_cell: Any
    # Those two cells as numbers, once their whole columns have been read.
    time: float | None = None
    weight: float | None = None
    # By input, where its array waits if finding duplicates has decoded it.
    decoded: Mapping[str, ArrayLocation] = dataclasses.field(default_factory=dict)

    @property
    def split_columns(self) -> bytes:
        """Returns the row's group, time and weight as bytes to hash, or no bytes without any."""
        if self.weight is not None:
            return repr((self.group, self.time, self.weight)).encode()
        has_either = self.group or self.time is not None
        return repr((self.group, self.time)).encode() if has_either else b""


@dataclasses.dataclass(frozen=True)
class PlannedSplit:
    """Lists the rows that will make up one split."""

    description: str
    part: str  # The source's split that its rows are in.
    entries: list[Entry]
    drawn: bool = False  # It is a share of the training rows, which an edit of them would redraw.
