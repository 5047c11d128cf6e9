"""Writes a table as LaTeX floats that fit the pages of an article, with only booktabs.

The measures are the tightest of those that the class `article` has at 10, 11 and 12 points.
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mmprompt_jax.reporting import latex_columns, latex_text
from mmprompt_jax.reporting.latex_columns import Block
from mmprompt_jax.reporting.report_table import Emphasis, ReportTable


class _Font(NamedTuple):
    """Holds the measures of a size of type."""

    command: str
    page_width: float  # In its ems.
    line_height: float  # In points.


_FONTS = (_Font(r"\footnotesize", 38.7, 12.0), _Font(r"\scriptsize", 42.1, 9.5))
_COLUMN_WIDTH = 24  # In ems. A wider table spans both columns of a paper that has two.
_SECTION_WIDTH = 34  # In ems. It leaves room for italics, which are wider.
_CAPTION_WIDTH = 30  # In ems.

# These heights are in points.
_PAGE_HEIGHT = 525
_CAPTION_LINE_HEIGHT = 14.5
_RULES_HEIGHT = 26  # A tabular's three rules, and the space around them.
_SECTION_GAP = 6

_MOST_ROW_LINES = 15  # A longer row may continue in the next float.
_MOST_WAITING_FLOATS = 16  # LaTeX stops with an error if too many wait for a page.


class _Row(NamedTuple):
    """Holds one row of a block as lines of LaTeX, each with a cell for each column."""

    section: str  # The heading that it stands under, or "".
    lines: list[list[str]]


class _Tabular(NamedTuple):
    """Holds the source of one `tabular`, and its height in points."""

    source: str
    height: float


def source(table: ReportTable, label: str) -> str:
    """Returns the table as a float, which is continued in further floats if it is too long.

    Args:
      table: The table.
      label: The name by which a paper refers to it, after "tab:".
    """
    caption, sections = _caption_and_sections(table)
    font, blocks = _font_and_blocks(table)
    caption_lines = math.ceil(latex_text.width(caption) / _CAPTION_WIDTH)
    height = _PAGE_HEIGHT - _CAPTION_LINE_HEIGHT * caption_lines
    tabulars = [tabular for block in blocks for tabular in _tabulars(block, sections, font, height)]
    widths = [block.width for block in blocks] + list(map(latex_text.width, set(sections)))
    environment = "table*" if max(widths) > _COLUMN_WIDTH else "table"

    lines = [r"% Needs \usepackage{booktabs}."]
    lines += [f"% {latex_text.tidy(note)}" for note in table.notes]
    for number, members in enumerate(_floats(tabulars, height)):
        if number and number % _MOST_WAITING_FLOATS == 0:
            lines.append(r"\clearpage")
        lines += [rf"\begin{{{environment}}}", r"\centering"]
        if number == 0:
            lines.append(rf"\caption{{{latex_text.escape_paragraph(caption)}}}")
            lines.append(rf"\label{{tab:{re.sub('[^A-Za-z0-9_.-]+', '-', label)}}}")
        else:  # It keeps the table's number, and has no entry in the list of tables.
            lines.append(r"\addtocounter{table}{-1}")
            lines.append(rf"\caption[]{{{latex_text.escape_paragraph(table.title)} (continued).}}")
        lines.append(rf"{font.command}\frenchspacing")
        lines += [tabular.source for tabular in members]
        lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def _caption_and_sections(table: ReportTable) -> tuple[str, list[str]]:
    """Returns the whole caption, and each row's section. A lone section is told in the caption."""
    sections = [
        latex_text.tidy(", ".join(row[column] for column in table.section_columns))
        for row in table.rows
    ]
    if len(set(sections)) != 1:
        return f"{table.title}. {table.caption}", sections
    facts = [
        f"{table.header[column]}: {table.rows[0][column]}." for column in table.section_columns
    ]
    return " ".join([f"{table.title}.", *facts, table.caption]), [""] * len(sections)


def _font_and_blocks(table: ReportTable) -> tuple[_Font, list[Block]]:
    """Returns the type and the blocks that take the fewest lines. The larger type wins a tie."""
    columns = latex_columns.columns_of(table)
    choices = [
        (font, blocks)
        for font in _FONTS
        for blocks in latex_columns.divisions(columns, font.page_width)
    ]
    return min(choices, key=lambda choice: sum(block.line_count for block in choice[1]))


def _tabulars(block: Block, sections: Sequence[str], font: _Font, height: float) -> list[_Tabular]:
    """Returns a block as tabulars of about equal height, none of which is taller than `height`."""
    header = _header_lines(block)
    rows = _rows(block, sections)
    header_height = _RULES_HEIGHT + font.line_height * len(header)
    whole_height = _rows_height(rows, font)
    part_count = math.ceil(whole_height / max(height - header_height, font.line_height))

    parts: list[list[_Row]] = [[]]
    for row in rows:
        has_its_share = _rows_height(parts[-1], font) >= whole_height / part_count
        would_overflow = header_height + _rows_height([*parts[-1], row], font) > height
        if parts[-1] and (has_its_share or would_overflow):
            parts.append([])
        parts[-1].append(row)
    return [
        _Tabular(_tabular_source(block, header, part), header_height + _rows_height(part, font))
        for part in parts
    ]


def _floats(tabulars: Sequence[_Tabular], height: float) -> list[list[_Tabular]]:
    """Returns the tabulars in order, with as many in each float as fit into `height`."""
    floats = [[tabulars[0]]]
    for tabular in tabulars[1:]:
        if sum(member.height for member in floats[-1]) + tabular.height > height:
            floats.append([])
        floats[-1].append(tabular)
    return floats


def _header_lines(block: Block) -> list[list[str]]:
    """Returns the lines of a block's headings, which all end on the last line."""
    headings = [column.heading for column in block.columns]
    upside_down = [lines[::-1] for lines in _wrapped(headings, block)]
    return _side_by_side(upside_down)[::-1]


def _rows(block: Block, sections: Sequence[str]) -> list[_Row]:
    """Returns a block's rows, with those of each section together."""
    rows_by_section: dict[str, list[_Row]] = {section: [] for section in sections}
    for number, section in enumerate(sections):
        cells = _wrapped([column.cells[number] for column in block.columns], block)
        for cell_lines, column in zip(cells, block.columns, strict=True):
            cell_lines[0] = _emphasized(cell_lines[0], column.emphases[number])
        lines = _side_by_side(cells)
        for start in range(0, len(lines), _MOST_ROW_LINES):
            rows_by_section[section].append(_Row(section, lines[start : start + _MOST_ROW_LINES]))
    return [row for rows in rows_by_section.values() for row in rows]


def _wrapped(texts: Sequence[str], block: Block) -> list[list[str]]:
    """Returns the text for each of a block's columns as escaped lines that fit the column."""
    return [
        list(map(latex_text.escape, latex_text.wrap(text, width)))
        for text, width in zip(texts, block.widths, strict=True)
    ]


def _side_by_side(cells: Sequence[Sequence[str]]) -> list[list[str]]:
    """Returns the lines of a row, given the lines of each of its cells."""
    return list(map(list, itertools.zip_longest(*cells, fillvalue="")))


def _emphasized(escaped: str, emphasis: Emphasis) -> str:
    """Returns a score with its mean in bold, and with its mark hanging to the right, as asked."""
    if emphasis.bold:
        mean, plus_minus, deviation = escaped.partition(latex_text.escape("±"))
        escaped = rf"\textbf{{{mean}}}{plus_minus}{deviation}"
    if emphasis.mark:
        escaped += rf"\rlap{{\textsuperscript{{{latex_text.escape(emphasis.mark)}}}}}"
    return escaped


def _rows_height(rows: Sequence[_Row], font: _Font) -> float:
    """Returns the height in points of these rows and the headings of their sections."""
    sections = {row.section for row in rows if row.section}
    line_count = sum(len(row.lines) for row in rows)
    line_count += sum(len(latex_text.wrap(section, _SECTION_WIDTH)) for section in sections)
    return font.line_height * line_count + _SECTION_GAP * len(sections)


def _tabular_source(block: Block, header: list[list[str]], rows: Sequence[_Row]) -> str:
    """Returns the `tabular` of these rows, under the header and the headings of their sections."""
    alignments = "".join("l" if column.is_label else "r" for column in block.columns)
    lines = [
        rf"\par\medskip\setlength{{\tabcolsep}}{{{math.floor(100 * block.padding) / 100}em}}",
        rf"\begin{{tabular}}{{@{{}}{alignments}}}",
        r"\toprule",
        *map(_line_source, header),
    ]
    for section, members in itertools.groupby(rows, key=lambda row: row.section):
        lines.append(r"\midrule")
        if section:
            for line in latex_text.wrap(section, _SECTION_WIDTH):
                italic = rf"\textit{{{latex_text.escape(line)}}}"
                lines.append(rf"\multicolumn{{{len(alignments)}}}{{@{{}}l}}{{{italic}}} \\")
        lines += [_line_source(line) for row in members for line in row.lines]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _line_source(cells: Sequence[str]) -> str:
    """Returns one line of a tabular."""
    return " & ".join(cells) + r" \\"
