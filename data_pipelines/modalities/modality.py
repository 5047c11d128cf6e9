"""The interface that every kind of input implements, from a table's cell to a batch's arrays."""

import base64
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from data_pipelines.dataset import DataRules, Example, FeatureSpec, Row, array_key
from data_pipelines.errors import UserError
from data_pipelines.formats import cells, files, tables
from data_pipelines.formats.cells import BadCell

Arrays = dict[str, np.ndarray]  # One modality's part of a batch.
# For each example, how many sequences an encoder reads, and the tokens in the longest of them.
Sequences = tuple[Int[np.ndarray, "N"] | int, Int[np.ndarray, "N"] | int]
# How prepared data stores an array. Pixels are uint8 [..., width, 3], and are compressed.
StorageForm = Literal["tokens", "pixels", "array"]


class Interpretation(NamedTuple):
    """Holds what a model could make of one input of a row to predict."""

    array: np.ndarray | None  # None if the input counts as missing.
    # Clauses without a full stop on what was cut, unseen, unreadable or far out of range.
    notes: Sequence[str] = ()


class Statistics(Protocol):
    """Accumulates statistics over a modality's training arrays."""

    def add(self, array: np.ndarray, /) -> None:
        """Counts one example's array."""

    def spec(self, name: str) -> FeatureSpec:
        """Returns the statistics of all the arrays added so far."""


@dataclasses.dataclass(frozen=True)
class Modality:
    """Turns one of a model's inputs into arrays. Each kind of input has a subclass.

    An input goes through three steps:

    1. `read` takes the *value*, such as a text or a file's path, from a table's cells. A `Row`
       holds values.
    2. `encode` turns the value into an *array*, such as tokens. An `Example` holds arrays.
    3. `collate` pads and stacks the arrays of several examples for a batch.

    The other methods serve preparing (fingerprints, duplicates, statistics) and batch planning.
    """

    name: str
    # What `statistics` gathered from the training split, for a kind that needs that.
    spec: FeatureSpec | None = dataclasses.field(default=None, kw_only=True)

    stored_as: ClassVar[StorageForm] = "array"
    # The key of the placeholder array that is collated where the input is absent, if it has one.
    placeholder_key: ClassVar[str] = ""
    # How many rows a thread is handed at once: enough to repay that, and few if they are large.
    rows_at_once: ClassVar[int] = 64

    @property
    def is_input(self) -> bool:
        """Returns False for a constant part of every example, which no missing case hides."""
        return True

    # From cells to values.

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> Any:
        """Returns the input's value in one row of a table, or None if it is missing there.

        Args:
            row: The row's cells in the input's columns.
            name: The input's name, for messages.
            folder: Where relative paths start.

        Raises:
            BadCell: If the cells cannot hold this kind of input.
        """
        raise NotImplementedError

    def listed(self, values: Any) -> list[Any]:
        """Returns a caller's argument, which is one value or several, as a list of values."""
        is_numeric_array = isinstance(values, np.ndarray) and values.dtype.kind in "uif"
        if is_numeric_array and values.ndim < 4:  # Four dimensions are a stack of images.
            return [values]
        if isinstance(values, str | bytes | os.PathLike | Mapping):
            return [values]
        return list(values) if isinstance(values, Iterable) else [values]

    def value(self, row: Row) -> Any:
        """Returns this input's value in a row, or None if it is absent or blank."""
        value = row.inputs.get(self.name)
        return None if tables.is_blank(value) else value

    # From values to arrays.

    def fit(self, values: Iterable[tuple[str, Any]]) -> str:
        """Learns from the training rows what `encode` needs, such as a column's categories.

        Args:
            values: For each training row that has this input, its file and row, and the value.

        Returns:
            The modality's entry in `DataRules.fitted`, or "" if it has nothing to learn.
        """
        return ""

    def notes(self, fitted: str) -> list[str]:
        """Returns sentences that tell the user what `fit` chose, given its result."""
        return []

    def decode(self, value: Any) -> np.ndarray | None:
        """Returns the array for a value, or None if the value turns out to hold nothing.

        Raises:
            UserError: If the value is unusable, which makes its row a bad row.
        """
        raise NotImplementedError

    def encode(self, row: Row, rules: DataRules) -> tuple[np.ndarray | None, bool]:
        """Returns this input's array for a row, or None, and whether it had to be truncated."""
        value = self.value(row)
        if value is None:
            return None, False
        return self.decode(value), False

    def interpret(self, row: Row, rules: DataRules) -> Interpretation:
        """Returns this input's array for a row to predict, with notes on what the model misses.

        Prediction calls this in place of `encode`. A kind overrides it if a valid value can hold
        something that the model cannot read, such as a category that training never saw.

        Raises:
            UserError: If the value is unusable, which makes its row a bad row.
        """
        array, was_truncated = self.encode(row, rules)
        return Interpretation(array, [f"the end of {self.name} was cut"] if was_truncated else [])

    def encode_together(
        self, rows: Sequence[Row], rules: DataRules, allows_notes: bool
    ) -> Sequence[np.ndarray | None]:
        """Returns the arrays of several rows, if this kind has a faster way than one by one.

        It gives None for each row that it leaves to `encode` or `interpret`. Those include the rows
        that are bad or truncated and, unless it `allows_notes`, all that have any note.
        """
        return [None] * len(rows)

    def beside(self, row: Row) -> Example:
        """Returns any array that the model reads in place of this input when the input is hidden.

        It is stored with the row, under `placeholder_key`. Most kinds have none.
        """
        return {}

    # For preparing a dataset. Stored data is found by these results, so they must not change.

    @property
    def fingerprint(self) -> str:
        """Returns a text that differs between modalities that could encode a value differently."""
        raise NotImplementedError

    def digest(self, value: Any) -> bytes:
        """Returns bytes that identify a value's content, or none if it cannot be read."""
        if isinstance(value, tuple | list):
            return b"".join(hashlib.sha256(self.digest(part)).digest() for part in value)
        if hasattr(value, "__array__"):
            return np.asarray(value).tobytes()
        return repr(value).encode()

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Examines a training value before the splits are drawn.

        Args:
            value: The value, not yet decoded.
            keyed: Whether the content key is needed, which may take decoding the value.

        Returns:
            The content key, which is equal for duplicates: 0 for a value that is never one, and
            None where its `digest` will do. Then the brightest level of a 16-bit image, or 0.
        """
        return None, 0

    def key(self, row: Row, array: np.ndarray) -> int:
        """Returns a number that is equal for duplicate arrays, or 0 for what is never one."""
        return array_key(array)

    def statistics(self) -> Statistics | None:
        """Returns a new accumulator for `spec`, or None if this kind needs no statistics."""
        return None

    # From arrays to batches.

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        """Returns each example's length in tokens given `Index.sizes`, or zeros if it is fixed."""
        return np.zeros(len(sizes), np.int32)

    @property
    def longest(self) -> int:
        """Returns the greatest length that `lengths` can give."""
        return 0

    def tokens(self, length: int) -> int:
        """Returns how many tokens the encoder computes for one row that is padded to `length`."""
        return 0

    def sequences(self, sizes: Int[np.ndarray, "N 2"]) -> Sequences:
        """Returns the number of sequences in each example, and the tokens in the longest."""
        return 1, np.maximum(self.lengths(sizes), self.tokens(0))

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Stacks the arrays of a micro-batch, padded to `length` or to this input's own limit.

        An array is None in a row that lacks the input, and in a padding row.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Media(Modality):
    """Is the base of the kinds whose value may be a file, given as its path or its content."""

    rows_at_once: ClassVar[int] = 1

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> str | bytes | None:
        """Returns the path or the content in a cell, which may also hold the content as base64."""
        (cell,) = row
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:  # From Hugging Face.
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        text = cells.text_in(cell, name).strip()
        if encoded := cells.BASE64.fullmatch(text):
            try:
                return base64.urlsafe_b64decode(encoded[1] + "==")
            except ValueError:
                raise BadCell(f"its {name} is base64 that has been cut short") from None
        if len(text) > cells.MAX_NAME_CHARACTERS:
            raise BadCell(f"its {name}, {text[:30]!r}..., is too long for a path and is not base64")
        if not (files.is_local(text) or text.startswith("gs://")):
            raise BadCell(f"its {name} {text[:200]} is a web address; download it, and give a path")
        return cells.path_in(text, folder) if text else None

    def digest(self, value: Any) -> bytes:
        """Returns the hash of the file's content, or no bytes if the file cannot be read."""
        if isinstance(value, str | os.PathLike):
            return files.digest(value) or b""
        content = value if isinstance(value, bytes) else super().digest(value)
        return hashlib.sha256(content).digest()

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Returns a hash of the decoded content if `keyed`, and 0 for the brightest level.

        Files with different tags or containers can so be found to be duplicates.
        """
        with contextlib.suppress(UserError):  # `encode` reports a bad file, with its row.
            if keyed and (array := self.decode(value)) is not None:
                return self.key(Row("", {}), array), 0
        return 0, 0
