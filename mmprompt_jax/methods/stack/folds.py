"""Divides the training rows into folds for cross-validation, keeping each group in one."""

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.dataset import Dataset
from data_pipelines.store import duplicates

FOLDS = 5


def groups_of(dataset: Dataset) -> Int[np.ndarray, "N"]:
    """Returns for each training row a number that it shares with the rows to hold out with it.

    They are those that a drawn split keeps together: the rows of one item or one group, copies of a
    row, and rows that share a distinctive input, such as one photo.
    """
    index = dataset.splits["train"].index
    ties = [keys for keys in (index.item_keys, index.groups) if keys is not None]
    names = duplicates.linked_by(ties).astype(str)
    return duplicates.groups(dataset.content_keys("train"), names[:, None].tolist())


def draw_folds(
    groups: Int[np.ndarray, "N"],
    classes: Int[np.ndarray, "N"],
    times: Float[np.ndarray, "N"] | None,
    rng: np.random.Generator,
) -> Int[np.ndarray, "N"]:
    """Returns each row's fold, from 0 to at most `FOLDS` - 1.

    With times, a fold is a period, since rows that are close in time tend to be alike. Otherwise
    the groups are shuffled, because files come sorted, and each class is spread evenly over the
    folds. If all the rows are one group, it has to be divided.
    """
    if len(np.unique(groups)) == 1:
        groups = np.arange(len(groups))
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_rows)
    shuffled = rng.permutation(group_count)
    if times is not None:
        ranks = np.lexsort([shuffled, times[first_rows]]).argsort()
        return (ranks * FOLDS // group_count)[group_of_row]
    ranks = np.lexsort([shuffled, classes[first_rows]]).argsort()
    return (ranks % FOLDS)[group_of_row]
