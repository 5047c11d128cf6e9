"""Reads the cells of a table input for stored runs whose data rules have version 1 or 2.

Such runs must keep their fingerprints and their predictions, so nothing here may change, not even
to mend it. New runs read cells through `columns`.
"""

import contextlib
import datetime
import decimal
import math
import numbers as number_types
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.formats.cells import BadCell, require_scalar
from data_pipelines.formats.numbers import PLAIN, Reading, cached_if_short
from data_pipelines.modalities.columns import (
    Column,
    EncodedCell,
    Schema,
    category_key,
    category_of_number,
    has_digit,
)

SCHEMA_VERSION = 1  # The version of the schemas that these runs stored.
_DATE_UNIT = "date"
_NO_VALUE = {
    "", "na", "n/a", "n.a.", "#n/a", "nan", "null", "<na>", "\\n", "-", "--", "?", ".",
    "\u2013", "\u2014", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!",
}  # fmt: skip

_CURRENCY = "[$\xa2-\xa5\u20a0-\u20c0]"
# A number with its sign and unit. The sign may stand before a currency or within, as in $-5.
_WRITTEN = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>(?:[a-z]{{0,2}}{_CURRENCY})?) ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<exponent>e[-+]?\d+)?"
    rf" ?(?P<after>%|{_CURRENCY}|(?:°|[^\W\d_])(?:[^\W\d_]|/){{0,9}}|)"
)
# The digits of a number, by its decimal mark. The other mark, a space or an apostrophe may part
# groups of three digits, or in India of two before the last three.
_FORMS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}([{group}' ])(\d{{3}}\2)*\d{{3}}|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{mark}](?P<fraction>\d*))?"
    )
    for mark, group in (".,", ",.")
}
_NEGATIVE = re.compile(r"\((.+)\)|(.*\d) ?-")
_DATE = re.compile(
    r"(?P<date>\w{1,9}[-/. ]\w{1,9}[-/., ] ?\d{1,4})(?:,?[ t](?P<time>\d\d?:\d\d.*))?"
)
_CLEAR_DATES = ("%Y %m %d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DATE_FORMS = {
    "day": (*_CLEAR_DATES, "%d %b %y", "%d %m %Y"),
    "month": (*_CLEAR_DATES, "%d %b %y", "%m %d %Y"),
}
_FIRST_DAY = datetime.datetime(1899, 12, 30, tzinfo=datetime.UTC)  # As spreadsheets count.
_MAX_LENGTH = 64


def read(cells: Sequence[Any]) -> tuple[str, ...] | None:
    """Returns a row's cells as normalized texts, or None if none of them holds a value.

    Raises:
        BadCell: If a cell holds a list or the like.
    """
    try:
        texts = tuple(map(_text_of, cells))
    except UserError as error:
        raise BadCell(str(error)) from None
    return None if _NO_VALUE.issuperset(texts) else texts


class Encoder:
    """Encodes a table's rows for a run whose schema was fitted under version 2 of the data rules.

    `Schema.encode` does the same for later versions.
    """

    def __init__(self, schema: Schema) -> None:
        self._columns = [_ColumnEncoder(column) for column in schema.columns]

    def encode(self, cells: Sequence[Any]) -> list[EncodedCell] | None:
        """Returns the encoding of each of a row's cells, or None if none of them holds a value.

        Raises:
            UserError: If a cell looks like a mistyped number, or could be either of two numbers.
        """
        texts = [_text_of(cell) for cell in cells]
        if _NO_VALUE.issuperset(texts):
            return None
        pairs = list(zip(self._columns, texts, strict=True))
        breaks_convention = any(column.breaks_convention(text) for column, text in pairs)
        return [column.encode(text, breaks_convention) for column, text in pairs]


class _ColumnEncoder:
    """Encodes the cells of one column."""

    def __init__(self, column: Column) -> None:
        self._column = column
        codes = {name: code for code, name in enumerate(column.categories, start=1)}
        # A spreadsheet drops the zeros in front of a code.
        without_zeros = {
            name.lstrip("0") or "0": code for name, code in codes.items() if name.isdecimal()
        }
        no_value = dict.fromkeys(_NO_VALUE, codes.get("", 0))
        self._codes = without_zeros | no_value | codes

    def breaks_convention(self, text: str) -> bool:
        """Returns whether a cell is a number or a date, but written otherwise than in training."""
        if not self._column.convention:
            return False
        values = _read_number(text).values
        return bool(values) and self._column.convention not in values

    def encode(self, text: str, row_breaks_convention: bool) -> EncodedCell:
        """Returns a cell's normal score and its category's number, each 0 if it has none."""
        column = self._column
        value = self._number_in(text, row_breaks_convention) if column.knots else None
        if value is not None:
            score = float(np.interp(value, column.knots, column.scores))
            code = self._codes.get(category_of_number(value), 0)
            return EncodedCell(score, code, is_used=True, note=column.range_note(value))
        if text in self._codes:
            return EncodedCell(0.0, self._codes[text], is_used=True)
        cell = f"{category_key(text)[:40]!r} in the column {column.name}"
        note = f"{cell} was not learned in training, so it adds nothing"
        return EncodedCell(0.0, 0, is_used=True, note=note)

    def _number_in(self, text: str, row_breaks_convention: bool) -> float | None:
        """Returns the number in a cell of a numeric column, or None if the cell is a category."""
        column = self._column
        reading = _read_number(text)
        if not reading.values or reading.unit not in ("", column.unit):
            if has_digit(text) and not column.is_mixed and text not in self._codes:
                raise UserError(
                    f"{text[:40]!r} in the column {column.name} is not a number like the others; "
                    "mend it, or if they are all codes, train with the column in data.categories"
                )
            return None
        if not reading.is_ambiguous:
            return next(iter(reading.values.values()))
        # Dates to predict are often later than all of training's, so their range shows nothing.
        is_implausible = column.unit != _DATE_UNIT and column.suggests_other_mark(reading)
        if row_breaks_convention or is_implausible or column.convention not in reading.values:
            raise UserError(
                f"{text!r} in the column {column.name} {reading.ambiguity}; "
                "write it so that it can be only one"
            )
        return reading.values[column.convention]


def _text_of(cell: Any) -> str:
    """Returns one spelling for cells that differ only in case, spacing or their file's format."""
    if tables.is_blank(cell):
        return ""
    require_scalar(cell)
    text = " ".join(unicodedata.normalize("NFC", str(cell).casefold()).split())
    text = text.translate(PLAIN)
    is_typed_number = isinstance(cell, number_types.Real | decimal.Decimal | tables.JsonNumber)
    if is_typed_number and _read_number(text).is_ambiguous:
        return f"{text}0"  # Its point is known to be decimal, which a fourth digit shows.
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # pandas writes 7.0 where a column has gaps.


@cached_if_short
def _read_number(text: str) -> Reading:
    """Returns the values of a text as a number or a date, or no values if it is neither.

    The text must be in lower case, with single spaces. 5% is 0.05, (5) and 5- are -5, and a date
    counts days as spreadsheets do.
    """
    if len(text) > _MAX_LENGTH:
        return Reading({})
    text = text.translate(PLAIN)
    if days := _days_by_convention(text):
        return Reading(days, _DATE_UNIT)
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    parts = _WRITTEN.fullmatch(text)
    if not parts or (parts["sign"] and parts["inner"]):
        return Reading({})
    sign = parts["sign"] + parts["inner"]
    unit = parts["before"] + parts["after"]
    values = {}
    for decimal_mark, form in _FORMS.items():
        if digits := form.fullmatch(parts["digits"]):
            whole = re.sub(r"\D", "", digits["whole"])
            fraction = digits["fraction"] or ""
            value = float(f"{sign}0{whole}.{fraction}{parts['exponent'] or ''}")
            if math.isfinite(value):
                values[decimal_mark] = value / 100 if unit == "%" else value
    return Reading(values, "" if unit == "%" else unit)


def _days_by_convention(text: str) -> dict[str, float]:
    """Returns a date's number of days with the day first and with the month first, where valid."""
    parts = _DATE.fullmatch(text)
    if not parts:
        return {}
    date = re.sub(r"[-/, ]+", " ", parts["date"])
    clock = re.sub(r"^\d:", r"0\g<0>", (parts["time"] or "0:00").upper())  # 9:30 becomes 09:30.
    days = {}
    for convention, forms in _DATE_FORMS.items():
        for form in forms:
            with contextlib.suppress(ValueError):
                day = datetime.datetime.strptime(date, form).date()
                time = datetime.time.fromisoformat(clock)
                moment = datetime.datetime.combine(day, time, time.tzinfo or datetime.UTC)
                days[convention] = (moment - _FIRST_DAY) / datetime.timedelta(days=1)
    return days
