"""Encodes many rows of a table input at once, a column at a time.

`Schema.encode` defines what becomes of a row. This gives the same arrays several times faster,
since NumPy handles all of a column's plain numbers together and any other text is encoded only
once. It leaves to `Schema.encode` every row about which there is something to say.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from data_pipelines.formats import numbers
from data_pipelines.modalities.columns import Column, Schema, texts_of


class _EncodedColumn(NamedTuple):
    """Holds what became of each cell of a column. The first three are as in `EncodedCell`."""

    scores: Float[np.ndarray, "N"]
    codes: Float[np.ndarray, "N"]
    is_used: Bool[np.ndarray, "N"]
    is_ordinary: Bool[np.ndarray, "N"]


def ordinary_arrays(
    schema: Schema, rows: Sequence[Sequence[Any]], allows_notes: bool
) -> list[Float[np.ndarray, "columns 2"] | None]:
    """Returns the array of each ordinary row, and None for any other.

    A row is ordinary if the model can use one of its cells, and no cell is a mistake or is written
    by another convention than training's.

    Args:
        schema: How the columns are encoded.
        rows: The cells of each row, in the order of the columns.
        allows_notes: Whether a row is ordinary even if one of its cells has a note.

    Raises:
        UserError: If a cell holds a list, a dict or bytes.
    """
    arrays = np.zeros((len(rows), len(schema.columns), 2), np.float32)
    is_used = np.zeros(len(rows), bool)
    is_ordinary = np.ones(len(rows), bool)
    for number, cells in enumerate(zip(*rows, strict=True)):
        encoded = _encode_column(schema.columns[number], texts_of(cells), allows_notes)
        arrays[:, number, 0] = encoded.scores
        arrays[:, number, 1] = encoded.codes
        is_used |= encoded.is_used
        is_ordinary &= encoded.is_ordinary
    codes = arrays[..., 1]
    codes += (codes > 0) * np.array(schema.earlier_categories)
    is_ordinary &= is_used
    return [
        array if ordinary else None for array, ordinary in zip(arrays, is_ordinary, strict=True)
    ]


def _encode_column(column: Column, texts: Sequence[str], allows_notes: bool) -> _EncodedColumn:
    """Returns what `Column.encode` makes of each cell, if its row keeps training's conventions."""
    count = len(texts)
    encoded = _EncodedColumn(
        np.zeros(count), np.zeros(count), np.ones(count, bool), np.ones(count, bool)
    )
    values = _ordinary_numbers(column, texts)
    is_number = ~np.isnan(values)
    if is_number.any():
        encoded.scores[is_number] = column.scores_of(values[is_number])
        if column.categories:
            is_whole = values % 1 == 0
            distinct, which = np.unique(values[is_whole], return_inverse=True)
            distinct_codes = np.array(list(map(column.code_of_number, distinct.tolist())))
            encoded.codes[is_whole] = distinct_codes[which]
    if is_number.all():
        return encoded

    other_texts = [texts[position] for position in np.flatnonzero(~is_number).tolist()]
    number_of_text = {text: number for number, text in enumerate(set(other_texts))}
    results = []
    for text in number_of_text:
        cell = column.encode(text, row_breaks_convention=lambda: False)
        has_remark = bool(cell.mistake or (cell.note and not allows_notes))
        is_ordinary = not (has_remark or column.breaks_convention(text))
        results.append((cell.score, cell.code, cell.is_used, is_ordinary))
    by_cell = np.array(results, float)[[number_of_text[text] for text in other_texts]]
    for field, field_values in zip(encoded, by_cell.T, strict=True):
        field[~is_number] = field_values
    return encoded


def _ordinary_numbers(column: Column, texts: Sequence[str]) -> Float[np.ndarray, "N"]:
    """Returns the value of each plain number that raises no doubt and no note, and else NaN."""
    if column.kind != "number" or column.convention == ",":
        return np.full(len(texts), np.nan)
    values, may_be_ambiguous = numbers.read_plain(texts)
    is_ordinary = column.is_near(values, column.far_margin)
    if column.convention == "." and not column.were_whole:
        # Within training's range, 1.234 does not suggest another decimal mark than the point.
        is_ordinary &= ~may_be_ambiguous | column.is_near(values, 0)
    else:
        is_ordinary &= ~may_be_ambiguous
    return np.where(is_ordinary, values, np.nan)
