"""What every kind of input has to say about itself, from a table's cell to a batch's arrays."""

import base64
import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from jaxtyping import Int

from data_pipelines.dataset import DataRules, Example, FeatureSpec, Row, array_key
from data_pipelines.errors import UserError
from data_pipelines.formats import cells, files, tables
from data_pipelines.formats.cells import BadCell

Arrays = dict[str, np.ndarray]
Sequences = tuple[Int[np.ndarray, "N"] | int, Int[np.ndarray, "N"] | int]
Form = Literal["tokens", "pixels", "array"]  # Pixels are uint8 [..., width, 3], and are packed.


class Statistics(Protocol):
    def add(self, array: np.ndarray, /) -> None: ...

    def spec(self, name: str) -> FeatureSpec: ...


@dataclasses.dataclass(frozen=True)
class Modality:
    """One input, as a model takes it. Its class is its kind.

    A value is what a `Row` holds, and an array is what an `Example` holds.
    """

    name: str
    spec: FeatureSpec | None = dataclasses.field(default=None, kw_only=True)  # See `statistics`.

    stored_as: ClassVar[Form] = "array"
    stand_in: ClassVar[str] = ""  # The key of the array that is collated where it is absent.

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> Any:
        """Returns the value in a row's cells of its columns, or None. May raise a `BadCell`."""
        raise NotImplementedError

    def listed(self, values: Any) -> list[Any]:
        """Takes one value from a caller, or several."""
        is_array = isinstance(values, np.ndarray) and values.dtype.kind in "uif" and values.ndim < 4
        is_one = is_array or isinstance(values, str | bytes | os.PathLike | Mapping)
        return list(values) if isinstance(values, Iterable) and not is_one else [values]

    def value(self, row: Row) -> Any:
        value = row.inputs.get(self.name)
        return None if tables.is_blank(value) else value

    @property
    def is_input(self) -> bool:
        """False for what every example has, and no case hides."""
        return True

    def fit(self, values: Iterable[tuple[str, Any]]) -> str:
        """Given each training row's place and value, returns its entry in `rules.fitted`."""
        return ""

    def notes(self, fitted: str) -> list[str]:
        """Says what `fit` chose."""
        return []

    def decode(self, value: Any) -> np.ndarray | None:
        """Returns None if the value turns out to hold nothing. A `UserError` makes a bad row."""
        raise NotImplementedError

    def encode(self, row: Row, rules: DataRules) -> tuple[np.ndarray | None, bool]:
        """Returns the array, and whether it had to be cut."""
        value = self.value(row)
        return None if value is None else self.decode(value), False

    def beside(self, row: Row) -> Example:
        """Returns its `stand_in`, if it has one."""
        return {}

    @property
    def fingerprint(self) -> str:
        """Differs if the same value could give another array."""
        return repr(dataclasses.replace(self, spec=None))

    def digest(self, value: Any) -> bytes:
        """Differs if the value does. It is empty for one that cannot be read."""
        if isinstance(value, tuple | list):
            return b"".join(hashlib.sha256(self.digest(part)).digest() for part in value)
        return np.asarray(value).tobytes() if hasattr(value, "__array__") else repr(value).encode()

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Returns a training value's content key, if its digest will not do, and a 16-bit peak."""
        return None, 0

    def key(self, row: Row, array: np.ndarray) -> int:
        """Equal for the duplicates among prepared examples, and 0 for what is never one."""
        return array_key(array)

    def statistics(self) -> Statistics | None:
        """Returns what gathers its `spec` from the training arrays, if it needs one."""
        return None

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        """Given `Index.sizes`, returns the tokens of each example, or zeros if that is fixed."""
        return np.zeros(len(sizes), np.int32)

    @property
    def longest(self) -> int:
        """The most that `lengths` can give."""
        return 0

    def tokens(self, length: int) -> int:
        """Returns how many its encoder computes for a row of a micro-batch of this length."""
        return 0

    def sequences(self, sizes: Int[np.ndarray, "N 2"]) -> Sequences:
        """Returns how many its encoder reads of each example, and the tokens of the longest."""
        return 1, np.maximum(self.lengths(sizes), self.tokens(0))

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Pads to `length`, but never past its own limit. None is an absent or a filler row."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Media(Modality):
    """Its value is a file's path or content, or from a caller anything else that it decodes."""

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> str | bytes | None:
        (cell,) = row
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:  # From Hugging Face.
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        path = cells.text_in(cell, name).strip()
        if encoded := cells.BASE64.fullmatch(path):
            try:
                return base64.urlsafe_b64decode(encoded[1] + "==")
            except ValueError:
                raise BadCell(f"its {name} is base64 that has been cut short") from None
        if len(path) > cells.MAX_NAME_CHARACTERS:
            raise BadCell(f"its {name}, {path[:30]!r}..., is too long for a path and is not base64")
        if not (files.is_local(path) or path.startswith("gs://")):
            raise BadCell(f"its {name} {path[:200]} is a web address; download it, and give a path")
        return cells.path_in(path, folder) if path else None

    def digest(self, value: Any) -> bytes:
        if isinstance(value, str | os.PathLike):
            return files.digest(value) or b""
        return hashlib.sha256(value if isinstance(value, bytes) else super().digest(value)).digest()

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Files with other tags, or in another container, can decode to the same."""
        with contextlib.suppress(UserError):  # `encode` reports a bad file, with its row.
            if keyed and (array := self.decode(value)) is not None:
                return self.key(Row("", {}), array), 0
        return 0, 0
