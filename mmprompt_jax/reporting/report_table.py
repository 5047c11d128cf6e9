"""Holds a table of a report as text, and writes it as Markdown."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_pipelines.formats.text_table import plain


class Emphasis(NamedTuple):
    """Says how a cell stands out from the others."""

    bold: bool = False
    mark: str = ""  # A sign to follow the cell's text, which the caption explains.


@dataclasses.dataclass(frozen=True)
class ReportTable:
    """Holds one table of a report, whose cells are already text.

    One without a header has no files. The page shows only its title, its caption and its notes.
    """

    name: str  # The name of its files, without a suffix.
    title: str
    caption: str  # It is for the readers of a paper, and so holds no config keys or commands.
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    label_columns: int  # So many columns hold words. Those after them hold numbers, aligned right.
    # Warnings and advice for the author. In LaTeX they are comments.
    notes: Sequence[str] = ()
    # By the numbers of a cell's row and column.
    emphases: Mapping[tuple[int, int], Emphasis] = dataclasses.field(default_factory=dict)
    # The label columns that LaTeX, which is short of width, shows as headings between the rows.
    section_columns: Sequence[int] = ()
    link: str = ""  # A further file beside the page, to which the page links under the table.

    def emphasis(self, row: int, column: int) -> Emphasis:
        """Returns how the cell in this row and column stands out, if it does."""
        return self.emphases.get((row, column), Emphasis())

    def markdown(self) -> str:
        """Returns the table in Markdown, with its caption and its notes below it."""
        rows = [list(map(_escape_markdown, row)) for row in self.rows]
        for (row, column), emphasis in self.emphases.items():
            if emphasis.bold:
                rows[row][column] = f"**{rows[row][column]}**"
            rows[row][column] += _escape_markdown(emphasis.mark)
        header = list(map(_escape_markdown, self.header))
        paragraphs = [plain([header, *rows], self.label_columns, "pipe")]
        paragraphs += map(_escape_markdown, [self.caption, *self.notes])
        return "\n\n".join(paragraphs) + "\n"


def _escape_markdown(text: str) -> str:
    """Returns text on one line, with a backslash before each character that Markdown would read."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))
