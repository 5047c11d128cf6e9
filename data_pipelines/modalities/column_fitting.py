"""Works out from the training rows how each column of a table input is encoded.

The result is stored with the model, so it has no category or number of fewer than `MIN_ROWS` rows.
"""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from data_pipelines import parallel
from data_pipelines.dataset import MIN_ROWS
from data_pipelines.errors import UserError
from data_pipelines.formats import numbers, tables
from data_pipelines.modalities import quantiles
from data_pipelines.modalities.column_formats import ColumnFormat
from data_pipelines.modalities.columns import (
    GAP_SIGNS,
    GAPS,
    Column,
    Schema,
    category_of_number,
    has_digit,
    texts_of,
)

MAX_CATEGORIES = 1000  # A column keeps this many, the commonest.
_ROWS_IN_A_CHUNK = 1024
_ROWS_FOR_A_CODE = 20  # Whole numbers that repeat this often on average may as well be codes.
_MAX_TYPO_SHARE = 0.01  # If more cells than this have digits but no number, they are no mistakes.
_MIN_PADDED_SHARE = 0.05  # If fewer numbers than this have a zero in front, it means nothing.
_PADDED = re.compile(r"0\d+")
_CODE = re.compile(r"0\d{3,}|\d{16,}")  # Shorter padded numbers may be months, hours or weights.
_CODE_COLUMN_NAME = re.compile(
    r"(?:^|[\W_]|(?<=[a-z])(?=[A-Z]))(?i:id|code|zip|zipcode|postcode|sku|ean|isbn|upc|phone)$"
)


def fit(
    names: Sequence[str],
    rows: Iterable[tuple[str, Sequence[Any]]],
    decimal: str = "",
    categories: Collection[str] = (),
) -> Schema:
    """Returns how to encode each column, given the training rows in any order.

    Args:
        names: The names of the columns.
        rows: For each training row, its file and row for messages, and its cells.
        decimal: The decimal mark, or "" to go by the cells.
        categories: The columns that hold codes, whatever they look like.

    Raises:
        UserError: If a cell could be either of two numbers or dates and nothing shows which, or if
            nothing can be learned from a column.
    """
    locations = []
    rows_of_gaps: collections.Counter[tuple[str, ...]] = collections.Counter()
    # Until its column's turn, a cell is a line of a long text, which takes a sixth of the memory.
    chunks_by_column: list[list[str]] = [[] for _ in names]
    for some_rows in parallel.batched(rows, _ROWS_IN_A_CHUNK):
        locations += [where for where, _ in some_rows]
        texts_by_row = [texts_of(cells) for _, cells in some_rows]
        rows_of_gaps.update(filter(GAPS.issuperset, texts_by_row))
        for chunks, texts in zip(chunks_by_column, zip(*texts_by_row, strict=True), strict=True):
            chunks.append("\n".join(texts))  # `texts_of` leaves no line break in a cell.
    texts_by_column = (
        [text for chunk in chunks for text in chunk.split("\n")] for chunks in chunks_by_column
    )
    code_columns = {tables.column_key(name) for name in categories}
    fitters = [
        _fitter_of(name, column_texts, locations, tables.column_key(name) in code_columns)
        for name, column_texts in zip(names, texts_by_column, strict=True)
    ]
    # A row without any value has no table, and the model never sees its gaps.
    for texts, count in rows_of_gaps.items():
        if all(text in fitter.gaps for fitter, text in zip(fitters, texts, strict=True)):
            for fitter, text in zip(fitters, texts, strict=True):
                fitter.counts[text] -= count

    decimal_marks = {mark for fitter in fitters for mark in fitter.evidence if mark in (".", ",")}
    columns = [fitter.column(decimal, decimal_marks) for fitter in fitters]
    useless = [
        problem
        for fitter, column in zip(fitters, columns, strict=True)
        if not column.knots and (problem := fitter.why_useless())
    ]
    if useless:
        raise UserError("\n".join(useless))
    if not any(column.knots or any(column.categories) for column in columns):
        raise UserError(
            f"Nothing can be learned from the table of {', '.join(names)}: it has no numbers, and "
            f"no value that {MIN_ROWS} training rows share. Add rows, or take it out of "
            "data.inputs."
        )
    notes = [fitter.note(column) for fitter, column in zip(fitters, columns, strict=True)]
    return Schema(tuple(columns), tuple(notes))


def _fitter_of(
    name: str, texts: Sequence[str], locations: Sequence[str], is_listed_as_codes: bool
) -> "_ColumnFitter":
    """Returns the fitter of a column, without examining each of its plain numbers by itself.

    All such numbers say the same about the column's format, so one of them stands for the others
    while that is found. If the column turns out to hold something else, each counts as its text.
    """
    values, may_be_ambiguous = numbers.read_plain(texts)
    may_be_flag = (values == 0) | (values == 1)
    is_plain = ~(np.isnan(values) | may_be_ambiguous | may_be_flag)
    if is_plain.any():
        plain_texts = list(itertools.compress(texts, is_plain.tolist()))
        # One that has a decimal point is evidence of the column's decimal mark.
        example = next((text for text in plain_texts if "." in text), plain_texts[0])
        fewer_texts = np.array(texts, object)
        fewer_texts[is_plain] = example
        fitter = _ColumnFitter(
            name, fewer_texts.tolist(), locations, is_listed_as_codes, {example: values[is_plain]}
        )
        if fitter.kind == "number":
            return fitter
    return _ColumnFitter(name, texts, locations, is_listed_as_codes, {})


class _ColumnFitter(ColumnFormat):
    """Derives a `Column` from the training cells of one column."""

    def __init__(
        self,
        name: str,
        texts: Sequence[str],
        locations: Sequence[str],
        is_listed_as_codes: bool,
        stands_for: Mapping[str, Float[np.ndarray, "n"]],
    ) -> None:
        """Counts the cells as `ColumnFormat` does, and finds any numbers that are no codes.

        `stands_for` has the true values of the cells that have been replaced by one example.
        """
        super().__init__(name, texts, locations)
        self._is_listed_as_codes = is_listed_as_codes
        if not (is_listed_as_codes or self._holds_codes()):
            self.find_numbers()
        self._has_padded_numbers = self._is_common(_PADDED, self.readings)
        self._clear_numbers = self._take_clear_numbers(stands_for)

    def _take_clear_numbers(
        self, stands_for: Mapping[str, Float[np.ndarray, "n"]]
    ) -> Float[np.ndarray, "n"]:
        """Returns the number of each cell that can be read in only one way, and forgets its text.

        A table may have millions of different numbers. As texts they take fifty times the memory.
        """
        if self.kind != "number":
            return np.zeros(0)
        values = []
        repeats = []
        ambiguous = {}
        for text, reading in self.readings.items():
            if reading.is_ambiguous:
                ambiguous[text] = reading
            elif text in stands_for:
                del self.counts[text]
            else:
                values.append(min(reading.values.values()))
                repeats.append(self.counts.pop(text))
        self.readings = ambiguous
        self.counts = collections.Counter(self.counts)  # A dict does not shrink by itself.
        self.first_rows = {text: self.first_rows[text] for text in self.counts}
        return np.concatenate([np.repeat(values, repeats), *stands_for.values()])

    @property
    def gaps(self) -> set[str]:
        """The texts that stand for an empty cell in this column."""
        if self.kind != "category":
            return GAPS
        return GAP_SIGNS - {"-"} if "+" in self.counts else GAP_SIGNS

    def _holds_codes(self) -> bool:
        """Returns whether a column's whole numbers name things, as postcodes do.

        The column's name may say so. So do zeros in front or very many digits, but only if numbers
        repeat, since nothing could be learned from codes that do not.
        """
        if self._is_named_as_codes():
            return True
        texts = self._filled_texts()
        repeated = [text for text in texts if self.counts[text] > 1]
        most_repeat = 2 * self._cell_count(repeated) >= self._cell_count(texts)
        return most_repeat and self._is_common(_CODE, texts)

    def _is_named_as_codes(self) -> bool:
        """Returns whether the column has a name such as "shop_id", and whole numbers."""
        if not _CODE_COLUMN_NAME.search(self.name):
            return False
        amounts = [text for text in self._filled_texts() if numbers.read(text).values]
        return bool(amounts) and all(map(str.isdecimal, amounts))

    def _is_common(self, pattern: re.Pattern[str], texts: Collection[str]) -> bool:
        """Returns whether more than a few of the cells with these texts match a pattern."""
        matching = self._cell_count(filter(pattern.fullmatch, texts))
        return matching > _MIN_PADDED_SHARE * self._cell_count(texts)

    def column(self, decimal: str, marks_of_table: Collection[str]) -> Column:
        """Returns how to encode the column. The arguments are those of `convention`."""
        convention = self.convention(decimal, marks_of_table)
        values = self.values(convention)
        repeats = [self.counts[text] for text in values]
        cell_numbers = np.append(self._clear_numbers, np.repeat(list(values.values()), repeats))
        gaps = self.gaps
        category_counts: dict[str, int] = collections.Counter()
        for text, count in self.counts.items():
            if text not in values:
                category_counts["" if text in gaps else text] += count
        if not len(cell_numbers):
            return Column(self.name, _commonest_categories(category_counts))

        near_numbers = self._cell_count(filter(has_digit, category_counts))
        distinct, counts = np.unique(cell_numbers, return_counts=True)
        has_fractions = bool((distinct % 1).any())
        may_be_codes = (
            self.kind == "flag"
            or len(cell_numbers) >= _ROWS_FOR_A_CODE * len(distinct)
            or self._has_padded_numbers
        )
        if may_be_codes and not has_fractions:
            for value, count in zip(distinct.tolist(), counts.tolist(), strict=True):
                category_counts[category_of_number(value)] = count
        knots, scores = quantiles.normal_scores(cell_numbers)
        return Column(
            self.name,
            _commonest_categories(category_counts),
            knots=knots,
            scores=scores,
            convention=convention,
            unit=self.unit,
            is_mixed=near_numbers > _MAX_TYPO_SHARE * len(cell_numbers),
            kind=self.kind,
            has_fractions=has_fractions,
        )

    def why_useless(self) -> str:
        """Returns the error for a column of categories in which none recurs, and otherwise ""."""
        gaps = self.gaps
        words = [text for text in self.counts if text not in gaps]
        if self._cell_count(words) > len(words):
            return ""
        is_listed_as_codes = self._is_listed_as_codes
        start = f"Nothing can be learned from the column {self.name}:"
        if not words:
            return f"{start} it is empty in every training row. Take it out of data.inputs."
        if is_listed_as_codes or self._is_named_as_codes():
            cause = "data.categories" if is_listed_as_codes else "its name"
            remedy = "take it out of data.categories" if is_listed_as_codes else "rename it"
            return (
                f"{start} {cause} makes it a column of codes, and none of its {len(words):,} "
                f"training values occurs twice. Take it out of data.inputs, or if it holds "
                f"amounts, {remedy}."
            )
        return (
            f"{start} none of its {len(words):,} training values occurs twice, and they are not "
            f"read as numbers, dates or durations, such as {words[0][:40]!r} "
            f"({self.first_rows[words[0]]}). Write them as -1500.25, 2024-12-31 or 1:30:00, make "
            "the column a text input, or take it out of data.inputs."
        )

    def note(self, column: Column) -> str:
        """Returns a line that tells the user how the column is read."""
        note = self._describe_values(column)
        if written_gaps := sorted(self.gaps.intersection(self.first_rows) - {""}):
            note += f"; {', '.join(map(repr, written_gaps))} is read as an empty cell"
        return note

    def _describe_values(self, column: Column) -> str:
        """Returns the column's name and kind, and what becomes of cells of other kinds."""
        words = sorted(self.counts.keys() - self.readings.keys() - self.gaps)
        if self.kind == "category":
            note = f"{self.name}: {len(set(column.categories) - {''}):,} categories"
            if rare_count := self._cell_count(set(words).difference(column.categories)):
                note += f"; {rare_count:,} cells hold rarer ones, which count as empty"
                if len(column.categories) < MAX_CATEGORIES:
                    note += f" (a category needs {MIN_ROWS} training rows)"
            return note
        note = f"{self.name}: {self.kind}s"
        if self.kind != "flag":
            least, most = map(column.describe, (column.knots[0], column.knots[-1]))
            note = f"{note} from {least} to {most} {self.unit}".strip()
            if column.convention not in ("", "."):
                note += f", with {numbers.CONVENTIONS[column.convention]}"
        if words:
            # The note is stored with the model, so it points to a rare cell and does not quote it.
            example = f"the one in {self.first_rows[words[0]]}"
            if words[0] in column.categories:
                example = f"{words[0][:40]!r} ({self.first_rows[words[0]]})"
            word_count = self._cell_count(words)
            note += f"; {word_count:,} other cells count as categories, such as {example}"
        return note


def _commonest_categories(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the categories that enough rows have, commonest first, up to the limit.

    The category of empty cells gives nothing away, so it only has to occur more than once.
    """
    ranked = sorted(
        (-count, text) for text, count in counts.items() if count >= (MIN_ROWS if text else 2)
    )
    return tuple(text for _, text in ranked[:MAX_CATEGORIES])
