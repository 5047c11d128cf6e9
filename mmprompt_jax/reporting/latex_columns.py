"""Fits the columns of a table into the width of a LaTeX page.

A table that is too wide first has its headings broken into lines, and then its labels. If that is
not enough, its columns of numbers are divided into blocks, each of which repeats the labels.
Nothing is scaled, so all tables have type of a readable size. Widths are in ems.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mmprompt_jax.reporting import latex_text
from mmprompt_jax.reporting.report_table import Emphasis, ReportTable

_LEAST_PADDING = 0.4  # On each side of a column, as in LaTeX's \tabcolsep.
_MOST_PADDING = 0.7
_LONG_TEXT = 12.0  # A wider text is broken into lines before the table is divided.
_BOLD_EXTRA = 0.16  # Bold type is wider by this share.
_LINES_AROUND_BLOCK = 6
_MOST_DIVISIONS = 3


@dataclasses.dataclass(frozen=True)
class Column:
    """Holds the tidy texts of one column."""

    heading: str
    cells: Sequence[str]
    emphases: Sequence[Emphasis]
    is_label: bool

    @functools.cached_property
    def cell_widths(self) -> Float[np.ndarray, "rows"]:
        """Returns the width of each cell on one line."""
        return np.array(list(map(latex_text.width, self.cells)))

    @functools.cached_property
    def widths(self) -> tuple[float, float, float, float]:
        """Returns the widths that the column can do with, from the worst to the best.

        In the first its words are cut. In the second its labels take several lines, in the third
        only its heading and very long cells do, and in the last nothing does.
        """
        texts = {self.heading, *self.cells}
        words = {word.strip() for text in texts for word in latex_text.words(text)}
        widest_word = min(max(map(latex_text.width, words)), _LONG_TEXT)
        widest_cell = self.cell_widths.max(initial=0)
        whole_cells = max(widest_word, min(widest_cell, _LONG_TEXT))
        return (
            min(widest_word, 1.0),
            widest_word if self.is_label else whole_cells,
            whole_cells,
            max(map(latex_text.width, texts)),
        )

    @functools.cached_property
    def bold_extra(self) -> float:
        """Returns by how much bold type widens the column. Only a mean is bold, not its ± part."""
        pairs = zip(self.cells, self.emphases, strict=True)
        means = [cell.partition("±")[0] for cell, emphasis in pairs if emphasis.bold]
        return _BOLD_EXTRA * max(map(latex_text.width, means), default=0)


@dataclasses.dataclass(frozen=True)
class Block:
    """Holds columns that stand side by side, with the widths at which their texts are broken."""

    columns: Sequence[Column]
    widths: Sequence[float]
    padding: float

    @property
    def width(self) -> float:
        """Returns the width of the whole block."""
        return _total_width(self.columns, self.widths, self.padding)

    @property
    def line_count(self) -> int:
        """Returns about how many lines the block takes, with a few for its rules and headings."""
        lines_by_column = [
            np.ceil(column.cell_widths / max(width, 1))
            for column, width in zip(self.columns, self.widths, strict=True)
        ]
        return int(np.max(lines_by_column, axis=0).clip(min=1).sum()) + _LINES_AROUND_BLOCK


def columns_of(table: ReportTable) -> list[Column]:
    """Returns a table's columns, except those that become the headings of its sections."""
    columns = []
    for number, heading in enumerate(table.header):
        if number not in table.section_columns:
            cells = [latex_text.tidy(row[number]) for row in table.rows]
            emphases = [table.emphasis(row, number) for row in range(len(cells))]
            is_label = number < table.label_columns
            columns.append(Column(latex_text.tidy(heading), cells, emphases, is_label))
    return columns


def divisions(columns: Sequence[Column], page_width: float) -> list[list[Block]]:
    """Returns a few ways to divide the columns into blocks that fit the page, from the fewest up.

    The blocks of a division have about equally many columns. More blocks leave the labels more
    room, and so may take fewer lines in all.
    """
    labels = [column for column in columns if column.is_label]
    bundles = _bundles([column for column in columns if not column.is_label]) or [[]]
    found = []
    for block_count in range(1, len(bundles) + 1):
        divided = []
        for numbers in np.array_split(range(len(bundles)), block_count):
            divided.append(labels + [column for number in numbers for column in bundles[number]])
        is_last_resort = block_count == len(bundles)
        if is_last_resort or all(_fits_without_cut_words(block, page_width) for block in divided):
            found.append([_widened(block, page_width) for block in divided])
        if len(found) == _MOST_DIVISIONS:
            break
    return found


def _bundles(columns: Sequence[Column]) -> list[list[Column]]:
    """Groups the columns that must stay in one block.

    A heading that recurs, as "Paper" does, has a meaning only beside the column on its left.
    """
    headings = [column.heading for column in columns]
    bundles: list[list[Column]] = []
    for column in columns:
        if bundles and headings.count(column.heading) > 1:
            bundles[-1].append(column)
        else:
            bundles.append([column])
    return bundles


def _fits_without_cut_words(columns: Sequence[Column], page_width: float) -> bool:
    """Returns whether the columns fit the page once their headings and labels are broken."""
    return _total_width(columns, [column.widths[1] for column in columns]) <= page_width


def _widened(columns: Sequence[Column], page_width: float) -> Block:
    """Returns the block in which these columns have the best widths that the page allows."""
    stages = np.array([column.widths for column in columns]).T
    widths = stages[0]
    for better in stages[1:]:
        # All the columns grow up to a common limit, so the narrow ones are satisfied first.
        for limit in np.arange(min(better.max(), page_width), -0.25, -0.25):
            widened = np.clip(limit, widths, better)
            if _total_width(columns, widened.tolist()) <= page_width:
                widths = widened
                break
        if (widths < better).any():
            break
    spare = max(page_width - _total_width(columns, widths.tolist()), 0)
    padding = min(_LEAST_PADDING + spare / (2 * len(columns)), _MOST_PADDING)
    return Block(columns, widths.tolist(), padding)


def _total_width(
    columns: Sequence[Column], widths: Sequence[float], padding: float = _LEAST_PADDING
) -> float:
    """Returns the width of columns side by side. The first has no padding on its left."""
    bold_extra = sum(column.bold_extra for column in columns)
    return sum(widths) + bold_extra + padding * (2 * len(columns) - 1)
