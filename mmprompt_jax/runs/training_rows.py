"""Records enough of a run's training rows to warn of a misleading score without having them.

A score misleads if scored rows or their groups were also trained on, if they are earlier than
training rows, or if the label follows from which inputs a row lacks.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, UInt64

from data_pipelines import missing
from data_pipelines.dataset import ContentKeys, Dataset, Index, Task
from data_pipelines.store import duplicates
from mmprompt_jax.runs.folder import TRAINING_ROWS, RunFolder
from mmprompt_jax.tasks import metrics

SIGNIFICANCE = 0.001  # The level of the test of whether the labels differ between the cases.
LEAST_GAIN = 0.01  # In the main metric; for a regression, in the labels' spread.


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    """Records which rows a run was trained on, so that a test can be checked for leaks.

    A run stores it as training_rows.npz.

    Attributes:
        keys: Hashes of the content of the rows of train, and then of those of val, which selected
            the checkpoint.
        train_size: How many of those rows are of train.
        guesses: The result of `guesses_by_case` on train.
        groups: Hashes of the groups of the same rows as `keys`, if the data has groups.
        latest_time: The time of the latest row of train, if the data has times.
    """

    keys: ContentKeys
    train_size: int
    guesses: Float[np.ndarray, "K+1 C"]
    groups: UInt64[np.ndarray, "N"] | None = None
    latest_time: float | None = None

    @classmethod
    def of(cls, dataset: Dataset) -> "TrainingRows":
        """Returns the record of a run that trains on this dataset."""
        train_keys = dataset.content_keys("train")
        val_keys = dataset.content_keys("val")
        keys = {name: np.concatenate([train_keys[name], val_keys[name]]) for name in train_keys}
        index = dataset.splits["train"].index
        guesses = guesses_by_case(dataset.task, index, missing.case_count(dataset.modalities))
        val_groups = dataset.splits["val"].index.groups
        groups = _joined_hashes((index.groups, len(index)), (val_groups, _row_count(val_keys)))
        latest_time = None if index.times is None else float(index.times.max())
        return cls(keys, len(index), guesses, groups if groups.any() else None, latest_time)

    def after(self, earlier: "TrainingRows") -> "TrainingRows":
        """Returns this record joined with that of the `earlier` run which this run starts from."""
        old_count = _row_count(earlier.keys)
        new_count = _row_count(self.keys)
        is_val = np.concatenate(
            [np.arange(old_count) >= earlier.train_size, np.arange(new_count) >= self.train_size]
        )
        train_first = np.argsort(is_val, kind="stable")

        def joined(old: np.ndarray | None, new: np.ndarray | None) -> UInt64[np.ndarray, "N"]:
            return _joined_hashes((old, old_count), (new, new_count))[train_first]

        keys = {name: joined(earlier.keys.get(name), self.keys[name]) for name in self.keys}
        groups = joined(earlier.groups, self.groups)
        times = [rows.latest_time for rows in (earlier, self) if rows.latest_time is not None]
        return TrainingRows(
            keys,
            earlier.train_size + self.train_size,
            self.guesses,
            groups if groups.any() else None,
            max(times, default=None),
        )

    def compare(
        self, task: Task, index: Index, keys: ContentKeys, is_run_val: bool = False
    ) -> dict[str, Any]:
        """Returns the caveats on the score of a split.

        Args:
            task: The run's task.
            index: The split's labels, real cases, groups and times.
            keys: The hashes of the split's content.
            is_run_val: Whether it is the run's validation split, which is compared with train only.

        Returns:
            "seen_in_training", the number of its rows of which the run has seen some input, and
            those of the following that apply.
            "seen_in_part": how many of those "rows" are no whole copies, and how often each of
                their "inputs" was seen.
            "shared_groups": how many "groups" it shares with training, and their "rows" in it.
            "without_group": the number of its rows that have no group, where others do.
            "before_training": the number of its rows that are earlier than some training row.
            "case_alone": the "score" of guessing from the case, and the "baseline" without it.
        """
        labels = index.labels
        assert labels is not None
        known_rows = slice(self.train_size if is_run_val else None)
        known_keys = {name: hashes[known_rows] for name, hashes in self.keys.items()}
        caveats = _repeated_content(known_keys, keys, index)
        if self.groups is not None:
            caveats |= _repeated_groups(self.groups[known_rows], index)
        if self.latest_time is not None and index.times is not None:
            early = int(np.count_nonzero(index.times < self.latest_time))
            if early:
                caveats["before_training"] = early

        score = metrics.scores(task, self.guesses[index.cases], labels)[task.metric]
        blind_guesses = np.tile(self.guesses[-1], (len(index), 1))
        baseline = metrics.scores(task, blind_guesses, labels)[task.metric]
        if score is not None and baseline is not None:
            gain = baseline - score if task.metric in metrics.LOWER_IS_BETTER else score - baseline
            unit = task.spread if task.metric in ("mae", "rmse") else 1
            if gain >= LEAST_GAIN * unit:
                caveats["case_alone"] = {"score": score, "baseline": baseline}
        return caveats

    def save(self, folder: RunFolder) -> None:
        """Writes the record into a run's folder."""
        arrays = {"keys": list(self.keys), "train_size": self.train_size, "guesses": self.guesses}
        arrays |= {f"keys/{name}": hashes for name, hashes in self.keys.items()}
        optional = {"groups": self.groups, "latest_time": self.latest_time}
        arrays |= {name: value for name, value in optional.items() if value is not None}
        folder.write_arrays(TRAINING_ROWS, arrays)

    @classmethod
    def load(cls, folder: RunFolder) -> "TrainingRows | None":
        """Returns a run's record, or None for an imported or old run, which has none."""
        if not folder.has(TRAINING_ROWS):
            return None
        arrays = folder.read_arrays(TRAINING_ROWS, "repeat the run's train command")
        keys = {name: arrays[f"keys/{name}"] for name in arrays["keys"].tolist()}
        latest_time = float(arrays["latest_time"]) if "latest_time" in arrays else None
        train_size = int(arrays["train_size"])
        return cls(keys, train_size, arrays["guesses"], arrays.get("groups"), latest_time)


def _row_count(keys: ContentKeys) -> int:
    return len(next(iter(keys.values())))


def _joined_hashes(*parts: tuple[np.ndarray | None, int]) -> UInt64[np.ndarray, "N"]:
    """Concatenates hashes that each come with their number of rows. None stands for zeros."""
    return np.concatenate(
        [np.zeros(count, np.uint64) if hashes is None else hashes for hashes, count in parts]
    )


def _repeated_content(known_keys: ContentKeys, keys: ContentKeys, index: Index) -> dict[str, Any]:
    """Returns "seen_in_training" and, if only some inputs of a row repeat, "seen_in_part"."""
    is_seen = duplicates.seen(known_keys, keys)
    caveats: dict[str, Any] = {"seen_in_training": int(is_seen.sum())}
    is_partial = is_seen & ~_is_whole_copy(known_keys, keys, index)
    if is_partial.any():
        shared = duplicates.shared(known_keys, keys)
        counts = {name: int(flags[is_partial].sum()) for name, flags in shared.items()}
        caveats["seen_in_part"] = {
            "rows": int(is_partial.sum()),
            "inputs": {name: count for name, count in counts.items() if count},
        }
    return caveats


def _is_whole_copy(
    known_keys: ContentKeys, keys: ContentKeys, index: Index
) -> Bool[np.ndarray, "N"]:
    """Flags the rows of `keys` that equal a single row of `known_keys` in all their inputs.

    Older data has no keys of whole rows. There the sums of the inputs' keys are compared, for the
    rows that have a key for each of their inputs.
    """
    columns = list(duplicates.of_inputs(keys).values())
    known_columns = list(duplicates.of_inputs(known_keys).values())
    has_every_key = np.count_nonzero(columns, axis=0) + np.bitwise_count(index.cases) == len(
        columns
    )
    has_known_sum = np.isin(np.sum(columns, axis=0), np.sum(known_columns, axis=0))
    return duplicates.copied(known_keys, keys) | (has_every_key & has_known_sum)


def _repeated_groups(known_groups: UInt64[np.ndarray, "n"], index: Index) -> dict[str, Any]:
    """Returns "shared_groups" and "without_group" for a split, where they apply."""
    groups = _joined_hashes((index.groups, len(index)))
    caveats: dict[str, Any] = {}
    shared = groups[np.isin(groups, known_groups) & (groups != 0)]
    if len(shared):
        caveats["shared_groups"] = {"groups": len(np.unique(shared)), "rows": len(shared)}
    if ungrouped := int(np.count_nonzero(groups == 0)):
        caveats["without_group"] = ungrouped
    return caveats


def prior_logits(folder: RunFolder) -> Float[np.ndarray, "C"] | None:
    """Returns the log-odds of each label in a multi-label run's training rows, if it has a record.

    A label that is in none of the rows, or in all, gets 0.
    """
    rows = TrainingRows.load(folder)
    if rows is None:
        return None
    log_odds = rows.guesses[-1]
    # A label in just one of N rows has the log-odds -log(N - 1).
    return np.where(np.abs(log_odds) < np.log(rows.train_size), log_odds, 0)


def guesses_by_case(task: Task, index: Index, case_count: int) -> Float[np.ndarray, "K+1 C"]:
    """Returns the logits of a model that knows only a row's real case, fitted to a split's labels.

    There is a row for each case, and a last row for a model that does not even know that. They are
    all the same unless an F-test finds that the labels differ between the cases.
    """
    labels = index.labels
    assert labels is not None
    if task.kind == "regression":
        targets = (labels[:, None] - task.centre) / task.spread
    elif labels.ndim > 1:
        targets = labels
    else:
        targets = labels[:, None] == np.arange(len(task.classes))

    means = np.tile(targets.mean(axis=0), (case_count + 1, 1))
    cases, sizes = np.unique(index.cases, return_counts=True)
    case_means = np.array([targets[index.cases == case].mean(axis=0) for case in cases])
    if _p_value_of_equal_means(targets, case_means, sizes) < SIGNIFICANCE:
        means[cases] = case_means

    if task.kind == "regression":
        return means
    means = means.clip(1e-6, 1 - 1e-6)
    return scipy.special.logit(means) if task.kind == "multi_label" else np.log(means)


def _p_value_of_equal_means(
    targets: np.ndarray, group_means: Float[np.ndarray, "G C"], group_sizes: Int[np.ndarray, "G"]
) -> float:
    """Returns the p-value of a one-way F-test on targets [N, C], with all columns' squares pooled.

    It is 1 if there is nothing to test: a single group, no spare rows, or constant targets.
    """
    mean = targets.mean(axis=0)
    between_squares = group_sizes @ np.square(group_means - mean).sum(axis=1)
    total_squares = np.einsum("nc,nc->", targets, targets, dtype=float) - len(targets) * mean @ mean
    between_freedom = len(group_sizes) - 1
    within_freedom = len(targets) - len(group_sizes)
    if between_freedom == 0 or within_freedom == 0 or total_squares <= 0:
        return 1.0
    unexplained_share = max(1 - between_squares / total_squares, 0)
    # This is the upper tail of the F distribution.
    return float(scipy.special.betainc(within_freedom / 2, between_freedom / 2, unexplained_share))
