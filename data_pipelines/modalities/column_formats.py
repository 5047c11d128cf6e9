"""Works out from its cells whether a column holds numbers, and how they are written."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.formats import dates, durations, numbers
from data_pipelines.modalities.columns import GAPS, READERS, Kind, text_of

_MONTH_DOT_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")
_YEAR_DOT_PERIOD = re.compile(r"(19|20)\d\d\.[1-9]\d?")
# What to tell a user whose column has an ambiguous cell, by the column's kind.
_ADVICE = {
    "number": "Set data.decimal to '.' or ','.",
    "date": "Write its dates as 2024-12-31.",
    "duration": "Write its durations as 1:30:00.",
}


def read_times(
    name: str, cells: Sequence[tuple[str, Any]], decimal: str = ""
) -> list[float | None]:
    """Returns a number that orders each cell of a column of dates, durations or numbers.

    Args:
        name: The column's name, for messages.
        cells: For each row, its file and row for messages, and its cell.
        decimal: The decimal mark, or "" to go by the cells.

    Returns:
        None for a cell that is empty, or is not of the kind that most cells are.

    Raises:
        UserError: If a cell could be either of two values and nothing shows which.
    """
    texts = [text_of(cell) for _, cell in cells]
    column = ColumnFormat(name, texts, [where for where, _ in cells])
    column.find_numbers()
    if column.kind == "number" and _may_be_months(column.readings):
        example = next(iter(column.readings))
        raise UserError(
            f"{column.first_rows[example]}: {example!r} in the column {name} may be a decimal "
            "number, or a year and its month or week, and the order of the rows depends on which. "
            f"{_ADVICE['date']}"
        )
    values = column.values(column.convention(decimal, ()))
    return [values.get(text) for text in texts]


def read_amounts(
    name: str, cells: Sequence[tuple[str, Any]], decimal: str = ""
) -> list[float | None]:
    """Returns the number in each cell, or None. The arguments and errors are as in `read_times`.

    A number with a unit other than a currency counts as none, since 5k is not 5.
    """
    texts = [text_of(cell) for _, cell in cells]
    column = ColumnFormat(name, texts, [where for where, _ in cells])
    column.find_numbers(["number"], least_share=0)
    values = column.values(column.convention(decimal, ()))
    for text, reading in column.readings.items():
        if reading.unit and not reading.is_money:
            del values[text]
    return [values.get(text) for text in texts]


class ColumnFormat:
    """Counts the cells of one column, and finds their kind, their unit and their convention."""

    def __init__(self, name: str, texts: Sequence[str], locations: Sequence[str]) -> None:
        """Takes each row's cell as `text_of` gives it, and its file and row for messages."""
        self.name = name
        self.counts = collections.Counter(texts)
        # The file and row in which each text first stands.
        self.first_rows = dict(zip(reversed(texts), reversed(locations), strict=True))
        # `find_numbers` sets the rest, which stay as they are for a column of categories.
        self.kind: Kind = "category"
        self.readings: dict[str, numbers.Reading] = {}  # By text, for those that are numbers.
        self.evidence: dict[str, str] = {}  # For each convention in use, a text that shows it.
        self.unit = ""

    def find_numbers(self, kinds: Iterable[Kind] = READERS, least_share: float = 0.5) -> None:
        """Makes the column numeric if most filled cells are flags, amounts, dates or durations.

        Of these `kinds` it takes the one that reads the most cells, if over `least_share` of them.
        """
        filled = self._filled_texts()
        filled_count = self._cell_count(filled)
        most_read = least_share * filled_count
        for kind in kinds:
            unit, readings = self._read_as(kind, filled)
            if (read_count := self._cell_count(readings)) > most_read:
                most_read = read_count
                self.kind = kind
                self.readings = readings
                self.unit = unit
            if most_read == filled_count:
                break
        for text, reading in self.readings.items():
            if len(reading.values) == 1:
                (convention,) = reading.values
                self.evidence[convention] = text

    def _read_as(self, kind: Kind, texts: Sequence[str]) -> tuple[str, dict[str, numbers.Reading]]:
        """Returns the column's unit if it were of this kind, and the texts that it could read."""
        if kind == "flag" and not _are_flags(texts):
            return "", {}
        if kind == "duration" and durations.may_mean_months(texts):
            return "", {}
        read = READERS[kind]
        readings = {text: reading for text in texts if (reading := read(text)).values}
        if not any(reading.unit for reading in readings.values()):
            return "", readings
        unit = self._commonest_unit(readings)
        return unit, {
            text: reading for text, reading in readings.items() if reading.unit in ("", unit)
        }

    def _filled_texts(self) -> list[str]:
        """Returns the column's different texts, except those that mean a gap among numbers."""
        return [text for text in self.counts if text not in GAPS]

    def _commonest_unit(self, readings: Mapping[str, numbers.Reading]) -> str:
        """Returns the unit that most of these numbers have, which is "" for bare numbers."""
        unit_counts: collections.Counter[str] = collections.Counter()
        for text, reading in readings.items():
            unit_counts[reading.unit] += self.counts[text]
        # Bare numbers count towards a currency, since among them $5 is 5, whereas 5k is not.
        currencies = {reading.unit for reading in readings.values() if reading.is_money}
        if currencies:
            currency = max(sorted(currencies), key=unit_counts.__getitem__)
            unit_counts[currency] += unit_counts.pop("", 0)
        # Sorting first breaks ties whatever the order of the rows.
        return max(sorted(unit_counts), key=unit_counts.__getitem__, default="")

    def values(self, convention: str) -> dict[str, float]:
        """Returns the number of each text that has one, by `convention` if it is ambiguous.

        Raises:
            UserError: If the century of dates with two-digit years is in doubt.
        """
        values = {
            text: reading.values.get(convention, min(reading.values.values()))
            for text, reading in self.readings.items()
        }
        if self.kind == "date" and (pair := dates.split_by_century(values)):
            late, early = pair
            raise UserError(
                f"{self.first_rows[late]}: the years in the column {self.name} do not show their "
                f"century, so {late!r} would be {dates.describe(values[late])} and {early!r} would "
                f"be {dates.describe(values[early])}. {_ADVICE['date']}"
            )
        return values

    def _usual_conventions(self) -> set[str]:
        """Returns the convention to assume for the ambiguous cells, if they all have the same.

        Beside 1:02:10, a cell such as 59:30 may well have the minutes first, so none is assumed.
        """
        usual = {reading.usual for reading in self.readings.values() if reading.is_ambiguous}
        has_seconds = any(text.count(":") == 2 and text[-2:] != "00" for text in self.readings)
        if "" in usual or (self.kind == "duration" and has_seconds):
            return set()
        return usual

    def convention(self, decimal: str, marks_of_table: Collection[str]) -> str:
        """Returns how the column writes its values, as a key of `numbers.CONVENTIONS`.

        It returns "" if that is unknown, but no cell's value depends on it.

        Args:
            decimal: The decimal mark that the user has set, or "".
            marks_of_table: The marks that any column shows, for when this one shows none.

        Raises:
            UserError: If some cell is ambiguous, and no convention or several fit.
        """
        candidates: Collection[str]
        if self.kind in ("number", "flag"):
            candidates = decimal or self.evidence or marks_of_table
        else:
            candidates = self.evidence or self._usual_conventions()
        if len(candidates) == 1:
            (convention,) = candidates
            return convention
        ambiguous = next((text for text in self.readings if self.readings[text].is_ambiguous), None)
        if ambiguous is None:
            return ""
        conflict = " and ".join(
            f"{text!r} has {numbers.CONVENTIONS[convention]}"
            for convention, text in sorted(self.evidence.items())
        )
        raise UserError(
            f"{self.first_rows[ambiguous]}: {ambiguous!r} in the column {self.name} "
            f"{self.readings[ambiguous].ambiguity}, and "
            f"{conflict or 'no other cell shows which'}. {_ADVICE[self.kind]}"
        )

    def _cell_count(self, texts: Iterable[str]) -> int:
        """Returns how many of the column's cells hold one of these texts."""
        return sum(map(self.counts.__getitem__, texts))


def _are_flags(texts: Collection[str]) -> bool:
    """Returns whether all texts mean yes or no.

    "f" beside "n", with no yes, are two categories. Among more than two spellings each needs its
    opposite, since the "n" beside "t" and "f" is a third category.
    """
    spellings = set()
    for text in texts:
        reading = numbers.read_flag(text)
        if reading.unit or set(reading.values.values()) not in ({0}, {1}):
            return False
        is_yes = any(reading.values.values())
        spellings.add(text if text in numbers.FLAGS else str(int(is_yes)))
    if len(spellings) > 2:
        pairs = [pair for pair in numbers.FLAG_PAIRS if spellings.issuperset(pair)]
        return spellings == {spelling for pair in pairs for spelling in pair}
    return len({numbers.FLAGS[spelling] for spelling in spellings}) == 2 or len(texts) == 1


def _may_be_months(texts: Collection[str]) -> bool:
    """Returns whether numbers may be months or weeks, which would be in another order.

    Examples are 12.2023 before 01.2024, and 2023.9 before 2023.10.
    """
    if all(map(_MONTH_DOT_YEAR.fullmatch, texts)):
        return True
    if not all(map(_YEAR_DOT_PERIOD.fullmatch, texts)):
        return False
    periods = {int(text.partition(".")[2]) for text in texts}
    # Fractions of a year, such as .25 beside .5, go beyond 12 and do not end in a zero.
    return min(periods) < 10 <= max(periods) and (max(periods) <= 12 or 10 in periods)
