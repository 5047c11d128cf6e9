"""Reads amounts and flags as people and spreadsheets write them."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float

Result = TypeVar("Result")

# The ways in which one text can be two values: as an amount, a date and a duration.
CONVENTIONS = {
    ".": "a decimal point",
    ",": "a decimal comma",
    "day": "the day first",
    "month": "the month first",
    "hours": "the hours first",
    "minutes": "the minutes first",
}
# Translates typographic minus signs and apostrophes, and full-width characters, to ASCII.
PLAIN = str.maketrans("\u2212\u2013\u2019", "--'") | {
    0xFF00 + offset: chr(32 + offset) for offset in range(1, 95)
}
MAX_LENGTH = 64  # No longer text is a number, a date or a duration.

# The words for yes and no, with those that spreadsheets write in the commonest languages.
_YES_AND_NO = (
    "1/0 true/false t/f yes/no y/n on/off wahr/falsch vrai/faux verdadero/falso verdadeiro/falso "
    "vero/falso waar/onwaar ja/nein ja/nee oui/non si/no sí/no sì/no sim/não"
)
FLAG_PAIRS = [pair.split("/") for pair in _YES_AND_NO.split()]
FLAGS = {yes: 1.0 for yes, _ in FLAG_PAIRS} | {no: 0.0 for _, no in FLAG_PAIRS}

_CURRENCY_SIGN = "[$\xa2-\xa5\u20a0-\u20c0]"
_BARE = re.compile(r"-?\d+(?:\.(?P<fraction>\d+))?")
# A number as programs write it. Zeros in front, or more whole digits, may make it a code.
_PLAIN_NUMBER = re.compile(
    r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,40})?|-?[0-9](?:\.[0-9]{1,40})?e[-+]?[0-9][0-9]?"
)
_FIVE_DECIMALS = re.compile(r"\.[0-9]{5}")
# Parts an amount into its digits and what stands around them. A sign or an accountant's bracket
# may stand on either side of a currency, as in -$5, $-5, ($5) and $(5).
_PARTS = re.compile(
    rf"(?P<outer>[-+(]?) ?(?P<before>[a-z]{{0,2}}{_CURRENCY_SIGN}|[a-z]{{3}}|) ?"
    r"(?P<inner>[-+(]?) ?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)(?P<exponent>e[-+]?\d+)?"
    r" ?(?P<inner_end>[-)]?)"
    rf" ?(?P<after>%|{_CURRENCY_SIGN}|(?:°|[^\W\d_])(?:[^\W\d_]|/){{0,9}}|) ?(?P<outer_end>[-)]?)"
)
# The sign for what stands before the digits and what stands after them.
_SIGNS = {("", ""): 1, ("+", ""): 1, ("-", ""): -1, ("", "-"): -1, ("(", ")"): -1}
# For each decimal mark, the mark between groups of digits and the locales that say how to group.
_GROUPING = {".": (",", ("en_US", "en_IN")), ",": (".", ("de_DE",))}


class Reading(NamedTuple):
    """Holds the values that a text can have as an amount, a date or a duration.

    A convention is a way of writing these, such as with a decimal comma or with the day first. The
    text "1,234" has a different value under each of two conventions.
    """

    values: dict[str, float]  # By convention, for each under which the text has a value.
    unit: str = ""
    usual: str = ""  # The convention to assume if no other cell shows one, or "" to assume none.

    @property
    def is_ambiguous(self) -> bool:
        """Tells whether the value depends on the convention, as that of 1,234 does."""
        return len(self.values) > 1 and len(set(self.values.values())) > 1

    @property
    def ambiguity(self) -> str:
        """Says what an ambiguous text could mean, as in "may be 1.25 or 1250"."""
        if "day" in self.values:
            return "may have the day or the month first"
        if "hours" in self.values:
            return "may have the hours or the minutes first"
        low, high = sorted(self.values.values())
        return f"may be {low:.10g} or {high:.10g}"

    @property
    def is_money(self) -> bool:
        """Tells whether the unit is a currency's sign or code."""
        return bool(re.search(_CURRENCY_SIGN, self.unit)) or _is_currency_code(self.unit)


def cached_if_short(read_text: Callable[[str], Result]) -> Callable[[str], Result]:
    """Remembers a function's results for cells that recur, but keeps no long text in memory."""
    cached = functools.lru_cache(maxsize=4096)(read_text)

    @functools.wraps(read_text)
    def read_or_recall(text: str) -> Result:
        return cached(text) if len(text) <= MAX_LENGTH else read_text(text)

    return read_or_recall


@cached_if_short
def read(text: str) -> Reading:
    """Returns the values of a text as an amount by each decimal mark, or none if it is no amount.

    The text must be in lower case, with single spaces. 5% is 0.05, and (5) and 5- are -5.
    """
    if len(text) > MAX_LENGTH:
        return Reading({})
    if bare := _BARE.fullmatch(text):  # Most cells are such, and need not be taken apart.
        if len(bare["fraction"] or "") > 4:  # So many digits are no group of thousands.
            return Reading({".": _without_float32_noise(float(text))})
        sign = -1 if text[0] == "-" else 1
        return Reading(_values_by_mark(text.removeprefix("-"), "", sign))
    parts = _PARTS.fullmatch(text.translate(PLAIN))
    if not parts or (parts["before"].isalpha() and not _is_currency_code(parts["before"])):
        return Reading({})
    sign = _SIGNS.get((parts["outer"] + parts["inner"], parts["inner_end"] + parts["outer_end"]), 0)
    is_hyphenated_word = parts["inner_end"] == "-" and parts["after"].isalpha()  # As in "4-door".
    is_code = parts["before"].isalpha() and f"{parts['before']} " not in text  # As in "all-12".
    if not sign or is_hyphenated_word or is_code:
        return Reading({})
    values = _values_by_mark(parts["digits"], parts["exponent"] or "", sign)
    unit = parts["before"] + parts["after"]
    if unit == "%":
        return Reading({mark: value / 100 for mark, value in values.items()})
    return Reading(values, unit)


def read_plain(texts: Sequence[str]) -> tuple[Float[np.ndarray, "N"], Bool[np.ndarray, "N"]]:
    """Reads many texts much faster than `read` would, but only those such as 7, -0.25 and 1e-05.

    Returns:
        The value that `read` gives each such text by a decimal point, and NaN for any other text.
        Then flags for those that may have another value by a decimal comma, as 1.234 has.
    """
    is_plain = _PLAIN_NUMBER.fullmatch
    values = np.array([float(text) if is_plain(text) else math.nan for text in texts])
    sizes = np.abs(values)
    has_three_decimals = np.array([text[-4:-3] == "." for text in texts], bool)
    with np.errstate(over="ignore"):
        narrowed = values.astype(np.float32)
    candidates = np.flatnonzero((narrowed == values) & (values % 1 != 0)).tolist()
    noisy = [position for position in candidates if _FIVE_DECIMALS.search(texts[position])]
    values[noisy] = list(map(float, map(str, narrowed[noisy])))  # See `_without_float32_noise`.
    return values, has_three_decimals & (sizes >= 1) & (sizes < 1000)


def read_flag(text: str) -> Reading:
    """Returns 1 for a word such as "true" or "yes", 0 for its opposite, or else `read`'s result."""
    return Reading(dict.fromkeys(_GROUPING, FLAGS[text])) if text in FLAGS else read(text)


def _values_by_mark(digits: str, exponent: str, sign: int) -> dict[str, float]:
    """Returns the value of digits such as "1,234.5" for each decimal mark that they can have."""
    values = {}
    for mark in _GROUPING:
        whole, _, fraction = digits.partition(mark)
        if fraction and not fraction.isdecimal():
            continue
        if whole and not whole.isdecimal():
            shape = re.sub(r"\d", "1", whole)
            if exponent or whole[0] == "0" or not _is_well_grouped(shape, mark):
                continue
            whole = re.sub(r"\D", "", whole)
        value = sign * float(f"0{whole}.{fraction}{exponent}")
        if math.isfinite(value):
            values[mark] = _without_float32_noise(value) if len(fraction) > 4 else value
    return values


@functools.lru_cache(maxsize=1024)
def _is_well_grouped(shape: str, decimal_mark: str) -> bool:
    """Returns whether a whole number such as "11,111" has its digits in the groups of a locale.

    The caller makes every digit a 1, so that Babel is asked only once for each shape of number.
    """
    from babel import numbers as babel_numbers

    group_mark, locales = _GROUPING[decimal_mark]
    separators = set(shape) - {"1"}
    if len(separators) > 1:
        return False
    shape = shape.replace(separators.pop(), group_mark)  # It may be a space or an apostrophe.
    for locale in locales:
        try:
            babel_numbers.parse_decimal(shape, locale, strict=True)
        except (ValueError, ArithmeticError):
            continue
        return True
    return False


def _without_float32_noise(value: float) -> float:
    """Returns 0.1 for 0.10000000149011612, which is a float32's 0.1, and other values unchanged."""
    if value.is_integer():
        return value
    narrowed = np.float32(value)
    return float(str(narrowed)) if float(narrowed) == value else value


@functools.lru_cache(maxsize=1024)
def _is_currency_code(unit: str) -> bool:
    """Returns whether a unit is the code of a currency, such as "usd"."""
    if len(unit) != 3:
        return False
    from babel import numbers as babel_numbers

    return babel_numbers.is_currency(unit.upper())
