"""Divides the training rows into folds for cross-validation, keeping each group in one."""

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.dataset import Dataset
from data_pipelines.store import duplicates, equal_rows

FOLDS = 5


def groups_of(dataset: Dataset) -> Int[np.ndarray, "N"]:
    """Returns for each training row a number that it shares with the rows to hold out with it.

    Those are the rows of one item or one group, and copies of a row. Rows that share one input,
    such as a photo, are held out together too, unless the validation split shows that new rows will
    share inputs with the training rows about as often. The folds are then like those new rows.
    """
    index = dataset.splits["train"].index
    keys = dataset.content_keys("train")
    ties = [index.item_keys, index.groups, keys.get(equal_rows.WHOLE_ROW)]
    by_ties = duplicates.linked_by([column for column in ties if column is not None])
    by_inputs = duplicates.groups(keys, by_ties.astype(str)[:, None].tolist())

    shares_an_input = _sizes(by_inputs) > _sizes(by_ties)
    val_keys = dataset.content_keys("val")
    is_seen_in_part = duplicates.seen(keys, val_keys) & ~duplicates.copied(keys, val_keys)
    return by_ties if is_seen_in_part.mean() >= shares_an_input.mean() / 2 else by_inputs


def _sizes(groups: Int[np.ndarray, "N"]) -> Int[np.ndarray, "N"]:
    """Returns how many rows each row's group has."""
    return np.bincount(groups)[groups]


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
