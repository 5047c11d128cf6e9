"""Reads dates as numbers of days, counted as spreadsheets count them."""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any

from data_pipelines.formats.numbers import MAX_LENGTH, Reading, cached_if_short

_DAY = datetime.timedelta(days=1)
_FIRST_DAY = datetime.datetime(1899, 12, 30, tzinfo=datetime.UTC)
_UNIX_EPOCH = 25569.0  # The number of 1 January 1970.
# dateutil finds a date in almost anything, such as "5" or "3-5", so a text must show one of these.
_YEAR_FIRST = re.compile(r"\d{4}[-/. ](?P<month>\d\d?)(?!\d)")
_YEAR_LAST = re.compile(r"(?<![\d:])(?P<first>\d\d?)(?P<mark>[-/. ])(?P<second>\d\d?)\2\d\d")
_VERSION_NUMBER = re.compile(r"(\d\.\d\d?|\d\d\.\d)\.\d\d(?!\d)")  # As 1.5.12, but not 01.05.12.
_FULL_YEAR = re.compile(r"(?<![+\d])\d{4}")
_MONTH_AND_YEAR = re.compile(r"\d\d?[-/]\d{4}$|.*(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)")
_PLAUSIBLE_YEARS = {*range(1600, 2400), 9999}  # Databases write 9999 for "never".
_FROM_CHINESE = str.maketrans("年月日", "-- ")


@cached_if_short
def read(text: str) -> Reading:
    """Reads a text as a date, and returns its count of days by each convention that fits it.

    The conventions are "day" first and "month" first, between which 03/04/2024 is ambiguous. The
    text must be in lower case. A time of day gives a fraction, and is in UTC unless it has an
    offset.
    """
    if (
        len(text) > MAX_LENGTH
        or text.replace(".", "", 1).isdecimal()
        or _VERSION_NUMBER.match(text)
    ):
        return Reading({})
    if moment := from_iso(text):
        return Reading(dict.fromkeys(("day", "month"), _days(moment)))
    text = text.translate(_FROM_CHINESE)
    year_first = _YEAR_FIRST.match(text)
    if not year_first and (year_last := _YEAR_LAST.search(text)):
        values = {}
        for convention, month in ("day", "second"), ("month", "first"):
            moment = _parse(text, day_first=convention == "day")
            if moment and moment.month == int(year_last[month]):  # Or dateutil has swapped them.
                values[convention] = _days(moment)
        return Reading(values, usual="day" if year_last["mark"] == "." else "")
    if year_first or _MONTH_AND_YEAR.match(text):
        moment = _parse(text, day_first=False)
        if moment and (not year_first or moment.month == int(year_first["month"])):
            return Reading(dict.fromkeys(("day", "month"), _days(moment)))
    return Reading({})


def from_iso(text: str) -> datetime.datetime | None:
    """Returns the moment that a text gives in the form of ISO 8601, or None."""
    try:
        return datetime.datetime.fromisoformat(text.upper())
    except ValueError:
        return None


def from_number(number: float) -> list[float]:
    """Returns each day that a program may have written as this number, the likeliest first.

    It may be a spreadsheet's count of days, a date such as 20241231, or the time since 1970 in
    seconds, milliseconds, microseconds or nanoseconds.
    """
    if number == 0:
        return [_UNIX_EPOCH]
    candidates = []
    if 1e4 <= number < 1e5:
        candidates.append(number)
    if 1e7 <= number < 1e8 and (moment := from_iso(f"{number:.0f}")):
        candidates.append(_days(moment))
    for ticks_per_second in 1, 1e3, 1e6, 1e9:
        days = number / ticks_per_second / _DAY.total_seconds()
        if abs(days) >= 1:  # Otherwise any small number, such as a year, would be 1 January 1970.
            candidates.append(_UNIX_EPOCH + days)
    return candidates


def split_by_century(days_by_text: Mapping[str, float]) -> tuple[str, str] | None:
    """Returns two dates with two-digit years that may wrongly be read a century apart.

    The years 66 and 69 are read as 2066 and 1969. That is doubtful unless the step from the last
    year round to the first, here 3 years, is longer than every step between the years in use.
    """
    texts_by_year = {
        int(describe(days)[:4]): text
        for text, days in days_by_text.items()
        if not _FULL_YEAR.search(text)
    }
    years = sorted(texts_by_year)
    steps = [later - earlier for earlier, later in itertools.pairwise(years)]
    if steps and max(steps) >= years[0] + 100 - years[-1]:
        return texts_by_year[years[-1]], texts_by_year[years[0]]
    return None


def describe(days: float) -> str:
    """Returns the date that a spreadsheet's count of days stands for, as in "2024-12-31"."""
    ordinal = _FIRST_DAY.toordinal() + int(days // 1)
    return datetime.date.fromordinal(
        min(max(ordinal, 1), datetime.date.max.toordinal())
    ).isoformat()


def _days(moment: datetime.datetime) -> float:
    """Returns the days from 30 December 1899, where spreadsheets start counting, to a moment."""
    return (moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _FIRST_DAY) / _DAY


def _parse(text: str, day_first: bool) -> datetime.datetime | None:
    """Returns the moment that dateutil finds in a text, or None if it finds none with a year."""
    # dateutil would take GMT+1 for an hour behind, as POSIX does.
    text = re.sub(r"(GMT|UTC)(?=[-+]\d)", "", text.upper())
    with contextlib.suppress(ValueError, ArithmeticError):
        moment = _parser().parse(
            text,
            default=datetime.datetime(4, 1, 1),  # A leap year that no text will have.
            dayfirst=day_first,
            tzinfos=lambda name, offset: offset,  # A zone's name must not depend on this machine.
        )
        moment.utcoffset()  # It raises for an offset of a day or more.
        if moment.year in _PLAUSIBLE_YEARS:
            return moment
    return None


@functools.cache
def _parser() -> Any:
    """Returns a dateutil parser whose two-digit years do not depend on today's date."""
    from dateutil import parser

    class FixedCentury(parser.parserinfo):
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            """Returns a two-digit year as one from 1969 to 2068, as POSIX does."""
            if year >= 100 or century_specified:
                return year
            return year + (1900 if year >= 69 else 2000)

    return parser.parser(FixedCentury())
