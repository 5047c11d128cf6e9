"""Draws the splits that a source lacks from its training rows."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from data_pipelines.dataset import ContentKeys, Task, stack_keys
from data_pipelines.errors import UserError
from data_pipelines.settings import FOLDS_IGNORE_TIME, DataSettings
from data_pipelines.store import duplicates, equal_rows, folds, holdout, version_1
from data_pipelines.store.duplicates import Groups
from data_pipelines.store.entries import Entry, PlannedSplit

_GROUPS_FOR_EVERY_SPLIT = 3  # A class that is in so many groups of rows is put in every split.


def draw(
    splits: dict[str, PlannedSplit],
    names: Sequence[str],
    task: Task,
    settings: DataSettings,
    modalities: Sequence[str],
    rules_version: int,
    keeps_classes: bool,
) -> list[str]:
    """Moves a share of the training rows into each named split. Returns notes for the user.

    Args:
        splits: The splits that the source has. They are changed in place.
        names: The splits to draw, with test before val. With `data.folds`, test is one fold.
        task: Its classes are what a random draw is stratified by.
        settings: The shares and the seed.
        modalities: The names of the inputs.
        rules_version: The run's version of the rules, which says what rows stay together.
        keeps_classes: Whether a random draw leaves training at least one row of every class.

    Raises:
        UserError: If no rows can be spared.
    """
    entries = splits["train"].entries
    if rules_version == 1:
        return _draw_at_random(splits, names, None, task, settings, keeps_classes, False)
    keys = stack_keys([entry.keys for entry in entries], modalities, "question" in settings.slots)
    if rules_version >= 3:
        keys = equal_rows.add_keys(keys, [entry.cell_keys for entry in entries])
    is_by_time = any(entry.time is not None for entry in entries)
    # In order of time, keeping rows together means leaving some out. Rows that may be equal by
    # chance are not worth that, and true copies still share the key of an input.
    linking_keys = duplicates.of_inputs(keys) if is_by_time else keys
    row_groups = duplicates.groups(linking_keys, [_ties(entry) for entry in entries])
    notes = []
    if rules_version >= 3 and not any(entry.group for entry in entries):
        notes += _note_on_equal_rows(keys, row_groups)
    if settings.folds:
        if is_by_time:
            raise UserError(f"{FOLDS_IGNORE_TIME} Go without folds, or give the rows no time.")
        row_groups = row_groups[~_draw_fold(splits, row_groups, task, settings)]
        notes.append(f"The test split is {splits['test'].description} (data.folds, data.fold).")
        names = ["val"]
    if is_by_time:
        return notes + _draw_by_time(splits, names, row_groups, settings)
    shares_classes = keeps_classes and rules_version >= 3
    return notes + _draw_at_random(
        splits, names, row_groups, task, settings, keeps_classes, shares_classes
    )


def _ties(entry: Entry) -> list[str]:
    """Returns the names of a row's recordings, item and group.

    Rows that share one of these names must be in the same split.
    """
    ties = list(entry.recordings)
    if entry.item:
        ties.append(entry.item)
    if entry.group:
        ties.append(f"group {entry.group!r}")
    return ties


def _note_on_equal_rows(keys: ContentKeys, row_groups: Groups) -> list[str]:
    """Returns a note for the user if some equal rows may be put into different splits.

    They may if they are too common to be taken for copies, and nothing else, such as their image,
    puts them into one of the `row_groups`.
    """
    is_alone = np.bincount(row_groups)[row_groups] == 1
    count = np.count_nonzero((keys[equal_rows.WHOLE_ROW] == 0) & is_alone)
    if not count:
        return []
    return [
        f"{count:,} rows {equal_rows.TOO_COMMON}, as is natural where the inputs have few values, "
        "and may be in different splits. If they are copies, name their originals in a column, "
        "and set data.columns.group."
    ]


def _draw_fold(
    splits: dict[str, PlannedSplit], row_groups: Groups, task: Task, settings: DataSettings
) -> Bool[np.ndarray, "N"]:
    """Moves the fold `data.fold` of the training rows into the test split, and flags those rows."""
    train = splits["train"]
    group_count = len(np.unique(row_groups))
    if group_count < settings.folds:
        raise UserError(
            f"{train.description} has too few {_units(train.entries)} for {settings.folds} folds. "
            f"Rows that are equal or share a text or an image stay together, which leaves only "
            f"{group_count}. Choose fewer folds."
        )
    fold_of = folds.assign(
        [entry.id for entry in train.entries],
        _strata(train, task),
        row_groups,
        folds=settings.folds,
        seed=settings.split_seed,
    )
    held_out = fold_of == settings.fold
    description = (
        f"fold {settings.fold} of folds 0 to {settings.folds - 1} of {train.description}, "
        f"with seed {settings.split_seed}"
    )
    _move_rows(splits, "test", description, train.description, held_out, ~held_out)
    other_folds = f"the other folds of {train.description}"
    splits["train"] = dataclasses.replace(splits["train"], description=other_folds)
    return held_out


def _draw_at_random(
    splits: dict[str, PlannedSplit],
    names: Sequence[str],
    row_groups: Groups | None,
    task: Task,
    settings: DataSettings,
    keeps_classes: bool,
    shares_classes: bool,
) -> list[str]:
    """Draws each named split at random, stratified by class. Returns a note on each.

    `row_groups` says which training rows stay together, and is None under the first release's
    rules. `shares_classes` gives every split each class that has enough of those groups.
    """
    total = len(splits["train"].entries)
    origin = splits["train"].description
    shared_classes: set[str] = set()
    if shares_classes and row_groups is not None:
        shared_classes = _classes_for_every_split(_strata(splits["train"], task), row_groups)
    notes = []
    for number, name in enumerate(names, start=1):
        entries = splits["train"].entries
        ids = [entry.id for entry in entries]
        strata = _strata(splits["train"], task)
        share = getattr(settings, f"{name}_share")
        share_of_remaining = share * total / max(len(entries), 1)
        groups = version_1.groups(entries, share_of_remaining) if row_groups is None else row_groups
        held_out = holdout.stratified(
            ids,
            strata,
            groups,
            share=share_of_remaining,
            seed=settings.split_seed,
            split=name,
            keeps_classes=keeps_classes,
        )
        if shared_classes:
            held_out = holdout.with_every_class(
                held_out,
                ids,
                strata,
                groups,
                classes=shared_classes,
                later_splits=len(names) - number,
                seed=settings.split_seed,
            )
        if held_out.all() or not held_out.any():
            raise UserError(
                f"There is no {name} split, and {origin} has too few {_units(entries)} to spare "
                "any: training keeps every class, and rows that are equal or share a text or an "
                "image stay together. Add rows, or give the splits yourself."
            )
        if row_groups is not None:
            row_groups = row_groups[~held_out]
        description = f"{100 * share:g}% of {origin}, stratified, with seed {settings.split_seed}"
        _move_rows(splits, name, description, origin, held_out, ~held_out)
        start = f"The {name} split" if settings.folds else f"There is no {name} split, so it"
        notes.append(f"{start} is {description} (data.{name}_share).")
    return notes


def _draw_by_time(
    splits: dict[str, PlannedSplit],
    names: Sequence[str],
    row_groups: Groups,
    settings: DataSettings,
) -> list[str]:
    """Makes each named split of the latest training rows that are left. Returns notes on them."""
    total = len(splits["train"].entries)
    origin = splits["train"].description
    remaining_share = 1.0
    left_out = 0
    notes = []
    for name in names:
        entries = splits["train"].entries
        share = getattr(settings, f"{name}_share")
        times = np.array([entry.time for entry in entries])
        held_out, remains = holdout.latest(
            [entry.id for entry in entries],
            times,
            row_groups,
            share=share / remaining_share,
            seed=settings.split_seed,
        )
        if not held_out.any():
            few = "different times" if times.min() == times.max() else _units(entries)
            raise UserError(
                f"There is no {name} split, and {origin} has too few {few} to draw one in order "
                "of time (data.columns.time). Add rows, or give the splits yourself."
            )
        left_out += int(np.count_nonzero(~held_out & ~remains))
        remaining_share -= share
        row_groups = row_groups[remains]
        description = f"{100 * share:g}% of {origin}, in order of time"
        _move_rows(splits, name, description, origin, held_out, remains)
        drawn = sorted(splits[name].entries, key=lambda entry: entry.time or 0)
        notes.append(
            f"There is no {name} split, so it is the {len(drawn):,} rows of {origin} from "
            f"{drawn[0].time_cell} to {drawn[-1].time_cell} (data.columns.time, data.{name}_share)."
        )
    if left_out:
        notes.append(
            f"{left_out:,} of {total:,} rows are left out, so that the splits are in order of time "
            "and still share no group, recording or duplicate."
        )
    return notes


def _move_rows(
    splits: dict[str, PlannedSplit],
    name: str,
    description: str,
    origin: str,
    held_out: Bool[np.ndarray, "N"],
    remains: Bool[np.ndarray, "N"],
) -> None:
    """Adds the split `name` to `splits`, and takes its rows out of the training split.

    Args:
        splits: The splits by name, which are changed in place.
        name: The new split's name.
        description: Where its rows come from, in words.
        origin: Where the training rows came from, in words.
        held_out: Flags the training rows that go to the new split.
        remains: Flags those that stay. A row with neither flag is left out of both.
    """
    train = splits["train"]
    taken = list(itertools.compress(train.entries, held_out))
    kept = list(itertools.compress(train.entries, remains))
    splits[name] = PlannedSplit(description, train.part, taken, drawn=True)
    splits["train"] = PlannedSplit(f"the rest of {origin}", train.part, kept)


def _strata(split: PlannedSplit, task: Task) -> list[tuple[str, ...]]:
    """Returns each row's classes, by which a random split is stratified.

    A regression's rows, and rows whose answer is not a class, get none and so form one stratum.
    """
    classes = frozenset(() if task.kind == "regression" else task.classes)
    return [
        tuple(label for label in entry.labels or () if label in classes) for entry in split.entries
    ]


def _classes_for_every_split(strata: Sequence[tuple[str, ...]], row_groups: Groups) -> set[str]:
    """Returns the classes that occur in enough groups of rows to be put into every split."""
    groups_with = collections.defaultdict(set)
    for labels, group in zip(strata, row_groups.tolist(), strict=True):
        for label in labels:
            groups_with[label].add(group)
    return {
        label for label, groups in groups_with.items() if len(groups) >= _GROUPS_FOR_EVERY_SPLIT
    }


def _units(entries: Sequence[Entry]) -> str:
    """Returns the words, such as "rows", for what there are too few of if no split can be drawn."""
    if any(entry.group for entry in entries):
        return "groups (data.columns.group)"
    return "separate recordings" if any(entry.recordings for entry in entries) else "rows"
