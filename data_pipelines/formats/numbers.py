"""Reads numbers as people and spreadsheets write them."""

import datetime
import math
import re
from typing import NamedTuple

_CURRENCY = "[$\xa2-\xa5\u20a0-\u20c0]"
_WRITTEN = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<before>(?:[a-z]{{0,2}}{_CURRENCY})?) ?(?P<inner>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<exponent>e[-+]?\d+)?"
    rf" ?(?P<after>%|{_CURRENCY}|(?:°|[^\W\d_])(?:[^\W\d_]|/){{0,9}}|)"
)
# Groups are of three digits, or in India of two before the last three.
_FORMS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{group}' ])(\d{{3}}\2)*\d{{3}}|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{mark}]\d*)?"
    )
    for mark, group in (".,", ",.")
}
_PLAIN = str.maketrans("\u2212\u2013\u2019", "--'")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ t].+)?")
_MAX_LENGTH = 64


class Reading(NamedTuple):
    values: dict[str, float]  # By the decimal mark, for each under which the text is a number.
    unit: str = ""

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.values.values())) > 1

    @property
    def is_money(self) -> bool:
        return bool(re.search(_CURRENCY, self.unit))


def read(text: str) -> Reading:
    """Takes lower case with single spaces. 5% is 0.05, (5) is -5, and an ISO date counts days."""
    if _DATE.fullmatch(text):
        try:
            moment = datetime.datetime.fromisoformat(text.upper())
        except ValueError:
            return Reading({})
        days = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() / 86400
        return Reading(dict.fromkeys(_FORMS, days), "date")
    if text[:1] + text[-1:] == "()":
        text = f"-{text[1:-1]}"
    parts = len(text) <= _MAX_LENGTH and _WRITTEN.fullmatch(text.translate(_PLAIN))
    if not parts or (parts["sign"] and parts["inner"]):
        return Reading({})
    values, unit = {}, parts["before"] + parts["after"]
    for mark, form in _FORMS.items():
        if found := form.fullmatch(parts["digits"]):
            whole, fraction = re.sub(r"\D", "", found[1]), (found[5] or "")[1:]
            value = float(
                f"{parts['sign']}{parts['inner']}0{whole}.{fraction}{parts['exponent'] or ''}"
            )
            if math.isfinite(value):
                values[mark] = value / 100 if unit == "%" else value
    return Reading(values, "" if unit == "%" else unit)
