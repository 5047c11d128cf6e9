"""A source that the user has written, whose rows are checked like a table's."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from data_pipelines.dataset import Row
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats.cells import BadCell, name_in
from data_pipelines.settings import DataSettings, OwnData
from data_pipelines.sources import extras, table_rows
from data_pipelines.sources.rows import SPLITS, Opened, Source


def source(settings: DataSettings) -> Opened:
    """Nothing tells when its rows change, so it names no files, and is read every time."""
    name = settings.name
    if not (isinstance(settings, OwnData) and isinstance(own := settings.source, Source)):
        raise UserError(
            f"data.name={name} must be a mmprompt_jax.Source that the config names with "
            "mmprompt_jax.use. For a stored run, give --trust-code."
        )
    known = [x.name for x in settings.modalities]
    first = next(iter(own.rows("train")), None) if "choice" in settings.slots else None
    choices = len(getattr(first, "choices", ()))

    def checked(row: Any, where: str) -> Row:
        if not isinstance(row, Row):
            raise UserError(f"{where} is a {type(row).__name__}, not a mmprompt_jax.Row.")
        for key in row.inputs.keys() - known:
            raise UserError(f"{where} has the unknown input {key!r}. {suggest(key, known)}")
        row = row.replace(where=row.where or where, item=str(row.item))
        given = list(row.labels) if isinstance(row.labels, tuple | set | np.ndarray) else row.labels
        try:
            if len(row.choices) != choices:
                raise BadCell(f"it has {len(row.choices)} candidates, not {choices}")
            labels = table_rows.labels_in(given, settings.label_separator)
            row = row.replace(id=name_in(row.id, "id"), labels=labels)
            return extras.with_choices(row, row.choices)
        except BadCell as error:
            return row.replace(problem=str(error))

    def rows(split: str) -> Iterator[Row]:
        for number, row in enumerate(own.rows(split) or (), start=1):
            yield checked(row, f"{name}, {split} row {number}")

    task = extras.choice_task(choices) if choices else None
    splits = {split: f"{split} of {name}" for split in SPLITS}
    return Opened(splits, rows, (), task, key=settings.source_key)
