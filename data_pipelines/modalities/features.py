"""Feature arrays: checking them, choosing their frames, and their statistics."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float

from data_pipelines.dataset import FeatureSpec
from data_pipelines.errors import UserError
from data_pipelines.modalities.kind import Arrays, Modality

Frames = Float[np.ndarray, "frames channels"]

# New matrices start out right for features whose root mean square is within these bounds.
USABLE_SCALE = (0.25, 4.0)
# In standard deviations. A channel that all but stood still in training can stray by thousands.
MAX_DEVIATION = 10.0


@dataclasses.dataclass(frozen=True)
class Features(Modality):
    """Its array is float32 [frames, width], computed elsewhere."""

    frames: int  # Longer ones are sampled evenly.
    standardized: bool = False

    def listed(self, values: Any) -> list[Any]:
        """An array of frames, of any library, is one example. A list has one in each entry."""
        if hasattr(values, "__array__"):
            is_empty_column = hasattr(values, "isna") and values.ndim == 1 and values.isna().all()
            values = np.asarray(values)
            if values.ndim < 3 and values.dtype != object and not is_empty_column:
                return [values]
        return list(values) if isinstance(values, Iterable) else [values]

    def decode(self, value: Any, width: int = 0) -> Frames | None:
        try:
            frames = checked(value, self.spec.width if self.spec else width or None)
        except UserError as error:
            raise UserError(f"the {self.name} features {error}") from None
        return sample(frames, self.frames) if len(frames) else None

    @property
    def fingerprint(self) -> str:
        return ""  # A source has sampled them already.

    def statistics(self) -> "Moments":
        return Moments()

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        assert self.spec
        values = np.zeros((len(arrays), self.spec.frames, self.spec.width), np.float32)
        mask = np.zeros(values.shape[:2], bool)
        for number, array in enumerate(arrays):
            if array is not None:
                frames = sample(array, self.spec.frames)
                values[number, : len(frames)], mask[number, : len(frames)] = frames, True
        if self.standardized:
            values[mask] = standardize(values[mask], self.spec)
        return {"values": values, "mask": mask}


def checked(values: Any, width: int | None) -> Frames:
    """Takes [frames, width] or one frame [width]. An error's text follows the array's name."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "fiub" and array.dtype != ml_dtypes.bfloat16:
        raise UserError("are not an array of numbers")
    if array.ndim not in (1, 2):
        raise UserError(f"have the shape {list(array.shape)}, not [frames, width] or [width]")
    if not array.size:
        return np.zeros((0, width or 0), np.float32)
    with np.errstate(over="ignore"):
        frames = np.atleast_2d(array).astype(np.float32)
    if width not in (None, frames.shape[1]):
        raise UserError(f"are {frames.shape[1]:,} wide, not {width:,}")
    if not np.isfinite(frames).all():
        frame, channel = np.argwhere(~np.isfinite(frames))[0]
        value = frames[frame, channel]
        raise UserError(f"hold {value} at [{frame}, {channel}], and must be finite")
    return frames


def within(frames: Frames, start: float, end: float) -> Frames:
    """Keeps a span, both ends included, given one frame a second. NaN leaves an end open."""
    if math.isnan(start):
        return frames
    return frames[max(math.floor(start), 0) : None if math.isnan(end) else math.floor(end) + 1]


def sample(frames: Frames, limit: int) -> Frames:
    """Returns at most `limit` frames, evenly spaced from the first."""
    return frames[np.arange(limit) * len(frames) // limit] if len(frames) > limit else frames


def needs_standardizing(spec: FeatureSpec) -> bool:
    scale = math.sqrt(np.mean(np.square(spec.mean) + np.square(spec.std)))
    return not USABLE_SCALE[0] <= scale <= USABLE_SCALE[1]


def standardize(frames: Float[np.ndarray, "... channels"], spec: FeatureSpec) -> np.ndarray:
    """A channel that never varied in training becomes zero: nothing was learned about it."""
    deviations = (frames - np.array(spec.mean)) / np.where(spec.std, spec.std, np.inf)
    return deviations.clip(-MAX_DEVIATION, MAX_DEVIATION).astype(np.float32)


class Moments:
    """Gathers a modality's statistics, an example at a time."""

    _count = _longest = 0

    def add(self, frames: Frames) -> None:
        if not self._count:  # From the first frame, so that a large mean cannot drown the variance.
            self._origin, self._sums = frames[0].astype(float), np.zeros((2, frames.shape[1]))
        shifted = frames - self._origin
        self._sums += shifted.sum(0), np.square(shifted).sum(0)
        self._count += len(frames)
        self._longest = max(self._longest, len(frames))

    def spec(self, name: str) -> FeatureSpec:
        shift, square = self._sums / self._count
        mean, std = self._origin + shift, np.sqrt(np.maximum(square - shift**2, 0))
        return FeatureSpec(name, self._longest, tuple(mean.tolist()), tuple(std.tolist()))
