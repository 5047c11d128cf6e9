"""From a table's records to rows: which column is which, and what each cell means."""

import ast
import dataclasses
import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources.rows import MAX_NAME_CHARACTERS, Row

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_OTHER_NAMES = {"image": ["img"], "label": ["labels"]}
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_PROSE = re.compile(r"[^\W\d][,.:;!?]? [^\W\d]|[^\x00-\x7f]{5}")  # Some scripts have no spaces.
_SAMPLED_ROWS = 100


class BadCell(ValueError):
    """Makes its row a bad one."""


@dataclasses.dataclass(frozen=True)
class RowTable:
    table: tables.Table
    columns: Mapping[str, str]  # From a field of `Columns` to the table's column, if it has one.
    label_separator: str
    extend: Callable[[Row, Mapping[str, Any]], Row] | None = None  # Reads the other cells.

    def rows(self, id_prefix: str = "", split: str | None = None) -> Iterator[Row]:
        """Rows without an id are numbered from 1. `split` selects by the split column."""
        folder = os.fspath(self.table.path.parent)
        for number, record in enumerate(self.table.records(), start=1):
            cells = {role: record.cells.get(column) for role, column in self.columns.items()}
            row = Row(record.where, f"{id_prefix}{number}", problem=record.problem)
            found = "train"  # Where a row of no known split is reported.
            try:
                if not row.problem:
                    if split and "split" in cells:
                        found = _split(cells["split"])
                    row = dataclasses.replace(row, id=name_in(cells.get("id"), "id") or row.id)
                    row = dataclasses.replace(
                        row,
                        text=text_in(cells.get("text"), "text") or None,
                        image=_image(cells.get("image"), folder),
                        labels=_labels(cells.get("label"), self.label_separator),
                    )
                    if self.extend and split in (None, found):
                        row = self.extend(row, record.cells)
            except BadCell as error:
                row = dataclasses.replace(row, problem=str(error))
            if split in (None, found):
                yield row


def open_rows(path: epath.Path, settings: DataSettings, labelled: bool = True) -> RowTable:
    """Matches a table's columns to the configured names or, failing that, the usual ones."""
    names = {
        role: [tables.column_key(name) for name in (chosen, role, *_OTHER_NAMES.get(role, []))]
        for role, chosen in dataclasses.asdict(settings.columns).items()
        if chosen
    }
    table = tables.open_table(path, set().union(*names.values()), settings.encoding)
    columns: dict[str, str] = {}
    # The configured names first, so that a column called "label" can be set as the text.
    for attempt in range(3):
        for role, keys in names.items():
            key = keys[attempt] if attempt < len(keys) else None
            is_free = attempt == 0 or key not in columns.values()
            if key and key in table.columns and is_free:
                columns.setdefault(role, key)
    for key in columns.values():
        if table.columns.count(key) > 1:
            raise UserError(f"{path} has two columns called {key!r}. Rename or remove one.")
    _refuse_overlooked_columns(table, columns, names)
    if not (settings.template or "image" in columns or "text" in columns):
        raise UserError(f"{_lacks(table, 'text')} It needs a text or an image column.")
    if not labelled:
        columns.pop("label", None)
    return RowTable(table, columns, settings.label_separator)


def require(opened: RowTable, settings: DataSettings, roles: Collection[str]) -> None:
    """Insists on the given columns, and on those that the config has renamed."""
    for role, name in dataclasses.asdict(settings.columns).items():
        renamed = name not in ("", getattr(Columns(), role))
        found = opened.columns.get(role)
        if (role in roles and not found) or (renamed and found != tables.column_key(name)):
            raise UserError(
                f"{_lacks(opened.table, name or role)} Name the right one in data.columns.{role}."
            )


def _lacks(table: tables.Table, name: str) -> str:
    return f"{table.path} has no column {name!r}, only {', '.join(filter(None, table.columns))}."


def _refuse_overlooked_columns(
    table: tables.Table, columns: Mapping[str, str], names: Mapping[str, list[str]]
) -> None:
    """A table may lack a modality, but not because its column goes by another name."""
    absent = [role for role in ("image", "text") if role in names and role not in columns]
    unused = [key for key in table.columns if key not in columns.values()]
    for record in itertools.islice(table.records(), _SAMPLED_ROWS if absent and unused else 0):
        for key in unused:
            if (role := _looks_like(key, record.cells.get(key))) in absent:
                raise UserError(
                    f"{_lacks(table, names[role][0])} If {key!r} holds the {role}s, rename it or "
                    f"set data.columns.{role}={key}. If there are none, add an empty column."
                )


def _looks_like(column: str, cell: Any) -> str | None:
    if isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell):
        return "image"
    if isinstance(cell, str) and cell.strip().lower().endswith(_IMAGE_SUFFIXES):
        return "image"
    if isinstance(cell, str) and _PROSE.search(cell):
        return "text"
    return next((role for role in ("image", "text") if role in column and cell), None)


def text_in(cell: Any, role: str) -> str:
    if tables.is_blank(cell):
        return ""
    if isinstance(cell, list | dict | bytes):
        raise BadCell(f"its {role} is a {type(cell).__name__} value, not text")
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float) and cell.is_integer():  # As pandas saves integers beside a gap.
        return str(int(cell))
    return str(cell).encode(errors="replace").decode()


def name_in(cell: Any, role: str) -> str:
    name = text_in(cell, role).strip()
    if len(name) > MAX_NAME_CHARACTERS:
        raise BadCell(f"its {role} is longer than the limit of {MAX_NAME_CHARACTERS} characters")
    return name


def _split(cell: Any) -> str:
    name = name_in(cell, "split")
    if name.casefold() not in SPLIT_NAMES:
        raise BadCell(f"its split is {name!r}, not train, val or test")
    return SPLIT_NAMES[name.casefold()]


def _image(cell: Any, folder: str) -> str | bytes | None:
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:  # From Hugging Face datasets.
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    path = text_in(cell, "image").strip().replace("\\", "/")
    if not path:
        return None
    if not files.is_local(path):
        if not path.startswith("gs://"):
            raise BadCell(f"its image {path[:200]} is a web address; download it and give its path")
        return path
    joined = posixpath.join(folder, path)
    if files.is_local(joined):
        return joined
    protocol, _, rest = joined.partition("://")  # A bucket gives "." and ".." no meaning.
    return f"{protocol}://{posixpath.normpath(rest)}"


def _labels(cell: Any, separator: str) -> tuple[str, ...] | None:
    if tables.is_blank(cell):
        return None
    if isinstance(cell, str) and re.match(r"""\s*\[(['"\]]|[\d\s,.]+\]\s*$)""", cell):
        cell = _parse_list(cell)
    parts = cell if isinstance(cell, list) else text_in(cell, "label").split(separator)
    names = [" ".join(unicodedata.normalize("NFC", name_in(x, "label")).split()) for x in parts]
    if len(set(names)) < len(names) and set(names) <= {"0", "1", "0.0", "1.0"}:
        raise BadCell("its labels are a 0 or 1 for each class; give the names of those that apply")
    return tuple(dict.fromkeys(filter(None, names)))


def _parse_list(cell: str) -> list[Any]:
    """Reads a list as pandas writes it into a CSV file."""
    if not re.search("['\"]", cell):  # Numbers, which NumPy separates by spaces alone.
        return re.findall(r"[\d.]+", cell)
    try:
        # Python would join NumPy's ['a' 'b'] into one string.
        return list(ast.literal_eval(cell.strip().replace("' '", "', '").replace("'\n '", "', '")))
    except (ValueError, SyntaxError, RecursionError, TypeError):
        raise BadCell(f"its label {cell[:100]!r} starts like a list but is not one") from None
