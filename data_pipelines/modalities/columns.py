"""Encodes a row of a table input by what the training rows showed about its columns.

Each cell gives a number and a category, either of which may be 0 for none. So an empty cell, or a
word among numbers, is a category of its column, and what training never saw counts as empty.
`column_fitting` works out the `Schema` that says how.
"""

import collections
import dataclasses
import decimal
import functools
import itertools
import numbers as number_types
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.errors import UserError
from data_pipelines.formats import dates, durations, numbers, tables
from data_pipelines.formats.cells import SPREADSHEET_ERRORS, require_scalar

VERSION = 2  # The version of a stored `Schema`. `table_version_2` encodes by those of version 1.
# Signs that people and spreadsheets write for "no value", as `text_of` gives them.
GAP_SIGNS = {"", "-", "--", "?", ".", "\u2014", *map(str.casefold, SPREADSHEET_ERRORS)}
# Among numbers these words say the same. Among categories, "NA" may well be North America, so there
# only `data.missing_markers` makes a gap of one that training has.
GAPS = GAP_SIGNS | {"na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n"}

Kind = Literal["category", "number", "flag", "date", "duration"]
# For each kind of column that holds numbers, the function that reads a cell of it.
READERS: dict[Kind, Callable[[str], numbers.Reading]] = {
    "flag": numbers.read_flag,
    "number": numbers.read,
    "date": dates.read,
    "duration": durations.read,
}

_IN_ONE_SPELLING = re.compile(r"[!-@\[-~]*")  # ASCII without capitals or spaces.
_THREE_DECIMALS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_FAR_OUTSIDE = 0.5  # How far beyond training's range a number is noted, as a share of that range.
_DAYS_IN_TEN_YEARS = 3653


def text_of(cell: Any) -> str:
    """Returns one spelling for cells that differ only in case, spacing or their file's format."""
    if type(cell) is str:
        text = cell if _IN_ONE_SPELLING.fullmatch(cell) else _in_one_spelling(cell)
    elif type(cell) in (int, float):
        text = "" if tables.is_blank(cell) else str(cell)
    else:
        if isinstance(cell, np.datetime64 | np.timedelta64):
            cell = cell.astype(f"{cell.dtype.char}8[us]").item()  # Python's own type, or None.
        require_scalar(cell)
        text = "" if tables.is_blank(cell) else _in_one_spelling(str(cell))
    # pandas writes 7.0 where a column has gaps.
    if text.endswith(".0") and _WHOLE_FLOAT.fullmatch(text):
        return text.removesuffix(".0")
    if type(cell) is not str and _THREE_DECIMALS.fullmatch(text):
        is_typed = isinstance(cell, number_types.Real | decimal.Decimal | tables.JsonNumber)
        if is_typed:
            return f"{text}0"  # Its point is known to be decimal, which a fourth digit shows.
    return text


def texts_of(cells: Sequence[Any]) -> tuple[str, ...]:
    """Returns `text_of` each cell. One look at all of them often shows that none would change."""
    if set(map(type, cells)) == {str}:
        joined = ",".join(cells) + ","
        if _IN_ONE_SPELLING.fullmatch(joined) and ".0," not in joined:
            return tuple(cells)
    return tuple(map(text_of, cells))


@numbers.cached_if_short
def _in_one_spelling(written: str) -> str:
    """Returns a text in lower case, with single spaces and no typographic signs."""
    text = " ".join(unicodedata.normalize("NFC", written.casefold()).split())
    return text if text.isascii() else text.translate(numbers.PLAIN)


def category_key(text: str) -> str:
    """Returns a spelling that a category keeps when a program takes it for a number or a date.

    So "02134" and "2134" have one key, as do "1.50" and "1.5", or a date and its midnight.
    """
    if text.isdecimal():
        return text.lstrip("0") or "0"
    reading = numbers.read(text)
    if "." in reading.values and not reading.unit:
        return repr(reading.values["."] + 0.0).removesuffix(".0")
    if moment := dates.from_iso(text):
        return moment.isoformat(" ").removesuffix("+00:00").removesuffix(" 00:00:00")
    if text.count(":") == 2 and (seconds := durations.read(text).values):
        return durations.describe(seconds["hours"])
    return text


class EncodedCell(NamedTuple):
    """Holds what became of one cell."""

    score: float  # The normal score of its number, or 0.
    code: int  # The number of its category within the column, from 1, or 0.
    is_used: bool = False  # Whether the model learns more from it than from an empty cell.
    note: str = ""  # What whoever asks for a prediction should know about the cell.
    mistake: str = ""  # Why a row to train on or to score must not have such a cell.


class _DoubtfulCell(ValueError):
    """Says why a cell that looks like a number of its column cannot be given one value."""


@dataclasses.dataclass(frozen=True)
class Column:
    """Holds how one column is encoded. Runs and exports store its fields by name."""

    name: str
    categories: tuple[str, ...]
    # The other fields are for a column of numbers. A number becomes the normal score of its rank
    # among the training numbers, so neither skew nor outliers matter. The knots are their
    # rounded quantiles, and scores between them are interpolated.
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    convention: str = ""  # Which of `numbers.CONVENTIONS` settles 1,234 or 01/02/2024, if known.
    unit: str = ""
    is_mixed: bool = False  # Whether cells such as "<5" are usual here, and so no mistakes.
    kind: Kind = "category"  # What the knots count: days for dates, and seconds for durations.
    has_fractions: bool = False  # Whether training's numbers had any, which rounding may hide.

    def is_gap(self, text: str) -> bool:
        """Returns whether a cell says that it has no value."""
        return text in GAPS and (not text or text not in self._codes)

    def breaks_convention(self, text: str) -> bool:
        """Returns whether a cell is a number or a date, but written otherwise than in training.

        An example is "1,5" in a column whose training cells had a decimal point.
        """
        if not self.convention:
            return False
        values = READERS[self.kind](text).values
        return bool(values) and self.convention not in values

    def encode(self, text: str, row_breaks_convention: Callable[[], bool]) -> EncodedCell:
        """Returns a cell's normal score and category. One that cannot be read counts as empty.

        Args:
            text: The cell, as `text_of` gives it.
            row_breaks_convention: Tells whether any cell of the row is not written as in training,
                so that an ambiguous number cannot be read by training's convention.
        """
        empty_code = self._codes.get("", 0)
        if self.is_gap(text):
            return EncodedCell(0.0, empty_code)
        try:
            value = self._number_in(text, row_breaks_convention) if self.knots else None
        except _DoubtfulCell as doubt:
            problem = f"{text!r} in the column {self.name} {doubt}"
            mistake = f"{problem}; write it in a form that cannot be mistaken"
            return EncodedCell(0.0, empty_code, False, _as_note(problem), mistake)
        if value is not None:
            score, code = float(self.scores_of(value)), self.code_of_number(value)
            note = self._note_on_dates(text) if self.kind == "date" else ""
            return EncodedCell(score, code, True, note or self.range_note(value))
        if code := self._code_of(text):
            return EncodedCell(0.0, code, True)

        cell = f"{category_key(text)[:40]!r} in the column {self.name}"
        if not self.knots:
            return EncodedCell(
                0.0, empty_code, False, _as_note(f"{cell} was not learned in training")
            )
        problem = f"{cell} is not a {self.kind} like the others"
        mistake = ""
        if has_digit(text) and not self.is_mixed:
            mistake = (
                f"{problem}; mend it, or if they are all codes, train with the column in "
                "data.categories"
            )
        return EncodedCell(0.0, empty_code, False, _as_note(problem), mistake)

    def scores_of(self, values: float | Float[np.ndarray, "N"]) -> Any:
        """Returns the normal score of a number, or of each in an array."""
        return np.interp(values, *self._curve)

    def code_of_number(self, value: float) -> int:
        """Returns the category of a whole number that training saw often, and otherwise 0."""
        return self._codes.get(category_of_number(value), 0) if value.is_integer() else 0

    def is_near(self, values: float | Float[np.ndarray, "N"], margin: float) -> Any:
        """Returns whether a number, or each in an array, is within a margin of training's range."""
        return (self.knots[0] - margin <= values) & (values <= self.knots[-1] + margin)

    @property
    def far_margin(self) -> float:
        """How far outside training's range a number may be without a note."""
        return _FAR_OUTSIDE * (self.knots[-1] - self.knots[0])

    def range_note(self, value: float) -> str:
        """Returns a note if a number is far outside the range of training's, and otherwise ""."""
        if self.is_near(value, self.far_margin):
            return ""
        return (
            f"{self.describe(value)} in the column {self.name} is far outside training's range, "
            f"{self.describe(self.knots[0])} to {self.describe(self.knots[-1])}"
        )

    def describe(self, value: float) -> str:
        """Returns a number as a cell of this column could have it."""
        if self.kind == "date" or self.unit == "date":  # Schemas of version 1 have no kinds.
            return dates.describe(value)
        return durations.describe(value) if self.kind == "duration" else f"{value:g}"

    def category_named(self, name: str) -> str:
        """Returns what this column calls a category that another run has under this name."""
        value = self.number_of_category(name)
        return name if value is None else category_of_number(value)

    def number_of_category(self, name: str) -> float | None:
        """Returns the number that this column reads for a category of another run, or None.

        That run may have taken flags such as "yes", or whole numbers, for categories.
        """
        if self.kind == "flag" and name in numbers.FLAGS:
            return numbers.FLAGS[name]
        return float(name) if self.kind == "number" and name.isdecimal() else None

    def suggests_other_mark(self, reading: numbers.Reading) -> bool:
        """Returns whether an amount such as 1,234 seems to use another decimal mark than training.

        It does if only that other mark gives a value like those of the training rows.
        """
        plausible_marks = [
            mark
            for mark, value in reading.values.items()
            if self.is_near(value, 0) and (value.is_integer() or not self.were_whole)
        ]
        return bool(plausible_marks) and self.convention not in plausible_marks

    @functools.cached_property
    def were_whole(self) -> bool:
        """Whether all of training's numbers were whole ones."""
        return not self.has_fractions and all(float(knot).is_integer() for knot in self.knots)

    @functools.cached_property
    def _curve(self) -> tuple[Float[np.ndarray, "K"], Float[np.ndarray, "K"]]:
        """The knots and their scores as arrays, which are much quicker to interpolate in."""
        return np.array(self.knots), np.array(self.scores)

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        """Maps each category's name to its number, from 1."""
        return {name: code for code, name in enumerate(self.categories, start=1)}

    @functools.cached_property
    def _codes_by_key(self) -> dict[str, int]:
        """Maps the `category_key` of other spellings of a category to its number."""
        codes = collections.defaultdict(list)
        for name, code in self._codes.items():
            codes[category_key(name)].append(code)
        by_key = {key: shared[0] for key, shared in codes.items() if len(shared) == 1}
        # Beside other categories, a "y" or a "1" need not mean yes, whereas a "yes" does.
        names = self._codes.keys() - {""}
        flags = {
            numbers.FLAGS[name]: self._codes[name]
            for name in sorted(names & numbers.FLAGS.keys())
            if len(name) > 1 or len(names) == 2
        }
        if len(flags) == 2:
            return {word: flags[value] for word, value in numbers.FLAGS.items()} | by_key
        return by_key

    def _code_of(self, text: str) -> int:
        """Returns the number of a cell's category, or 0 if training did not learn it."""
        return self._codes.get(text) or self._codes_by_key.get(category_key(text), 0)

    def _number_in(self, text: str, row_breaks_convention: Callable[[], bool]) -> float | None:
        """Returns the number in a cell of a numeric column, or None if it holds none.

        Raises:
            _DoubtfulCell: If it could be either of two values, has day and month reversed, or
                suggests that training's durations were misread.
        """
        reading = READERS[self.kind](text)
        # A spreadsheet writes the currency of a cell's format into a CSV file, but not a workbook.
        has_usual_unit = reading.unit in ("", self.unit) or (not self.unit and reading.is_money)
        if not (reading.values and has_usual_unit):
            return self._converted(text)
        if self.kind == "date" and self.breaks_convention(text):
            # Its neighbours such as 01/02/2024 are then misread, and only this cell shows it.
            (other_order,) = reading.values
            raise _DoubtfulCell(
                f"does not have {numbers.CONVENTIONS[self.convention]}, as training's dates do "
                f"(the whole file may have {numbers.CONVENTIONS[other_order]}, and then its other "
                "dates, such as 01/02/2024, are misread)"
            )
        if not reading.is_ambiguous:
            value = next(iter(reading.values.values()))
            # No cell can prove that the hours come first, so training has only assumed it. A value
            # above the range would be the highest under either convention.
            if self.convention == "hours" and value < self.knots[0]:
                raise _DoubtfulCell(
                    "is below training's range, where cells such as 1:30 were read with the hours "
                    "first but may have had the minutes first"
                )
            return value
        convention = self.convention or reading.usual
        is_implausible = self.kind == "number" and self.suggests_other_mark(reading)
        if is_implausible or convention not in reading.values or row_breaks_convention():
            raise _DoubtfulCell(reading.ambiguity)
        return reading.values[convention]

    def _converted(self, text: str) -> float | None:
        """Returns the value of a date written as a number, or of a time in another unit, if any."""
        if self.kind == "date":
            return next(iter(self._dates_for_number(text)), None)
        if self.unit not in ("", "m"):  # An "m" is more often metres or millions than minutes.
            unit_text = f"1 {self.unit}"
            if durations.may_mean_months([text, unit_text]):
                return None
            duration = durations.read(text)
            one_unit = durations.read(unit_text)
            if duration.values and one_unit.values and not duration.is_ambiguous:
                return duration.values["minutes"] / one_unit.values["minutes"]
        return None

    def _dates_for_number(self, text: str) -> list[float]:
        """Returns the days like training's that a number may stand for, the likeliest first."""
        number = numbers.read(text)
        if number.unit or "." not in number.values:
            return []
        margin = max(self.knots[-1] - self.knots[0], _DAYS_IN_TEN_YEARS)
        candidates = dates.from_number(number.values["."])
        candidates = [days for days in candidates if self.is_near(days, margin)]
        if self.were_whole:  # Training's dates had no time of day, so midnight is likelier.
            candidates = [days for days in candidates if days.is_integer()] or candidates
        return sorted(candidates, key=lambda days: not self.is_near(days, 0))

    def _note_on_dates(self, text: str) -> str:
        """Returns a note if a cell is a number that may be several dates, and otherwise ""."""
        if dates.read(text).values:
            return ""
        chosen, *others = map(dates.describe, self._dates_for_number(text))
        if not others:
            return ""
        return (
            f"{text!r} in the column {self.name} is read as {chosen}, but in another unit it is "
            f"{' or '.join(others)}"
        )


@dataclasses.dataclass(frozen=True)
class Schema:
    """Holds how all the columns of a table input are encoded."""

    columns: tuple[Column, ...]
    notes: tuple[str, ...] = ()  # How each column was read.
    version: int = VERSION

    @property
    def category_count(self) -> int:
        """Returns the number of categories in all columns together."""
        return sum(len(column.categories) for column in self.columns)

    @functools.cached_property
    def earlier_categories(self) -> tuple[int, ...]:
        """For each column, the number of categories in the columns before it."""
        counts = [len(column.categories) for column in self.columns]
        return tuple(itertools.accumulate(counts[:-1], initial=0))

    def encode(self, cells: Sequence[Any]) -> list[EncodedCell] | None:
        """Returns the encoding of each of a row's cells, or None if none of them holds a value."""
        pairs = list(zip(self.columns, texts_of(cells), strict=True))
        if all(column.is_gap(text) for column, text in pairs):
            return None

        @functools.cache  # Only an ambiguous cell asks.
        def breaks_convention() -> bool:
            return any(column.breaks_convention(text) for column, text in pairs)

        return [column.encode(text, breaks_convention) for column, text in pairs]

    def array(self, cells: Sequence[EncodedCell]) -> Float[np.ndarray, "columns 2"]:
        """Returns each cell's normal score, and its category numbered through all columns."""
        rows = [
            (cell.score, earlier + cell.code if cell.code else 0)
            for cell, earlier in zip(cells, self.earlier_categories, strict=True)
        ]
        return np.array(rows, np.float32)

    def to_json(self) -> dict[str, Any]:
        """Returns the schema as a JSON object."""
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        """Returns the schema that `to_json` stored, or raises if a newer release stored it."""
        if content["version"] > VERSION:
            raise UserError("A newer mmprompt-jax stored this table's statistics. Upgrade it.")
        columns = []
        for stored in content["columns"]:
            fields: dict[str, Any] = {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in stored.items()
            }
            columns.append(Column(**fields))
        return cls(tuple(columns), tuple(content["notes"]), content["version"])


def category_of_number(value: float) -> str:
    """Returns the name of a number's category, such as "=3.0".

    A number that is often repeated in a column is encoded as a category as well as a number.
    """
    return f"={value + 0.0!r}"  # Adding zero turns -0.0 into 0.0.


def has_digit(text: str) -> bool:
    return any(character.isdecimal() for character in text)


def _as_note(problem: str) -> str:
    return f"{problem}, so it counts as missing"
