"""Divides all of a source's labelled rows into folds, for cross-validation (`data.folds`)."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from data_pipelines import seeding
from data_pipelines.dataset import Row
from data_pipelines.sources.rows import OpenedSource
from data_pipelines.store.duplicates import Groups

_ANY_CLASS = ""  # Every row also counts under this name, which no class has, to even out the sizes.


def pooled(source: OpenedSource) -> OpenedSource:
    """Returns a source whose only split, "train", has the rows of all the splits with labels.

    An id that an earlier split has used gets its own split's name in front, as in "test:7".
    """
    parts = ["train"]
    for part in source.splits:
        if part != "train" and any(row.labels is not None for row in source.rows(part)):
            parts.append(part)

    def rows(_: str) -> Iterator[Row]:
        first_part_with: dict[str, str] = {}  # By id.
        for part in parts:
            for row in source.rows(part):
                is_taken = first_part_with.setdefault(row.id, part) != part
                yield row.replace(id=f"{part}:{row.id}") if is_taken else row

    description = " and ".join(dict.fromkeys(source.splits[part] for part in parts))
    return dataclasses.replace(source, splits={"train": description}, read=rows)


def assign(
    ids: Sequence[str],
    labels: Sequence[tuple[str, ...]],
    row_groups: Groups,
    *,
    folds: int,
    seed: int,
) -> Int[np.ndarray, "N"]:
    """Returns the fold of each row, such that the folds are alike in their sizes and classes.

    Each group goes to the fold that so far has the least share of its classes. Large groups and
    rare classes are placed first, since the others can make up for them.

    Args:
        ids: The id of each row. The result depends on these, and not on the order of the rows.
        labels: The classes of each row.
        row_groups: The group of each row. A group goes to one fold as a whole.
        folds: The number of folds. None is empty if there are at least as many groups.
        seed: The seed of the shuffle.
    """
    random_numbers = seeding.draw(seeding.keys_of(ids), "folds", seed)
    rows_of: dict[int, list[int]] = collections.defaultdict(list)  # By group, in a random order.
    for row in np.argsort(random_numbers).tolist():
        rows_of[row_groups[row]].append(row)

    def count_classes(rows: Sequence[int]) -> collections.Counter[str]:
        return collections.Counter(label for row in rows for label in (_ANY_CLASS, *labels[row]))

    totals = count_classes(range(len(ids)))

    def priority(rows: list[int]) -> tuple[int, tuple[int, str]]:
        rarest_class = min((totals[label], label) for label in count_classes(rows))
        return -len(rows), rarest_class

    fold_of = np.zeros(len(ids), int)
    shares = {label: np.zeros(folds) for label in totals}  # How much of a class each fold has.
    for rows in sorted(rows_of.values(), key=priority):
        counts = count_classes(rows)
        crowding = sum(count * shares[label] for label, count in counts.items())
        fold = np.argmin(crowding)
        fold_of[rows] = fold
        for label, count in counts.items():
            shares[label][fold] += count / totals[label]
    return fold_of
