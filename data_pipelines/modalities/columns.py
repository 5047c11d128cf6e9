"""What training rows show about the columns of a table, and a row's cells as a model's input.

Each cell gives a number and a category, either of which may be 0 for none. So an empty cell, or a
word among numbers, is a category of its column, and what training never saw adds nothing.
"""

import collections
import dataclasses
import decimal
import functools
import numbers as number_types
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from data_pipelines.errors import UserError
from data_pipelines.formats import numbers, tables

VERSION = 1
MAX_CATEGORIES = 1000  # Of one column: the commonest.
_KNOTS = 101
_ROWS_FOR_A_LEVEL = 20  # Whole numbers that repeat this often on average may as well be codes.
_MAX_TYPO_SHARE = 0.01
_NO_VALUE = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "\\n", "-", "--", "?", "."}
_NO_VALUE |= {"\u2013", "\u2014", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_CODE = re.compile(r"0\d+|\d{16,}")
_CODE_NAME = re.compile(
    r"(?:^|[\W_]|(?<=[a-z])(?=[A-Z]))(?i:id|code|zip|zipcode|postcode|sku|ean|isbn|upc|phone)$"
)


def text_of(cell: Any) -> str:
    """Returns one spelling for cells that differ only in case, spacing or their file's format."""
    if tables.is_blank(cell):
        return ""
    if isinstance(cell, list | tuple | dict | bytes | np.ndarray):
        raise UserError(f"a table's cell holds one number or category, not {repr(cell)[:40]}")
    text = " ".join(unicodedata.normalize("NFC", str(cell).casefold()).split())
    text = text.translate(numbers.PLAIN)
    is_typed = isinstance(cell, number_types.Real | decimal.Decimal | tables.JsonNumber)
    if is_typed and numbers.read(text).is_ambiguous:
        return f"{text}0"  # Its point is known to be decimal, which a fourth digit shows.
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # pandas writes so where a column has gaps.


def is_empty(cells: Iterable[Any]) -> bool:
    return all(text_of(cell) in _NO_VALUE for cell in cells)


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    categories: tuple[str, ...]
    # The rest is for numbers. Each becomes the normal score of its rank among training's, so
    # neither skew nor outliers matter. Between knots, scores are interpolated.
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    convention: str = ""  # What settles 1,234 or 01/02/2024, if it is known.
    unit: str = ""
    is_mixed: bool = False  # Whether cells such as "<5" are usual here, and so no mistakes.

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        codes = {name: code for code, name in enumerate(self.categories, start=1)}
        # A spreadsheet drops the zeros in front of a code.
        aliases = {x.lstrip("0") or "0": code for x, code in codes.items() if x.isdecimal()}
        return aliases | dict.fromkeys(_NO_VALUE, codes.get("", 0)) | codes

    def is_foreign(self, text: str) -> bool:
        """Whether a cell shows that its file is not written as training's was."""
        values = numbers.read(text).values if self.convention else {}
        return bool(values) and self.convention not in values

    def encode(self, text: str, in_foreign_row: bool) -> tuple[float, int]:
        value = self._value(text, in_foreign_row) if self.knots else None
        if value is None:
            return 0.0, self._codes.get(text, 0)
        score = float(np.interp(value, self.knots, self.scores))
        return score, self._codes.get(_level(value), 0)

    def _value(self, text: str, in_foreign_row: bool) -> float | None:
        reading = numbers.read(text)
        if not reading.values or reading.unit not in ("", self.unit):
            if _has_digit(text) and not self.is_mixed and text not in self._codes:
                raise UserError(
                    f"{text[:40]!r} in the column {self.name} is not a number like the others; "
                    "mend it, or if they are all codes, train with the column in data.categories"
                )
            return None
        if not reading.is_ambiguous:
            return next(iter(reading.values.values()))
        is_whole = all(float(x).is_integer() for x in self.knots)
        usual = [
            mark
            for mark, x in reading.values.items()
            if self.knots[0] <= x <= self.knots[-1] and (x.is_integer() or not is_whole)
        ]
        # A file for prediction may have other marks than training's had, but later dates.
        is_odd = usual and self.convention not in usual and self.unit != numbers.DATE
        if is_odd or in_foreign_row or self.convention not in reading.values:
            raise UserError(f"{_ambiguity(text, self.name)}; write it so that it can be only one")
        return reading.values[self.convention]


@dataclasses.dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    notes: tuple[str, ...] = ()  # How each column was read.

    @property
    def category_count(self) -> int:
        return sum(len(column.categories) for column in self.columns)

    def encode(self, cells: Sequence[Any]) -> tuple[Float[np.ndarray, "C"], Int[np.ndarray, "C"]]:
        """Categories are numbered from 1, through all columns."""
        texts = list(zip(self.columns, map(text_of, cells), strict=True))
        is_foreign = any(x.is_foreign(text) for x, text in texts)
        pairs = [x.encode(text, is_foreign) for x, text in texts]
        scores, codes = zip(*pairs, strict=True)
        offsets = np.cumsum([0, *(len(x.categories) for x in self.columns[:-1])])
        return np.array(scores, np.float32), np.where(codes, offsets + codes, 0).astype(np.int32)

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        if content["version"] != VERSION:
            raise UserError("A newer mmprompt-jax stored this table's statistics. Upgrade it.")
        fields: list[dict[str, Any]] = [
            {key: tuple(x) if isinstance(x, list) else x for key, x in column.items()}
            for column in content["columns"]
        ]
        return cls(tuple(Column(**x) for x in fields), tuple(content["notes"]))


def fit(
    names: Sequence[str],
    rows: Iterable[tuple[str, Sequence[Any]]],
    decimal: str = "",
    categories: Collection[str] = (),
) -> Schema:
    """Takes the place and the cells of each training row, in any order."""
    tallies = [_Tally(name) for name in names]
    for where, cells in rows:
        if not is_empty(cells):  # Such a row has no table, and the model never sees its gaps.
            for tally, cell in zip(tallies, cells, strict=True):
                tally.add(text_of(cell), where)
    codes = set(map(tables.column_key, categories))
    for tally in tallies:
        if tables.column_key(tally.name) not in codes:
            tally.find_numbers()
    marks = {mark for tally in tallies for mark in tally.proofs if mark in ".,"}
    columns = [tally.column(decimal, marks) for tally in tallies]
    return Schema(tuple(columns), tuple(map(_Tally.note, tallies, columns)))


class _Tally:
    """The cells of one column."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: collections.Counter[str] = collections.Counter()
        self.places: dict[str, str] = {}  # Where each text first stands.
        self.numbers: dict[str, numbers.Reading] = {}
        self.proofs: dict[str, str] = {}  # For each convention in use, a text that shows it.
        self.unit = ""

    def add(self, text: str, where: str) -> None:
        self.counts[text] += 1
        self.places.setdefault(text, where)

    def find_numbers(self) -> None:
        """Finds none unless they are most of the filled cells, and do not look like codes."""
        read = {text: x for text in self.counts if (x := numbers.read(text)).values}
        looks_coded = _CODE_NAME.search(self.name) and all(map(str.isdecimal, read))
        if looks_coded or any(map(_CODE.fullmatch, read)):
            return
        units: collections.Counter[str] = collections.Counter()
        for text, reading in read.items():
            units[reading.unit] += self.counts[text]
        # Among bare numbers $5 is 5, but 5k is not.
        if money := {x.unit for x in read.values() if x.is_money}:
            units[max(sorted(money), key=units.__getitem__)] += units.pop("", 0)
        unit = max(sorted(units), key=units.__getitem__, default="")
        read = {text: x for text, x in read.items() if x.unit in ("", unit)}
        if 2 * self._total(read) > self._total(self.counts.keys() - _NO_VALUE):
            self.numbers, self.unit = read, unit
            self.proofs = {min(x.values): text for text, x in read.items() if len(x.values) == 1}

    def column(self, decimal: str, marks_of_table: Collection[str]) -> Column:
        if not self.numbers:
            return Column(self.name, _commonest(self.counts))
        if self.unit == numbers.DATE:
            convention = self._convention(self.proofs, "Write its dates as 2024-12-31.")
        else:
            marks = decimal or self.proofs or marks_of_table
            convention = self._convention(marks, "Set data.decimal to '.' or ','.")
        values: dict[float, int] = collections.Counter()
        words: dict[str, int] = collections.Counter()
        for text, count in self.counts.items():
            if text in self.numbers:
                found = self.numbers[text].values
                values[found.get(convention, min(found.values()))] += count
            else:
                words["" if text in _NO_VALUE else text] += count
        total = sum(values.values())
        is_mixed = self._total(filter(_has_digit, words)) > _MAX_TYPO_SHARE * total
        if total >= _ROWS_FOR_A_LEVEL * len(values) and all(x.is_integer() for x in values):
            words |= {_level(value): count for value, count in values.items()}
        ordered, counts = map(np.array, zip(*sorted(values.items()), strict=True))
        below = np.cumsum(counts)
        kept = np.unique(np.searchsorted(below, np.linspace(0, total, _KNOTS)))
        scores = special.ndtri((below - counts / 2) / total).clip(-3, 3)
        knots = tuple(ordered[kept].tolist()), tuple(scores[kept].tolist())
        return Column(self.name, _commonest(words), *knots, convention, self.unit, is_mixed)

    def _convention(self, known: Collection[str], advice: str) -> str:
        if len(known) == 1:
            return min(known)
        text = next((text for text, x in self.numbers.items() if x.is_ambiguous), None)
        if text is None:
            return ""
        proofs = " and ".join(f"{x!r} has {numbers.CONVENTIONS[y]}" for y, x in self.proofs.items())
        raise UserError(
            f"{self.places[text]}: {_ambiguity(text, self.name)}, and "
            f"{proofs or 'no other cell shows which'}. {advice}"
        )

    def note(self, column: Column) -> str:
        others = sorted(self.counts.keys() - self.numbers.keys() - _NO_VALUE)
        if not self.numbers:
            rare = self._total(set(others).difference(column.categories))
            note = f"{self.name}: {len(set(column.categories) - {''}):,} categories"
            return note + f"; {rare:,} cells hold rarer ones, which add nothing" * bool(rare)
        note = f"{self.name}: numbers from {column.knots[0]:g} to {column.knots[-1]:g}"
        note = f"{self.name}: dates" if self.unit == numbers.DATE else f"{note} {self.unit}".strip()
        if column.convention not in ("", "."):
            note += f", with {numbers.CONVENTIONS[column.convention]}"
        if others:
            example = f"{others[0][:40]!r} ({self.places[others[0]]})"
            note += f"; {self._total(others):,} other cells count as categories, such as {example}"
        return note

    def _total(self, texts: Iterable[str]) -> int:
        return sum(self.counts[text] for text in texts)


def _commonest(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Of a category that occurs once, only that row's label could be learned."""
    ranked = sorted((-count, text) for text, count in counts.items() if count > 1)
    return tuple(text for _, text in ranked[:MAX_CATEGORIES])


def _level(value: float) -> str:
    return f"={value + 0.0!r}"


def _has_digit(text: str) -> bool:
    return any(map(str.isdecimal, text))


def _ambiguity(text: str, column: str) -> str:
    reading = numbers.read(text)
    if reading.unit == numbers.DATE:
        return f"{text!r} in the column {column} may have the day or the month first"
    low, high = sorted(reading.values.values())
    return f"{text!r} in the column {column} may be {low:.10g} or {high:.10g}"
