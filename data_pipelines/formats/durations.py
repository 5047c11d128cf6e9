"""Reads durations, and times of day, as numbers of seconds."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable
from typing import Any

from data_pipelines.formats.numbers import MAX_LENGTH, Reading, cached_if_short

_SECONDS_IN_A_DAY = 86400
_TWO_PART_CLOCK = re.compile(r"-?\d+:[0-5]\d")
_MINUTES_AND_SECONDS = re.compile(r"-?\d+:[0-5]\d\.\d+")
_TWELVE_HOUR_CLOCK = re.compile(r"(?P<clock>\d\d?(:\d\d){1,2}) ?(?P<half>[ap])\.?m\.?")
# Python and pandas write minus one hour as "-1 day, 23:00:00" and "-1 days +23:00:00".
_NEGATIVE_DAYS = re.compile(r"(?P<days>-\d+) days?,? \+?(?P<clock>\d+:\d\d:.+)")
_MAY_BE_DURATION = re.compile(r"-?(p(?=.*\d)|[\d.]+ ?[:a-z])")
_UNIT = re.compile(r"\d ?([a-z]+)")
_WEEKS_OR_YEARS = re.compile(r"(w|wk|week|y|yr|year)s?")


@cached_if_short
def read(text: str) -> Reading:
    """Returns the seconds in a text such as "1:30:00", "1h 30m", "pt90m" or "1:30 pm", if any.

    The text must be in lower case. "1:30" has a value with the hours first, as a spreadsheet takes
    it, and another with the minutes first. "1:30.5" can only have the minutes first.
    """
    if len(text) > MAX_LENGTH or not (text == "0" or _MAY_BE_DURATION.match(text)):
        return Reading({})
    seconds = _seconds(f"{text}:00" if _TWO_PART_CLOCK.fullmatch(text) else text)
    if seconds is None or may_mean_months([text]):
        return Reading({})
    if _MINUTES_AND_SECONDS.fullmatch(text):
        return Reading({"minutes": seconds})
    if _TWO_PART_CLOCK.fullmatch(text):
        return Reading({"hours": seconds, "minutes": seconds / 60}, usual="hours")
    return Reading({"hours": seconds, "minutes": seconds})


def may_mean_months(texts: Iterable[str]) -> bool:
    """Returns whether an "m" in these texts may stand for months, as in "2w", "6m" and "1y".

    It may if they also count weeks or years, but neither hours nor seconds. The form of ISO 8601
    leaves no such doubt.
    """
    units = {unit for text in texts if "p" not in text for unit in _UNIT.findall(text)}
    if "m" not in units or any(unit.startswith(("h", "s")) for unit in units):
        return False
    return any(map(_WEEKS_OR_YEARS.fullmatch, units))


def describe(seconds: float) -> str:
    """Returns a duration as `read` reads it, as in "1 day, 2:30:00"."""
    return str(datetime.timedelta(seconds=seconds))


def _seconds(text: str) -> float | None:
    """Returns the seconds in a duration or since midnight, or None if the text gives neither."""
    import pytimeparse2

    with contextlib.suppress(ValueError, OverflowError):
        if text.removeprefix("-").startswith("p"):
            return _iso_parser().validate_python(text.upper()).total_seconds()
        if time := _TWELVE_HOUR_CLOCK.fullmatch(text):
            clock = read(time["clock"]).values.get("hours")
            half_day = _SECONDS_IN_A_DAY / 2
            if clock is not None:
                return clock % half_day + (half_day if time["half"] == "p" else 0)
        if negative := _NEGATIVE_DAYS.fullmatch(text):
            clock = _seconds(negative["clock"])
            if clock is not None:
                days = datetime.timedelta(days=int(negative["days"]))
                return days.total_seconds() + clock
        if not re.fullmatch(r"[-+\d.]+e[-+]?\d+", text):  # pytimeparse2 takes 1e5 for seconds.
            seconds = pytimeparse2.parse(text.replace(" and ", " "))
            return None if seconds is None else float(seconds)
    return None


@functools.cache
def _iso_parser() -> Any:
    """Returns pydantic's parser of durations in the form of ISO 8601."""
    import pydantic

    return pydantic.TypeAdapter(datetime.timedelta)
