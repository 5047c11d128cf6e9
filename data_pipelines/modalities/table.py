"""Reads several columns of numbers and categories as one input."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from data_pipelines.dataset import DataRules, Row
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats.cells import BadCell
from data_pipelines.formats.tables import column_key, is_blank
from data_pipelines.modalities import column_batches, column_fitting, table_version_2
from data_pipelines.modalities.columns import EncodedCell, Schema, texts_of
from data_pipelines.modalities.modality import Arrays, Interpretation, Modality

_FEWEST_ROWS_TOGETHER = 16  # Fewer rows are encoded faster one by one.


@dataclasses.dataclass(frozen=True)
class TableModality(Modality):
    """Reads the kind "table", whose array has a number and a category code for each column.

    A value is the row's cells in the order of `columns`, or from a caller a mapping by column.
    """

    columns: tuple[str, ...]
    decimal: str = ""  # The decimal mark, or "" to go by the cells.
    categories: tuple[str, ...] = ()  # The columns that are codes, whatever they look like.

    rows_at_once: ClassVar[int] = 1024

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> tuple[str, ...] | None:
        """Returns the cells as normalized texts, or None if all are blank."""
        try:
            texts = texts_of(row)
        except UserError as error:
            raise BadCell(str(error)) from None
        return texts if any(texts) else None

    def listed(self, values: Any) -> list[Any]:
        """Returns a caller's argument as a list of values. A data frame has one in each row."""
        is_data_frame = hasattr(values, "columns") and hasattr(values, "to_dict")
        return super().listed(values.to_dict("records") if is_data_frame else values)

    def cells(self, value: Any) -> Sequence[Any]:
        """Returns the cells of a value in the order of `columns`. An omitted cell is None.

        Raises:
            UserError: If a mapping has an unknown column, or a sequence has the wrong length.
        """
        if isinstance(value, Mapping):
            names_by_key = {column_key(name): name for name in value}
            keys = [column_key(column) for column in self.columns]
            known_keys = set(keys)
            unknown = [str(name) for key, name in names_by_key.items() if key not in known_keys]
            if unknown:
                advice = suggest(unknown[0], self.columns)
                raise UserError(f"{self.name} has no column {unknown[0]!r}. {advice}")
            return [value[names_by_key[key]] if key in names_by_key else None for key in keys]
        cells = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
        if len(cells) != len(self.columns):
            raise UserError(
                f"{self.name} needs a mapping with the columns {', '.join(self.columns)}"
            )
        return cells

    def fit(self, values: Iterable[tuple[str, Any]]) -> str:
        """Returns the `Schema` of the training rows, as JSON."""
        rows = ((where, self.cells(value)) for where, value in values)
        schema = column_fitting.fit(self.columns, rows, self.decimal, self.categories)
        return json.dumps(schema.to_json())

    def notes(self, fitted: str) -> list[str]:
        """Returns a line for each column that says how it is read."""
        return list(schema_of(fitted).notes)

    @staticmethod
    def category_count(fitted: str) -> int:
        """Returns the number of categories in all columns together, given the result of `fit`."""
        return schema_of(fitted).category_count

    def encode(
        self, row: Row, rules: DataRules
    ) -> tuple[Float[np.ndarray, "columns 2"] | None, bool]:
        """Returns each column's number and category code, or None if it is missing, and False.

        Raises:
            UserError: If a cell looks like a mistyped number, or could be either of two values.
        """
        cells = self._encode_cells(row, rules)
        if mistakes := [cell.mistake for cell in cells if cell.mistake]:
            raise UserError(mistakes[0])
        # A row with nothing but rare categories is no bad row, so without other inputs it is kept.
        is_used = any(cell.is_used for cell in cells)
        if not cells or (not is_used and _has_input_beside_tables(row)):
            return None, False
        return self._schema(rules).array(cells), False

    def interpret(self, row: Row, rules: DataRules) -> Interpretation:
        """Returns the array of a row to predict, and notes on its unreadable or unusual cells.

        A cell that cannot be read counts as missing, and so does the input if no cell can be.
        """
        cells = self._encode_cells(row, rules)
        is_used = any(cell.is_used for cell in cells)
        array = self._schema(rules).array(cells) if is_used else None
        return Interpretation(array, [cell.note for cell in cells if cell.note])

    def encode_together(
        self, rows: Sequence[Row], rules: DataRules, allows_notes: bool
    ) -> Sequence[np.ndarray | None]:
        """Returns the arrays of the ordinary rows, which are encoded a column at a time."""
        encoder = _encoder(dict(rules.fitted)[self.name])
        if len(rows) >= _FEWEST_ROWS_TOGETHER and isinstance(encoder, Schema):
            values = map(self.value, rows)
            empty = [""] * len(self.columns)
            with contextlib.suppress(UserError):  # `encode` reports a bad value, with its row.
                cells = [empty if value is None else self.cells(value) for value in values]
                return column_batches.ordinary_arrays(encoder, cells, allows_notes)
        return super().encode_together(rows, rules, allows_notes)

    def _encode_cells(self, row: Row, rules: DataRules) -> list[EncodedCell]:
        """Returns the encoding of each of a row's cells, or none if the row has no such input."""
        value = self.value(row)
        if value is None:
            return []
        return _encoder(dict(rules.fitted)[self.name]).encode(self.cells(value)) or []

    def _schema(self, rules: DataRules) -> Schema:
        return schema_of(dict(rules.fitted)[self.name])

    @staticmethod
    def random_cells(fitted: str, rng: np.random.Generator) -> list[str]:
        """Returns a row of cells such as training saw, given the result of `fit`."""
        cells = []
        for column in schema_of(fitted).columns:
            if column.knots:
                number = float(rng.choice(column.knots))
                is_time = column.kind in ("date", "duration")
                cells.append(column.describe(number) if is_time else f"{number:.17e}")
            else:
                cells.append(str(rng.choice([name for name in column.categories if name] or ["a"])))
        return cells

    @property
    def fingerprint(self) -> str:
        """Returns the settings that decide the arrays, as prepared data spells them."""
        return (
            f"Table(name={self.name!r}, spec=None, columns={self.columns!r}, "
            f"decimal={self.decimal!r}, categories={self.categories!r})"
        )

    def digest(self, value: Any) -> bytes:
        """Returns what `Modality.digest` does, and faster for the texts that `read` gives."""
        if isinstance(value, tuple) and set(map(type, value)) == {str}:
            return b"".join([hashlib.sha256(repr(text).encode()).digest() for text in value])
        return super().digest(value)

    def inspect(self, value: Any, keyed: bool) -> tuple[int | None, int]:
        """Returns (0, 0): a table's cells make no duplicate, and have no brightest level."""
        return 0, 0

    def key(self, row: Row, array: np.ndarray) -> int:
        """Returns 0, so that equal cells make no duplicate: different things often have them."""
        return 0

    def tokens(self, length: int) -> int:
        """Returns 1, since a row of the table is encoded as a single token."""
        return 1

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Returns "numbers" and "codes", each [B, columns] and zero for an absent row."""
        absent = np.zeros((len(self.columns), 2), np.float32)
        pairs = np.stack([absent if array is None else array for array in arrays])
        return {"numbers": pairs[..., 0], "codes": pairs[..., 1].astype(np.int32)}


@functools.lru_cache(maxsize=32)
def schema_of(fitted: str) -> Schema:
    """Returns the schema in the result of `TableModality.fit`."""
    return Schema.from_json(json.loads(fitted))


@functools.lru_cache(maxsize=32)
def _encoder(fitted: str) -> Schema | table_version_2.Encoder:
    """Returns what encodes a row's cells by the rules that the schema was fitted under."""
    schema = schema_of(fitted)
    is_former = schema.version == table_version_2.SCHEMA_VERSION
    return table_version_2.Encoder(schema) if is_former else schema


def _has_input_beside_tables(row: Row) -> bool:
    """Returns whether a row has a value other than a table's, which is a collection of cells."""
    return not all(
        is_blank(value) or isinstance(value, tuple | list | Mapping)
        for value in row.inputs.values()
    )
