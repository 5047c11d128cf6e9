"""The Arrow files that the authors' converters write, such as mmimdb_dev.arrow."""

from collections.abc import Callable, Iterator, Sequence

from etils import epath

from data_pipelines.dataset import Row, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.sources.rows import SPLITS, Opened


def stem(dataset_name: str, split: str) -> str:
    """Returns the authors' name for a split, which their missing tables share."""
    prefix = "hatememes" if dataset_name == "hateful_memes" else dataset_name
    return f"{prefix}_{'dev' if split == 'val' and prefix != 'food101' else split}"


def marker(dataset_name: str) -> str:
    return f"{stem(dataset_name, 'train')}.arrow"


def paths(root: epath.Path, dataset_name: str) -> dict[str, epath.Path]:
    found = {split: root / f"{stem(dataset_name, split)}.arrow" for split in SPLITS}
    for path in found.values():
        if not path.exists():
            raise UserError(f"{root} has the authors' Arrow files, but not {path.name}.")
    return found


def records(path: epath.Path, columns: Sequence[str]) -> Iterator[tables.Record]:
    for record in tables.columnar_records(path, columns):
        for column in columns:
            if tables.column_key(column) not in record.cells:
                raise UserError(f"{path} has no column {column!r}, unlike the authors' files.")
        yield record


def row_of(record: tables.Record, name: str, label: str) -> Row:
    """The authors wrap each text in a list of one."""
    text = record.cells["text"]
    text = next(iter(text), None) if isinstance(text, list) else text
    labels = None if record.cells["label"] is None else (label,)
    return Row(name, {"text": text, "image": record.cells["image"]}, labels, where=record.where)


def source(
    found: dict[str, epath.Path], task: Task, rows: Callable[[epath.Path], Iterator[Row]]
) -> Opened:
    names = {split: path.name for split, path in found.items()}
    return Opened(names, lambda split: rows(found[split]), list(found.values()), task)
