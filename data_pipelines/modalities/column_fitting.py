"""Works out from the training rows what each column holds, and in which format."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from data_pipelines.errors import UserError
from data_pipelines.formats import dates, durations, numbers, tables
from data_pipelines.modalities.columns import (
    GAP_SIGNS,
    GAPS,
    READERS,
    Column,
    Kind,
    Schema,
    category_of_number,
    has_digit,
    text_of,
)

MAX_CATEGORIES = 1000  # A column keeps this many, the commonest.
_MAX_KNOTS = 101
_ROWS_FOR_A_CODE = 20  # Whole numbers that repeat this often on average may as well be codes.
_MAX_TYPO_SHARE = 0.01  # If more cells than this have digits but no number, they are no mistakes.
_MIN_PADDED_SHARE = 0.05  # If fewer numbers than this have a zero in front, it means nothing.
_PADDED = re.compile(r"0\d+")
_CODE = re.compile(r"0\d{3,}|\d{16,}")  # Shorter padded numbers may be months, hours or weights.
_CODE_COLUMN_NAME = re.compile(
    r"(?:^|[\W_]|(?<=[a-z])(?=[A-Z]))(?i:id|code|zip|zipcode|postcode|sku|ean|isbn|upc|phone)$"
)
_MONTH_DOT_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")
_YEAR_DOT_PERIOD = re.compile(r"(19|20)\d\d\.[1-9]\d?")
# What to tell a user whose column has an ambiguous cell, by the column's kind.
_ADVICE = {
    "number": "Set data.decimal to '.' or ','.",
    "date": "Write its dates as 2024-12-31.",
    "duration": "Write its durations as 1:30:00.",
}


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
    fitters = [_ColumnFitter(name) for name in names]
    rows_of_gaps: collections.Counter[tuple[str, ...]] = collections.Counter()
    for where, cells in rows:
        texts = tuple(map(text_of, cells))
        for fitter, text in zip(fitters, texts, strict=True):
            fitter.add(text, where)
        if GAPS.issuperset(texts):
            rows_of_gaps[texts] += 1
    code_columns = {tables.column_key(name) for name in categories}
    for fitter in fitters:
        if tables.column_key(fitter.name) not in code_columns and not fitter.holds_codes():
            fitter.find_numbers()
    # A row without any value has no table, and the model never sees its gaps.
    for texts, count in rows_of_gaps.items():
        if all(text in fitter.gaps for fitter, text in zip(fitters, texts, strict=True)):
            for fitter, text in zip(fitters, texts, strict=True):
                fitter.counts[text] -= count

    decimal_marks = {mark for fitter in fitters for mark in fitter.evidence if mark in (".", ",")}
    columns = [fitter.column(decimal, decimal_marks) for fitter in fitters]
    useless = [
        fitter.why_useless(tables.column_key(fitter.name) in code_columns)
        for fitter, column in zip(fitters, columns, strict=True)
        if not (column.knots or any(column.categories))
    ]
    if useless:
        raise UserError("\n".join(useless))
    notes = [fitter.note(column) for fitter, column in zip(fitters, columns, strict=True)]
    return Schema(tuple(columns), tuple(notes))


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
    fitter = _ColumnFitter(name)
    texts = [text_of(cell) for _, cell in cells]
    for (where, _), text in zip(cells, texts, strict=True):
        fitter.add(text, where)
    fitter.find_numbers()
    if fitter.kind == "number" and _may_be_months(fitter.readings):
        example = next(iter(fitter.readings))
        raise UserError(
            f"{fitter.first_rows[example]}: {example!r} in the column {name} may be a decimal "
            "number, or a year and its month or week, and the order of the rows depends on which. "
            f"{_ADVICE['date']}"
        )
    values = fitter.values(fitter.convention(decimal, ()))
    return [values.get(text) for text in texts]


def read_amounts(
    name: str, cells: Sequence[tuple[str, Any]], decimal: str = ""
) -> list[float | None]:
    """Returns the number in each cell, or None. The arguments and errors are as in `read_times`.

    A number with a unit other than a currency counts as none, since 5k is not 5.
    """
    fitter = _ColumnFitter(name)
    texts = [text_of(cell) for _, cell in cells]
    for (where, _), text in zip(cells, texts, strict=True):
        fitter.add(text, where)
    fitter.find_numbers(["number"], least_share=0)
    values = fitter.values(fitter.convention(decimal, ()))
    for text, reading in fitter.readings.items():
        if reading.unit and not reading.is_money:
            del values[text]
    return [values.get(text) for text in texts]


class _ColumnFitter:
    """Counts the training cells of one column, and derives its `Column` from them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: collections.Counter[str] = collections.Counter()
        self.first_rows: dict[str, str] = {}  # The file and row in which each text first stands.
        # `find_numbers` sets the rest, which stay as they are for a column of categories.
        self.kind: Kind = "category"
        self.readings: dict[str, numbers.Reading] = {}  # By text, for those that are numbers.
        self.evidence: dict[str, str] = {}  # For each convention in use, a text that shows it.
        self.unit = ""

    def add(self, text: str, where: str) -> None:
        """Counts one cell."""
        self.counts[text] += 1
        self.first_rows.setdefault(text, where)

    @property
    def gaps(self) -> set[str]:
        """The texts that stand for an empty cell in this column."""
        if self.kind != "category":
            return GAPS
        return GAP_SIGNS - {"-"} if "+" in self.counts else GAP_SIGNS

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
        readings = {text: READERS[kind](text) for text in texts}
        readings = {text: reading for text, reading in readings.items() if reading.values}
        unit = self._commonest_unit(readings)
        return unit, {
            text: reading for text, reading in readings.items() if reading.unit in ("", unit)
        }

    def _filled_texts(self) -> list[str]:
        """Returns the column's different texts, except those that mean a gap among numbers."""
        return [text for text in self.counts if text not in GAPS]

    def holds_codes(self) -> bool:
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

    def column(self, decimal: str, marks_of_table: Collection[str]) -> Column:
        """Returns how to encode the column. The arguments are those of `convention`."""
        convention = self.convention(decimal, marks_of_table)
        values = self.values(convention)
        gaps = self.gaps
        value_counts: dict[float, int] = collections.Counter()
        category_counts: dict[str, int] = collections.Counter()
        for text, count in self.counts.items():
            if text in values:
                value_counts[values[text]] += count
            else:
                category_counts["" if text in gaps else text] += count
        if not value_counts:
            return Column(self.name, _commonest_categories(category_counts))

        number_count = sum(value_counts.values())
        near_numbers = self._cell_count(filter(has_digit, category_counts))
        is_mixed = near_numbers > _MAX_TYPO_SHARE * number_count
        may_be_codes = (
            self.kind == "flag"
            or number_count >= _ROWS_FOR_A_CODE * len(value_counts)
            or self._is_common(_PADDED, self.readings)
        )
        if may_be_codes and all(value.is_integer() for value in value_counts):
            for value, count in value_counts.items():
                category_counts[category_of_number(value)] = count
        knots, scores = _normal_scores(value_counts)
        categories = _commonest_categories(category_counts)
        return Column(
            self.name, categories, knots, scores, convention, self.unit, is_mixed, self.kind
        )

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
            for convention, text in self.evidence.items()
        )
        raise UserError(
            f"{self.first_rows[ambiguous]}: {ambiguous!r} in the column {self.name} "
            f"{self.readings[ambiguous].ambiguity}, and "
            f"{conflict or 'no other cell shows which'}. {_ADVICE[self.kind]}"
        )

    def why_useless(self, is_listed_as_codes: bool) -> str:
        """Returns the error for a column with neither numbers nor repeated categories."""
        gaps = self.gaps
        words = [text for text in self.counts if text not in gaps]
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
            return note
        note = f"{self.name}: {self.kind}s"
        if self.kind != "flag":
            least, most = map(column.describe, (column.knots[0], column.knots[-1]))
            note = f"{note} from {least} to {most} {self.unit}".strip()
            if column.convention not in ("", "."):
                note += f", with {numbers.CONVENTIONS[column.convention]}"
        if words:
            example = f"{words[0][:40]!r} ({self.first_rows[words[0]]})"
            word_count = self._cell_count(words)
            note += f"; {word_count:,} other cells count as categories, such as {example}"
        return note

    def _cell_count(self, texts: Iterable[str]) -> int:
        """Returns how many of the column's cells hold one of these texts."""
        return sum(self.counts[text] for text in texts)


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


def _normal_scores(
    value_counts: Mapping[float, int],
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the values at evenly spaced ranks, and the standard normal quantile of each rank.

    Equal values share their middle rank, and the quantiles are clipped to [-3, 3].
    """
    values = np.array(sorted(value_counts))
    counts = np.array([value_counts[value] for value in values.tolist()])
    total = counts.sum()
    last_ranks = np.cumsum(counts)
    scores = special.ndtri((last_ranks - counts / 2) / total).clip(-3, 3)
    kept = np.unique(np.searchsorted(last_ranks, np.linspace(0, total, _MAX_KNOTS)))
    return tuple(values[kept].tolist()), tuple(scores[kept].tolist())


def _commonest_categories(counts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns the categories that occur more than once, commonest first, up to the limit.

    From a category that occurs once, only that row's label could be learned.
    """
    ranked = sorted((-count, text) for text, count in counts.items() if count > 1)
    return tuple(text for _, text in ranked[:MAX_CATEGORIES])
