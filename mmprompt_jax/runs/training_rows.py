"""What a run remembers of its training rows, to qualify a score without them at hand."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from data_pipelines import missing
from data_pipelines.dataset import ContentKeys, Dataset, Index, Task
from data_pipelines.store import duplicates
from mmprompt_jax.runs.folder import TRAINING_ROWS, RunFolder
from mmprompt_jax.tasks import metrics

SIGNIFICANCE = 0.001
LEAST_GAIN = 0.01  # In the main metric; for a regression, in the labels' spread.


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    # Of train, and then of val, which chose the checkpoint.
    keys: ContentKeys
    train_size: int
    guesses: Float[np.ndarray, "K+1 C"]  # See `guesses_by_case`.

    @classmethod
    def of(cls, dataset: Dataset) -> "TrainingRows":
        index, cases = dataset.splits["train"].index, missing.case_count(dataset.modalities)
        train, val = dataset.content_keys("train"), dataset.content_keys("val")
        keys = {name: np.concatenate([train[name], val[name]]) for name in train}
        return cls(keys, len(index), guesses_by_case(dataset.task, index, cases))

    def after(self, earlier: "TrainingRows") -> "TrainingRows":
        """Adds those of the run that this one starts from, train to train and val to val."""
        old, new = earlier.train_size, self.train_size
        keys = {
            name: np.concatenate([x[:old], self.keys[name][:new], x[old:], self.keys[name][new:]])
            for name, x in earlier.keys.items()
        }
        return TrainingRows(keys, old + new, self.guesses)

    def compare(
        self, task: Task, index: Index, keys: ContentKeys, is_own_val: bool = False
    ) -> dict[str, Any]:
        """Returns a split's "seen_in_training" and, if that predicts the label, "case_alone"."""
        assert index.labels is not None
        known = {k: x[: self.train_size] for k, x in self.keys.items()} if is_own_val else self.keys
        found: dict[str, Any] = {"seen_in_training": int(duplicates.seen(known, keys).sum())}
        score, baseline = (
            metrics.scores(task, self.guesses[rows], index.labels)[task.metric]
            for rows in (index.cases, np.full(len(index), -1))
        )
        if score is not None and baseline is not None:
            gain = baseline - score if task.metric in metrics.LOWER_IS_BETTER else score - baseline
            if gain >= LEAST_GAIN * task.spread:
                found["case_alone"] = {"score": score, "baseline": baseline}
        return found

    def save(self, folder: RunFolder) -> None:
        keys = {f"keys/{name}": x for name, x in self.keys.items()}
        folder.write_arrays(TRAINING_ROWS, vars(self) | {"keys": list(self.keys)} | keys)

    @classmethod
    def load(cls, folder: RunFolder) -> "TrainingRows | None":
        if not folder.has(TRAINING_ROWS):
            return None
        stored = folder.read_arrays(TRAINING_ROWS, "repeat the run's train command")
        keys = {name: stored[f"keys/{name}"] for name in stored["keys"].tolist()}
        return cls(keys, int(stored["train_size"]), stored["guesses"])


def prior_logits(folder: RunFolder) -> Float[np.ndarray, "C"] | None:
    """Of several labels, the log-odds of each in a run's training rows; 0 if in none or in all."""
    if (rows := TrainingRows.load(folder)) is None:
        return None
    return np.where(np.abs(rows.guesses[-1]) < np.log(rows.train_size), rows.guesses[-1], 0)


def guesses_by_case(task: Task, index: Index, cases: int) -> Float[np.ndarray, "K+1 C"]:
    """Returns the logits of a model that knows only a row's case, and last of one that does not.

    They are all the same unless an F-test finds that the labels differ between the cases.
    """
    labels = index.labels
    assert labels is not None
    if task.kind == "regression":
        targets = (labels[:, None] - task.centre) / task.spread
    else:
        targets = labels if labels.ndim > 1 else labels[:, None] == np.arange(len(task.classes))
    present, sizes = np.unique(index.cases, return_counts=True)
    overall = targets.mean(0)
    by_case = np.array([targets[index.cases == case].mean(0) for case in present])
    between = sizes @ np.square(by_case - overall).sum(1)
    squares = np.einsum("nc,nc->", targets, targets, dtype=float)
    total = squares - len(targets) * overall @ overall
    means, freedom = np.tile(overall, (cases + 1, 1)), (len(present) - 1, len(index) - len(present))
    if min(freedom) and total > 0:
        chance = special.betainc(freedom[1] / 2, freedom[0] / 2, max(1 - between / total, 0))
        if chance < SIGNIFICANCE:
            means[present] = by_case
    if task.kind == "regression":
        return means
    means = means.clip(1e-6, 1 - 1e-6)
    return special.logit(means) if task.kind == "multi_label" else np.log(means)
