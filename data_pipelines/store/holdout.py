"""Takes a seeded, stratified share of the training rows for validation or test."""

import collections
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from data_pipelines import seeding
from data_pipelines.store.duplicates import Groups


def choose(
    ids: Sequence[str],
    labels: Sequence[tuple[str, ...]],
    together: Groups,
    *,
    share: float,
    seed: int,
    split: str,
    keeps_classes: bool = True,
) -> Bool[np.ndarray, "N"]:
    """Returns which rows to hold out: `share` of each class.

    A group of rows goes to one side as a whole. A row with several labels counts under its rarest.
    `keeps_classes` never takes a class's last rows.
    """
    lots = seeding.draw(seeding.keys_of(ids), "holdout", seed, split)
    groups: dict[int, list[int]] = collections.defaultdict(list)
    for row in np.argsort(lots).tolist():
        groups[together[row]].append(row)

    kept_classes: set[str] = set()
    kept_groups = set()
    for key, rows in groups.items() if keeps_classes else ():
        if new := {label for row in rows for label in labels[row]} - kept_classes:
            kept_classes |= new
            kept_groups.add(key)

    counts = collections.Counter(label for row_labels in labels for label in row_labels)

    def stratum(key: int) -> tuple[int, str]:
        return min(((counts[label], label) for label in labels[groups[key][0]]), default=(0, ""))

    held_out = np.zeros(len(ids), bool)
    owed = 0.0  # Carried from class to class, so that the total is right even if all are small.
    for key in sorted(groups, key=stratum):
        owed += share * len(groups[key])
        if owed >= len(groups[key]) / 2 and key not in kept_groups:
            held_out[groups[key]] = True
            owed -= len(groups[key])
    spare = [rows for key, rows in groups.items() if key not in kept_groups]
    if spare and not held_out.any():
        held_out[min(spare, key=len)] = True
    return held_out
