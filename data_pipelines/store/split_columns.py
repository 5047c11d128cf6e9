"""Reads and checks the rows' groups and times, from `data.columns.group` and `.time`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.modalities import column_formats
from data_pipelines.settings import DataSettings
from data_pipelines.sources.rows import BadRows
from data_pipelines.store.entries import PlannedSplit

_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0+)?")


def group_name(value: Any) -> str:
    """Returns one spelling of a group, or "" for none.

    Case and spacing do not count, and 7, 007 and 7.0 are one group, since files that were saved by
    different programs differ so. Joining two groups by mistake never flatters a score.
    """
    if tables.is_blank(value):
        return ""
    name = " ".join(str(value).casefold().split())
    number = _WHOLE_NUMBER.fullmatch(name)
    return number[1] if number else name


def check_groups(splits: Mapping[str, PlannedSplit], settings: DataSettings) -> list[str]:
    """Returns notes on the rows' groups, if they have any.

    Raises:
        UserError: If `data.columns.group` names a column that is empty.
    """
    column = settings.columns.group
    groups = [entry.group for split in splits.values() for entry in split.entries]
    if not any(groups):
        if column and groups:
            raise UserError(f"data.columns.group names {column!r}, which is empty in every row.")
        return []
    note = f"The rows are in {len(set(groups) - {''}):,} groups"
    if ungrouped := groups.count(""):
        note += f", apart from {ungrouped:,} that have none and so may go to any split"
    notes = [f"{note} (data.columns.group)."]
    for modality in settings.modalities:
        if column and tables.column_key(column) in map(tables.column_key, modality.columns):
            notes.append(
                f"{column!r} names the groups and is also in the input {modality.name}, so the "
                "scores are for values of it that training never saw."
            )
    return notes


def with_times(
    splits: Mapping[str, PlannedSplit], settings: DataSettings, bad_rows: BadRows
) -> dict[str, PlannedSplit]:
    """Returns the splits with each row's time as a number, and reports the rows that have none.

    The format is decided once, for the rows of all splits. A row without a label needs no time,
    since it is neither trained on nor scored.

    Raises:
        UserError: If no cell is a time, or the dates may have the day or the month first.
    """
    entries = [entry for split in splits.values() for entry in split.entries]
    column = settings.columns.time
    if not entries or (not column and all(tables.is_blank(entry.time_cell) for entry in entries)):
        return dict(splits)
    cells = [(entry.where, entry.time_cell) for entry in entries]
    times = column_formats.read_times(column or "time", cells, settings.decimal)
    if all(time is None for time in times):
        raise UserError(
            f"data.columns.time names {column!r}, which holds neither dates nor numbers. "
            f"{entries[0].where}: {_problem_with(entries[0].time_cell)}."
        )

    times_in_order = iter(times)
    timed = {}
    for name, split in splits.items():
        kept = []
        for entry in split.entries:
            time = next(times_in_order)
            if time is None and entry.labels is not None:
                bad_rows.add(entry.where, f"{_problem_with(entry.time_cell)} (data.columns.time)")
            else:
                kept.append(dataclasses.replace(entry, time=time))
        timed[name] = dataclasses.replace(split, entries=kept)
    return timed


def _problem_with(time_cell: Any) -> str:
    """Returns why a row has no time, as a clause about the row."""
    if tables.is_blank(time_cell):
        return "its time is empty"
    return f"its time {str(time_cell)[:40]!r} is not a date or a number like the others"
