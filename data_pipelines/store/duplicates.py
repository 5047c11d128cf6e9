"""Which rows are duplicates of each other, so that a model must not be scored across them."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.sparse import coo_array, csgraph

from data_pipelines.dataset import ContentKeys

Groups = Int[np.ndarray, "N"]  # Equal for the rows that belong together.


def groups(keys: ContentKeys, ties: Sequence[Sequence[str]]) -> Groups:
    """Joins the rows that share content, or one of their `ties`, directly or through others."""
    rows = np.repeat(np.arange(len(ties)), [len(names) for names in ties])
    names = np.array([name for names in ties for name in names])
    return _link(keys, _joined(np.arange(len(ties)), rows, names))[0]


def shared(training: ContentKeys, keys: ContentKeys) -> dict[str, Bool[np.ndarray, "N"]]:
    """Marks, for each modality, the rows that have a duplicate among the training rows."""
    size = len(next(iter(training.values())))
    _, telling = _link(training, np.arange(size))
    return {name: np.isin(keys[name], telling) for name in keys}


def seen(training: ContentKeys, keys: ContentKeys) -> Bool[np.ndarray, "N"]:
    """Marks the rows that have a duplicate, in any modality, among the training rows."""
    return np.logical_or.reduce(list(shared(training, keys).values()))


def _link(keys: ContentKeys, together: Groups) -> tuple[Groups, Shaped[np.ndarray, "n"]]:
    """Returns the groups, and the keys that joined them: all but stock phrases and placeholders.

    Content is the same under any input, as when one row's front photo is another's back.
    """
    # A tenth of the rows is a large part of them. In a small table, so is a quarter.
    most = max(len(together) // 10, min(len(together) // 4, 5), 2)
    owners, telling = np.zeros(0, int), np.zeros(0, np.uint64)
    distinct, counts = np.unique(np.concatenate([telling, *keys.values()]), return_counts=True)
    # What may be a set of templates comes last, so that it gives way to the other modalities.
    for name in sorted(keys, key=lambda name: (name == "text", -len(np.unique(keys[name])))):
        repeats = counts[np.searchsorted(distinct, keys[name])]
        limit, before = most, _largest(together)
        allowed = max(len(together) // 2, before)
        while True:
            rows = np.flatnonzero((keys[name] != 0) & (repeats <= limit))
            links = np.append(owners, rows), np.append(telling, keys[name][rows])
            joined = _joined(together, *links)
            if limit < 2 or _largest(joined) <= allowed:
                break
            # What chains most of the rows together is a set of templates, such as the same
            # questions about every picture. Then only the rarer ones are duplicates.
            limit, allowed = limit // 2, max(most, before)
        together, (owners, telling) = joined, links
    return together, telling


def _joined(together: Groups, rows: Int[np.ndarray, "n"], keys: Shaped[np.ndarray, "n"]) -> Groups:
    """Merges the groups of those `rows` that have equal `keys`."""
    nodes = len(together) + len(keys)
    edges = together[rows], len(together) + np.unique(keys, return_inverse=True)[1]
    graph = coo_array((np.ones(len(rows)), edges), shape=(nodes, nodes))
    return csgraph.connected_components(graph, directed=False)[1][together]


def _largest(together: Groups) -> int:
    return int(np.bincount(together).max(initial=0))
