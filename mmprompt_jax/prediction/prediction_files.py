"""Writes predictions and explanations as CSV, JSON Lines or Parquet, and recognises such files."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from data_pipelines.formats import files, spreadsheet, tables
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.predictions import Explanations, Predictions

Answers = Predictions | Explanations
Chunk = tuple[Sequence[str], Answers]  # The ids of some rows, and the answers for them.

SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")  # A name without a suffix gets CSV.
_FIRST_COLUMNS = ["id", "case", "prediction"]
_LABEL_COLUMNS = ("prediction", "set", "explained")
_LONGEST_LINE = 2**24  # In bytes.


def write(
    output: str, description: ModelDescription, columns: Sequence[str], chunks: Iterable[Chunk]
) -> None:
    """Streams predictions or explanations to a file, in the format that its suffix names.

    The file appears only once it is whole. A skipped row has only its id, its case and its notes.

    Args:
        output: The path of the file.
        description: The model.
        columns: The keys of each chunk's `to_dict`, which follow the id.
        chunks: The rows, some at a time.
    """
    header = ["id", *columns]
    suffix = files.resolve(output).suffix.lower()
    if suffix == ".parquet":
        _write_parquet(output, header, description, chunks)
        return
    records = (record for chunk in chunks for record in _records_of(chunk, description))
    if suffix in (".jsonl", ".ndjson"):
        with spreadsheet.replacing(output) as draft, draft.open("w", encoding="utf-8") as file:
            for record in records:
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
    else:
        spreadsheet.write_csv(output, header, (_csv_row(record, description) for record in records))


def as_written(label: Any, description: ModelDescription) -> Any:
    """Returns a prediction as a CSV file has it, with each class spelt as training spelt it."""
    if label is None:
        return ""
    if description.task.kind == "regression":
        return _rounded(label)
    labels = label if isinstance(label, list) else [label]
    return description.data.label_separator.join(
        map(description.class_of_label.__getitem__, labels)
    )


def holds_predictions(file: IO[bytes]) -> bool:
    """Returns whether an open file is one that `write` wrote, going by its first columns."""
    first_line = file.readline(_LONGEST_LINE)
    if first_line.startswith(b"PAR1"):
        pa = tables.import_arrow("Replacing a Parquet file")
        try:
            columns = pa.parquet.read_schema(file).names
        except (pa.ArrowException, OSError):
            return False
    elif first_line.startswith(b'{"id"'):
        try:
            columns = list(json.loads(first_line))
        except (ValueError, RecursionError):
            return False
    else:
        return first_line.startswith(",".join(_FIRST_COLUMNS).encode())
    return columns[: len(_FIRST_COLUMNS)] == _FIRST_COLUMNS and columns[-1] == "notes"


def _write_parquet(
    output: str, header: Sequence[str], description: ModelDescription, chunks: Iterable[Chunk]
) -> None:
    """Writes each chunk as a row group. The types are stated, since a chunk may be all skipped."""
    pa = tables.import_arrow(f"Writing {output}")
    is_regression = description.task.kind == "regression"
    label_type = pa.float64() if is_regression else pa.infer_type(list(description.labels.values()))
    types = dict.fromkeys(["id", "case", "collect", "notes"], pa.string())
    types |= {"prediction": label_type, "explained": label_type, "set": pa.list_(label_type)}
    if description.task.kind == "multi_label":
        types["prediction"] = pa.list_(label_type)
    schema = pa.schema([(name, types.get(name, pa.float64())) for name in header])
    with spreadsheet.replacing(output) as draft, pa.parquet.ParquetWriter(draft, schema) as writer:
        for chunk in chunks:
            writer.write_table(pa.Table.from_pylist(_records_of(chunk, description), schema))


def _records_of(chunk: Chunk, description: ModelDescription) -> list[dict[str, Any]]:
    """Returns each row's values by column, with its numbers rounded."""
    ids, answers = chunk
    columns: dict[str, Any] = {"id": ids} | answers.to_dict()
    for name, values in columns.items():
        if isinstance(values, np.ndarray):
            columns[name] = [_rounded(number) for number in values.tolist()]
    if description.task.kind == "regression":
        labels = columns["prediction"]
        columns["prediction"] = [None if label is None else _rounded(label) for label in labels]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _csv_row(record: Mapping[str, Any], description: ModelDescription) -> list[Any]:
    """Returns the cells of a row, with its labels as text."""
    return [
        as_written(value, description) if name in _LABEL_COLUMNS else value
        for name, value in record.items()
    ]


def _rounded(number: float) -> float | None:
    """Returns a number with the seven digits that float32 can vouch for, or None for no number."""
    return float(f"{number:.7g}") if math.isfinite(number) else None
