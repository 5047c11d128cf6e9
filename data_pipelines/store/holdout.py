"""Takes a seeded, stratified share of the training rows for validation or test."""

import collections
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Bool
from scipy.cluster.hierarchy import DisjointSet

from data_pipelines import seeding


def choose(
    ids: Sequence[str],
    labels: Sequence[tuple[str, ...]],
    twins: Sequence[bytes],
    *,
    recordings: Sequence[tuple[str, ...]],
    share: float,
    seed: int,
    split: str,
) -> Bool[np.ndarray, "N"]:
    """Returns which rows to hold out: `share` of each class, but never a class's last rows.

    Rows stay together if they have equal `twins` values, such as those of one picture, or share a
    recording, as the model would otherwise be scored on what it was trained on. A row with several
    labels counts under its rarest.
    """
    lots = seeding.draw(seeding.keys_of(ids), "holdout", seed, split)
    sizes, linked = collections.Counter(twins), _linked(recordings)
    groups: dict[Hashable, list[int]] = collections.defaultdict(list)
    for row in np.argsort(lots).tolist():
        if recordings[row]:
            groups[linked[recordings[row][0]]].append(row)
        # A picture shared by more rows than are wanted in all is a placeholder, not a twin.
        elif sizes[twins[row]] > max(share * len(ids), 2):
            groups[row].append(row)
        else:
            groups[twins[row]].append(row)

    kept_classes: set[str] = set()
    kept_groups = set()
    for key, rows in groups.items():
        if new := {label for row in rows for label in labels[row]} - kept_classes:
            kept_classes |= new
            kept_groups.add(key)

    counts = collections.Counter(label for row_labels in labels for label in row_labels)

    def stratum(key: Hashable) -> tuple[int, str]:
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


def _linked(recordings: Sequence[tuple[str, ...]]) -> DisjointSet:
    """Joins the recordings that any row has together."""
    linked = DisjointSet(name for names in recordings for name in names)
    for names in recordings:
        for name in names[1:]:
            linked.merge(names[0], name)
    return linked
