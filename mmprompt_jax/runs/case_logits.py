"""Stores every example's logits in every missing case.

The logits under any missing type, rate and seed are then a selection of these, and need no model.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import missing
from data_pipelines.dataset import Index, Task
from mmprompt_jax.runs.folder import LOGITS, RunFolder
from mmprompt_jax.tasks import metrics, scoring

_LEAVE_ONE_OUT_KEY = "singly"  # The name of `CaseLogits.leave_one_out` in the file.
_COMBINATION_KEYS = ("combinations/positions", "combinations/cases", "combinations/logits")


def columns_of(cases: Int[np.ndarray, "..."], leave_one_out: bool) -> Int[np.ndarray, "..."]:
    """Returns the columns of `CaseLogits.logits` that hold these cases.

    Usually a case's column is its number. With `leave_one_out`, the case that lacks modality m
    alone has column m + 1, and all other cases have column 0.
    """
    if not leave_one_out:
        return cases
    # The case that lacks modality m alone is 2**m, which `frexp` writes as 0.5 * 2**(m + 1).
    mantissa, exponent = np.frexp(cases.astype(float))
    return np.where(mantissa == 0.5, exponent, 0)


class Combinations(NamedTuple):
    """Holds the logits of some examples in cases that lack several inputs, and have no column."""

    positions: Int[np.ndarray, "n"]  # Of the examples in their split, which repeat.
    cases: Int[np.ndarray, "n"]
    logits: Float[np.ndarray, "n C"]


@dataclasses.dataclass(frozen=True)
class CaseLogits:
    """Holds a split's logits for each example and missing case, stored as `logits/SPLIT.npz`.

    Attributes:
        index: The examples' ids, labels and real cases.
        logits: By example, column and class. NaN where an example really lacks what a case shows.
        origin: Names the step, the precision and the data that they were computed with.
        checkpoint: The `checkpoints.checkpoint_id` of the parameters that they came from.
        leave_one_out: Whether only the complete case and each single absence have a column. An
            example that really lacks more is then in the first column.
        combinations: With `leave_one_out`, validation's sample of the other cases, from which
            their prediction sets are calibrated.
    """

    index: Index
    logits: Float[np.ndarray, "N K C"]
    origin: str
    checkpoint: str = ""
    leave_one_out: bool = False
    combinations: Combinations | None = None

    def columns(self, cases: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns the columns of `logits` that hold these cases."""
        return columns_of(cases, self.leave_one_out)

    def select(self, cases: Int[np.ndarray, "N"]) -> Float[np.ndarray, "N C"]:
        """Returns each example's logits in the case that is given for it."""
        return self.logits[np.arange(len(cases)), self.columns(cases)]

    def in_case(self, case: int) -> Float[np.ndarray, "N C"]:
        """Returns every example's logits in one case, with NaN where they are not stored."""
        column = self.columns(np.array(case))
        if column > 0:
            return self.logits[:, column]
        # With `leave_one_out`, the first column has each example in whatever case it really has.
        logits = np.where((self.index.cases == case)[:, None], self.logits[:, 0], np.nan)
        if self.combinations is not None:
            entries = self.combinations.cases == case
            logits[self.combinations.positions[entries]] = self.combinations.logits[entries]
        return logits

    def summarize(
        self, task: Task, modalities: tuple[str, ...], cases: Int[np.ndarray, "N"]
    ) -> dict[str, Any]:
        """Returns the `scoring.summarize` of the examples in these cases, with two additions.

        "every_case" has the score of all the complete examples in each case, and "by_type" the
        score for each type of question, if the data has types.
        """
        labels = self.index.labels
        assert labels is not None
        selected = self.select(cases)
        summary = scoring.summarize(task, modalities, selected, labels, cases)

        summary["every_case"] = {}
        is_complete = self.index.cases == missing.COMPLETE
        if is_complete.any():
            case_names = missing.case_names(modalities)
            for column, case in enumerate(missing.simulated_cases(modalities, self.leave_one_out)):
                scores = metrics.scores(task, self.logits[is_complete, column], labels[is_complete])
                summary["every_case"][case_names[case]] = scores[task.metric]
        if self.index.kinds is not None:
            summary["by_type"] = metrics.scores_by_question_type(
                task, selected, labels, self.index.kinds
            )
        return summary

    def save(self, folder: RunFolder, split: str) -> None:
        """Writes the logits into a run's folder, with the index but for the examples' sizes."""
        arrays = {
            "logits": self.logits,
            "origin": self.origin,
            "checkpoint": self.checkpoint,
            **dataclasses.replace(self.index, sizes={}).arrays(),
            _LEAVE_ONE_OUT_KEY: self.leave_one_out,
        }
        if self.combinations is not None:
            arrays |= dict(zip(_COMBINATION_KEYS, self.combinations, strict=True))
        folder.write_arrays(f"{LOGITS}/{split}.npz", arrays)

    @classmethod
    def load(cls, folder: RunFolder, split: str) -> "CaseLogits | None":
        """Returns a split's stored logits, or None if the run's current parameters have none."""
        name = f"{LOGITS}/{split}.npz"
        if not folder.has(name):
            return None
        arrays = folder.read_arrays(name, "evaluate the run again")
        logits = arrays.pop("logits")
        origin = str(arrays.pop("origin"))
        checkpoint = str(arrays.pop("checkpoint", ""))
        if not folder.is_current(checkpoint):
            return None
        leave_one_out = bool(arrays.get(_LEAVE_ONE_OUT_KEY))
        parts = [arrays[key] for key in _COMBINATION_KEYS if key in arrays]
        combinations = Combinations(*parts) if parts else None
        index = Index.from_arrays(arrays)
        return cls(index, logits, origin, checkpoint, leave_one_out, combinations)
