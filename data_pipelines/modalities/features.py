"""Precomputed features as an input: checking the arrays, sampling frames, and standardizing."""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from etils import epath
from jaxtyping import Float

from data_pipelines.dataset import DataRules, FeatureSpec, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.formats.cells import BadCell
from data_pipelines.modalities.modality import Arrays, Media, Modality

Frames = Float[np.ndarray, "frames channels"]

# Newly initialized matrices suit features whose root mean square is within these bounds.
USABLE_SCALE = (0.25, 4.0)
# In standard deviations. A channel that barely varied in training can later stray by thousands.
MAX_DEVIATION = 10.0
# What NumPy raises for a damaged file.
NUMPY_ERRORS = (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)
_ARRAYS_SAMPLED_FOR_WIDTH = 25


@dataclasses.dataclass(frozen=True)
class Features(Media):
    """Reads the kind "features", whose array is float32 [frames, width], computed elsewhere.

    A value is an array, or a .npy file's path or content.
    """

    frames: int  # An array with more frames than this is sampled evenly.
    standardized: bool = False  # Whether `collate` standardizes each channel.
    # Whether a template took it from the data's feature files, without `data.inputs` naming it.
    # The source has then checked and sampled its arrays, and prepared data hashes them as they are.
    from_template: bool = False

    rows_at_once: ClassVar[int] = 32

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> Any:
        """Returns the array in a cell that is or spells a list of numbers, or else its file."""
        (cell,) = row
        try:
            if isinstance(cell, str) and cell.lstrip().startswith("["):
                # NumPy prints numbers separated by spaces alone.
                cell = json.loads(cell) if "," in cell else cell.strip(" []").split()
            if isinstance(cell, list):
                return np.array(cell, float)
            return super().read(row, name, folder)
        except BadCell:
            raise
        except (ValueError, TypeError, RecursionError):
            raise BadCell(f"its {name} is not a list of numbers, or of such lists") from None

    def listed(self, values: Any) -> list[Any]:
        """Returns a caller's argument as a list with one value for each example.

        A file, or any library's array of frames, is one example. A list has one in each entry.
        """
        if isinstance(values, str | bytes | os.PathLike):
            return [values]
        if hasattr(values, "__array__"):
            is_empty_column = hasattr(values, "isna") and values.ndim == 1 and values.isna().all()
            values = np.asarray(values)
            if values.ndim < 3 and values.dtype != object and not is_empty_column:
                return [values]
        return list(values) if isinstance(values, Iterable) else [values]

    def fit(self, values: Iterable[tuple[str, Any]]) -> str:
        """Returns the width that every array must have, as text."""
        if self.from_template:
            return ""
        width = commonest_width(functools.partial(_array_in, value) for _, value in values)
        return str(width) if width else ""

    def decode(self, value: Any, width: int = 0) -> Frames | None:
        """Returns an array's sampled frames, or None if it is empty.

        The array must be as wide as `spec` says or, before there is one, as any nonzero `width`.
        """
        expected_width = self.spec.width if self.spec else width or None
        try:
            frames = checked(value, expected_width)
        except UserError as error:
            raise UserError(f"the {self.name} features {error}") from None
        return sample(frames, self.frames) if len(frames) else None

    def encode(self, row: Row, rules: DataRules) -> tuple[Frames | None, bool]:
        """Returns the row's sampled frames, read from their file if need be, and False."""
        value = self.value(row)
        if value is None:
            return None, False
        fitted_width = int(dict(rules.fitted).get(self.name, 0))
        return self.decode(_array_in(value), fitted_width), False

    @property
    def fingerprint(self) -> str:
        """Returns the frame limit as text, or nothing if the source has applied it already."""
        return "" if self.from_template else f"{self.frames} frames"

    def digest(self, value: Any) -> bytes:
        """Returns a template's array as its bytes, and any other value as the hash of those."""
        return Modality.digest(self, value) if self.from_template else super().digest(value)

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Returns a hash of the sampled frames, for finding duplicates; see `Modality.inspect`.

        A template's frames are sampled already, so their digest will do.
        """
        return (None, 0) if self.from_template else super().inspect(value, keyed)

    def statistics(self) -> "Moments":
        """Returns a new accumulator of each channel's mean and standard deviation."""
        return Moments()

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Returns "values" [B, frames, width] and "mask" [B, frames], true for real frames."""
        assert self.spec
        values = np.zeros((len(arrays), self.spec.frames, self.spec.width), np.float32)
        mask = np.zeros(values.shape[:2], bool)
        for row_index, array in enumerate(arrays):
            if array is not None:
                frames = sample(array, self.spec.frames)
                values[row_index, : len(frames)] = frames
                mask[row_index, : len(frames)] = True
        if self.standardized:
            values[mask] = standardize(values[mask], self.spec)
        return {"values": values, "mask": mask}


def _array_in(value: Any) -> Any:
    """Returns the array in a .npy file's path or content. Any other value is returned as it is."""
    if isinstance(value, str | os.PathLike):
        return read_array(epath.Path(value))
    return read_array(value) if isinstance(value, bytes) else value


def read_array(source: epath.Path | bytes) -> np.ndarray:
    """Returns the array in a .npy file, given its path or its content, and never unpickles."""
    name = "the array" if isinstance(source, bytes) else source
    with files.reading(name):
        try:
            content = source if isinstance(source, bytes) else source.read_bytes()
            array = np.load(io.BytesIO(content), allow_pickle=False)
        except NUMPY_ERRORS:
            array = None
    if not isinstance(array, np.ndarray):
        raise UserError(f"{name} is damaged, or is no .npy file of numbers.")
    return array


def commonest_width(array_readers: Iterable[Callable[[], Any]]) -> int | None:
    """Returns the commonest width among the first usable arrays, or None if none is usable.

    Going by the first array alone would blame all the others if that one were odd.
    """
    counts: collections.Counter[int] = collections.Counter()
    for read in array_readers:
        with contextlib.suppress(UserError):  # It is reported with the row that needs the array.
            if width := checked(read(), None).shape[1]:
                counts[width] += 1
        if counts.total() == _ARRAYS_SAMPLED_FOR_WIDTH:
            break
    return counts.most_common(1)[0][0] if counts else None


def checked(values: Any, width: int | None) -> Frames:
    """Returns an array of frames [frames, width], or one frame [width], as float32 frames.

    Raises:
        UserError: If the values are not finite numbers in such a shape, or not of the given
            `width`. The message is meant to follow the array's name, as in "are 5 wide, not 3".
    """
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        raise UserError("are not an array of numbers") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise UserError("are not an array of numbers")
    if array.ndim not in (1, 2):
        raise UserError(f"have the shape {list(array.shape)}, not [frames, width] or [width]")
    if not array.size:
        return np.zeros((0, width or 0), np.float32)
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and is refused below.
        frames = np.atleast_2d(array).astype(np.float32)
    if width not in (None, frames.shape[1]):
        raise UserError(f"are {frames.shape[1]:,} wide, not {width:,}")
    if not np.isfinite(frames).all():
        frame, channel = np.argwhere(~np.isfinite(frames))[0]
        value = frames[frame, channel]
        raise UserError(f"hold {value} at [{frame}, {channel}], and must be finite")
    return frames


def within(frames: Frames, start: float, end: float) -> Frames:
    """Returns the frames from `start` to `end` seconds inclusive, given one frame a second.

    A `start` of NaN keeps all frames, and an `end` of NaN keeps all from the start.
    """
    if math.isnan(start):
        return frames
    first = max(math.floor(start), 0)
    stop = None if math.isnan(end) else math.floor(end) + 1
    return frames[first:stop]


def sample(frames: Frames, limit: int) -> Frames:
    """Returns at most `limit` frames, evenly spaced from the first."""
    return frames[np.arange(limit) * len(frames) // limit] if len(frames) > limit else frames


def needs_standardizing(spec: FeatureSpec) -> bool:
    """Returns whether the features are too large or too small for newly initialized layers."""
    root_mean_square = math.sqrt(np.mean(np.square(spec.mean) + np.square(spec.std)))
    return not USABLE_SCALE[0] <= root_mean_square <= USABLE_SCALE[1]


def standardize(
    frames: Float[np.ndarray, "... channels"], spec: FeatureSpec
) -> Float[np.ndarray, "... channels"]:
    """Returns each channel's distance from its training mean in standard deviations, clipped.

    A channel that never varied in training becomes zero, since nothing was learned about it.
    """
    deviations = (frames - np.array(spec.mean)) / np.where(spec.std, spec.std, np.inf)
    return deviations.clip(-MAX_DEVIATION, MAX_DEVIATION).astype(np.float32)


def centre_and_spread(spec: FeatureSpec) -> tuple[tuple[float, ...], float]:
    """Returns the shift and the divisor that give collated features unit mean square on average.

    They are the same for every row, so rows keep their magnitudes relative to each other.
    """
    if needs_standardizing(spec):  # `collate` has done it.
        return (0.0,) * spec.width, 1.0
    return spec.mean, math.sqrt(np.mean(np.square(spec.std))) or 1.0


def rescale(
    vectors: Float[np.ndarray, "N channels"], old_spec: FeatureSpec, new_spec: FeatureSpec
) -> Float[np.ndarray, "N channels"]:
    """Converts features that were scaled by one training split's statistics to another's."""
    old_spread = old_spec.std if needs_standardizing(old_spec) else centre_and_spread(old_spec)[1]
    raw = vectors * np.array(old_spread) + np.array(old_spec.mean)
    collated = standardize(raw, new_spec) if needs_standardizing(new_spec) else raw
    centre, spread = centre_and_spread(new_spec)
    return ((collated - np.array(centre)) / spread).astype(np.float32)


class Moments:
    """Accumulates the mean and the standard deviation of each channel, an example at a time."""

    def __init__(self) -> None:
        self._frame_count = 0
        self._most_frames = 0

    def add(self, frames: Frames) -> None:
        """Counts one example's frames."""
        if not self._frame_count:
            # The sums are relative to the first frame, so a large mean cannot drown the variance.
            self._first_frame = frames[0].astype(float)
            self._sum = np.zeros(frames.shape[1])
            self._sum_of_squares = np.zeros(frames.shape[1])
        offsets = frames - self._first_frame
        self._sum += offsets.sum(0)
        self._sum_of_squares += np.square(offsets).sum(0)
        self._frame_count += len(frames)
        self._most_frames = max(self._most_frames, len(frames))

    def spec(self, name: str) -> FeatureSpec:
        """Returns the statistics of all the frames added so far."""
        mean_offset = self._sum / self._frame_count
        variance = self._sum_of_squares / self._frame_count - mean_offset**2
        mean = self._first_frame + mean_offset
        std = np.sqrt(np.maximum(variance, 0))
        return FeatureSpec(name, self._most_frames, tuple(mean.tolist()), tuple(std.tolist()))
