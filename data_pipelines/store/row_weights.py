"""Reads and checks the training rows' weights, from `data.columns.weight` or `Row.weight`."""

import dataclasses
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.modalities import column_formats
from data_pipelines.settings import DataSettings
from data_pipelines.sources.rows import BadRows
from data_pipelines.store.entries import PlannedSplit


def with_weights(train: PlannedSplit, settings: DataSettings, bad_rows: BadRows) -> PlannedSplit:
    """Returns the training rows with each one's weight as a number, and reports the bad weights.

    Raises:
        UserError: If the column is empty, or a cell could be either of two numbers.
    """
    column = settings.columns.weight
    if all(tables.is_blank(entry.weight_cell) for entry in train.entries):
        if column and train.entries:
            raise UserError(
                f"data.columns.weight names {column!r}, which is empty in every row of "
                f"{train.description}."
            )
        return train
    cells = [(entry.where, entry.weight_cell) for entry in train.entries]
    weights = column_formats.read_amounts(column or "weight", cells, settings.decimal)
    kept = []
    for entry, weight in zip(train.entries, weights, strict=True):
        if problem := _problem_with(entry.weight_cell, weight):
            bad_rows.add(entry.where, f"{problem} (data.columns.weight)")
        else:
            kept.append(dataclasses.replace(entry, weight=weight))
    return dataclasses.replace(train, entries=kept)


def settle(splits: dict[str, PlannedSplit]) -> list[str]:
    """Leaves out the training rows of weight 0, and takes the weights off all held-out rows.

    It comes after the splits are drawn, so that runs with and without weights share a test set.

    Args:
        splits: The splits by name, which are changed in place.

    Returns:
        Notes for the user, if there are weights.

    Raises:
        UserError: If every training row has the weight 0.
    """
    train = splits["train"]
    if all(entry.weight is None for entry in train.entries):
        return []
    weights = [entry.weight for entry in train.entries if entry.weight]
    if not weights:
        raise UserError(
            f"{train.entries[0].where}: its weight is 0, as is that of every other training row, "
            "so nothing can be learned. Mend them, or set data.columns.weight to nothing."
        )
    for name, split in splits.items():
        if name == "train":
            entries = [entry for entry in split.entries if entry.weight]
        else:
            entries = [dataclasses.replace(entry, weight=None) for entry in split.entries]
        splits[name] = dataclasses.replace(split, entries=entries)
    note = f"Training weighs its rows from {min(weights):g} to {max(weights):g}"
    if left_out := len(train.entries) - len(weights):
        note += f", and leaves out {left_out:,} of weight 0"
    return [f"{note} (data.columns.weight). The scores count all rows alike."]


def _problem_with(cell: Any, weight: float | None) -> str:
    """Returns why a row's weight cannot be used, as a clause about the row, or "" if it can."""
    if tables.is_blank(cell):
        return "its weight is empty"
    if weight is None:
        return f"its weight {str(cell)[:40]!r} is not a number like 2.5"
    return f"its weight {str(cell)[:40]!r} is negative" if weight < 0 else ""
