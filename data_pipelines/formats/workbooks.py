"""Reads a workbook's sheets, and marks the cells that only look empty."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import python_calamine
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files

Sheet = list[list[Any]]


class NoValue(str):
    """An error such as #REF!, or a formula that no spreadsheet program has computed yet."""

    @property
    def cause(self) -> str:
        if self.startswith("="):
            return "a formula without a stored value; open the file in a spreadsheet and save it"
        return f"the error {self}; mend it, or list it in data.missing_markers"


def read(path: epath.Path) -> dict[str, Sheet]:
    try:
        with files.reading(path), path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
            sheets = {name: _cells(book, name) for name in book.sheet_names}
            for name, row, column in _uncomputed(file):
                rows = sheets[name]
                rows += [[] for _ in range(row + 1 - len(rows))]
                rows[row] += [""] * (column + 1 - len(rows[row]))
                rows[row][column] = NoValue("=")
    except (python_calamine.CalamineError, ElementTree.ParseError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged, locked or no workbook: {error}.") from None
    return sheets


def _cells(book: python_calamine.CalamineWorkbook, name: str) -> Sheet:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    return [
        [NoValue(x.value) if isinstance(x, python_calamine.CellError) else x for x in row]
        for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
    ]


def _uncomputed(file: IO[bytes]) -> Iterator[tuple[str, int, int]]:
    """Yields the sheet, row and column of each such formula, which calamine reads as empty."""
    if not zipfile.is_zipfile(file):
        return
    archive = zipfile.ZipFile(file)
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= set(archive.namelist()):
        return
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {x.get("Id"): re.sub("^/?(xl/)?", "xl/", x.get("Target", "")) for x in links}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        link = next((x for key, x in sheet.items() if key.endswith("}id")), None)
        if (part := targets.get(link, "")) not in archive.namelist():
            continue
        for _, cell in ElementTree.iterparse(archive.open(part)):
            is_bare = cell.find("{*}f") is not None and not cell.findtext("{*}v")
            place = is_bare and re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))
            if place and cell.get("t") != "str":  # That type has computed an empty text.
                column = sum((ord(x) - ord("@")) * 26**n for n, x in enumerate(place[1][::-1]))
                yield sheet.get("name", ""), int(place[2]) - 1, column - 1
            if cell.tag.endswith("}row"):
                cell.clear()
