"""Finds rows that are duplicates of each other, so that a drawn split can keep them together.

A model must not be scored on a row whose text or image it has trained on. But some content is in
many unrelated rows, such as a stock phrase or a placeholder image, and makes no duplicates.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt64

from data_pipelines.dataset import ContentKeys
from data_pipelines.store.equal_rows import WHOLE_ROW

Groups = Int[np.ndarray, "N"]  # A number for each row, equal for the rows that belong together.


def groups(keys: ContentKeys, ties: Sequence[Sequence[str]]) -> Groups:
    """Returns a group number for each row, such that related rows have the same.

    Two rows are related if they share content or one of their `ties`, directly or through other
    rows.

    Args:
        keys: For each modality, and perhaps for the `WHOLE_ROW`, a number for each row that is
            equal for equal content.
        ties: For each row, the names of what else it may share, such as a video or an item.
    """
    rows = np.repeat(np.arange(len(ties)), [len(names) for names in ties])
    names = np.array([name for names in ties for name in names])
    by_ties = _merge_groups(np.arange(len(ties)), rows, names)
    if WHOLE_ROW in keys:
        by_ties = linked_by([by_ties + 1, keys[WHOLE_ROW]])
    by_content, _ = _merge_by_content(of_inputs(keys), by_ties)
    return by_content


def linked_by(columns: Sequence[Int[np.ndarray, "N"] | UInt64[np.ndarray, "N"]]) -> Groups:
    """Returns a group number for each row, such that rows with an equal key have the same.

    Rows are linked by an equal key in any one column, and also through other rows. The key 0 links
    nothing.
    """
    row_groups = np.arange(len(columns[0]))
    for keys in columns:
        rows = np.flatnonzero(keys)
        row_groups = _merge_groups(row_groups, rows, keys[rows])
    return row_groups


def shared(training: ContentKeys, keys: ContentKeys) -> dict[str, Bool[np.ndarray, "N"]]:
    """Flags, for each modality, the rows of `keys` that duplicate a training row."""
    row_count = len(next(iter(training.values())))
    _, distinctive_keys = _merge_by_content(of_inputs(training), np.arange(row_count))
    return {name: np.isin(column, distinctive_keys) for name, column in of_inputs(keys).items()}


def copied(training: ContentKeys, keys: ContentKeys) -> Bool[np.ndarray, "N"]:
    """Flags the rows of `keys` that are whole copies of a training row.

    It flags none for data from before version 3 of the rules, which has no keys of whole rows.
    """
    if WHOLE_ROW not in training or WHOLE_ROW not in keys:
        return np.zeros(len(next(iter(keys.values()))), bool)
    return np.isin(keys[WHOLE_ROW], training[WHOLE_ROW]) & (keys[WHOLE_ROW] != 0)


def seen(training: ContentKeys, keys: ContentKeys) -> Bool[np.ndarray, "N"]:
    """Flags the rows of `keys` that have a duplicate, in any modality, among the training rows."""
    return np.logical_or.reduce([copied(training, keys), *shared(training, keys).values()])


def of_inputs(keys: ContentKeys) -> ContentKeys:
    """Returns the keys of the single inputs, without those of the `WHOLE_ROW`."""
    return {name: column for name, column in keys.items() if name != WHOLE_ROW}


def _merge_by_content(
    keys: ContentKeys, row_groups: Groups
) -> tuple[Groups, Shaped[np.ndarray, "n"]]:
    """Merges the groups of rows that share content which is not too common.

    Content is the same under any input, as when one row's front photo is another's back.

    Returns:
        The merged groups, and the keys that counted: all but stock phrases and placeholders.
    """
    row_count = len(row_groups)
    # A tenth of the rows is a large part of them. In a small table, so is a quarter.
    large_part = max(row_count // 10, min(row_count // 4, 5), 2)
    counted_rows = np.zeros(0, int)
    counted_keys = np.zeros(0, np.uint64)
    distinct, counts = np.unique(np.concatenate([counted_keys, *keys.values()]), return_counts=True)
    # What may be a set of templates comes last, so that it gives way to the other modalities.
    for name in sorted(keys, key=lambda name: (name == "text", -len(np.unique(keys[name])))):
        repeats = counts[np.searchsorted(distinct, keys[name])]
        largest_before = _largest_group(row_groups)
        most_repeats = large_part
        largest_allowed = max(row_count // 2, largest_before)
        while True:
            rows = np.flatnonzero((keys[name] != 0) & (repeats <= most_repeats))
            linked_rows = np.append(counted_rows, rows)
            linked_keys = np.append(counted_keys, keys[name][rows])
            merged = _merge_groups(row_groups, linked_rows, linked_keys)
            if most_repeats < 2 or _largest_group(merged) <= largest_allowed:
                break
            # What chains most of the rows together is a set of templates, such as the same
            # questions about every picture. Then only the rarer ones are duplicates.
            most_repeats //= 2
            largest_allowed = max(large_part, largest_before)
        row_groups = merged
        counted_rows, counted_keys = linked_rows, linked_keys
    return row_groups, counted_keys


def _merge_groups(
    row_groups: Groups, rows: Int[np.ndarray, "n"], keys: Shaped[np.ndarray, "n"]
) -> Groups:
    """Merges the groups of those `rows` that have equal `keys`."""
    from scipy.sparse import coo_array, csgraph  # Finding prepared data should not wait for it.

    # The result is the connected components of a graph with a node for each group and each key.
    nodes = len(row_groups) + len(keys)
    key_nodes = len(row_groups) + np.unique(keys, return_inverse=True)[1]
    graph = coo_array((np.ones(len(rows)), (row_groups[rows], key_nodes)), shape=(nodes, nodes))
    _, components = csgraph.connected_components(graph, directed=False)
    return components[row_groups]


def _largest_group(row_groups: Groups) -> int:
    """Returns the number of rows in the largest group."""
    return int(np.bincount(row_groups).max(initial=0))
