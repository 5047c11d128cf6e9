"""Gathers a run's predictions for labelled rows that it was not fitted on, in each missing case.

Prediction sets (`conformal.py`) and the gain from an absent input (`gains.py`) are both learned
from these. They are read from the run's stored logits, so neither needs the model or the data.
"""

import dataclasses
import shlex
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines import missing
from data_pipelines.dataset import UNKNOWN_ANSWER, Task
from data_pipelines.errors import UserError
from mmprompt_jax.runs import masks, out_of_fold
from mmprompt_jax.runs.calibration import AdjustedLogits, Calibration, adjust
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest, RunFolder
from mmprompt_jax.runs.training_rows import TrainingRows
from mmprompt_jax.tasks import metrics

# Out-of-fold logits are set aside if the share of validation losses in this upper tail of theirs
# is too large by so many standard errors.
_TAIL = 0.1
_STANDARD_ERRORS = 2


class MaskedLogits(NamedTuple):
    """Holds a split's logits, with the case that the split's missing rule gives each row."""

    stored: CaseLogits
    cases: Int[np.ndarray, "N"]
    index_is_masked: bool = False  # Whether the stored cases count hidden inputs as absent too.

    def is_naturally_in(self, case: int) -> Bool[np.ndarray, "N"]:
        """Returns which rows are known to be in this case in the data itself."""
        return (self.stored.index.cases == case) & (not self.index_is_masked)

    def losses(self, task: Task, case: int) -> Float[np.ndarray, "n"]:
        """Returns the loss of each row that its mask puts in this case, if its answer is known."""
        labels = np.asarray(self.stored.index.labels)
        rows = (self.cases == case) & self.can_show(case) & is_known_answer(task, labels)
        return metrics.losses(task, self.stored.in_case(case)[rows], labels[rows])

    def can_show(self, case: int) -> Bool[np.ndarray, "N"]:
        """Returns which rows have logits in this case that use nothing which their mask hides."""
        is_stored = np.isfinite(self.stored.in_case(case)).all(axis=1)
        return is_stored & (self.cases & case == self.cases)


class CaseRows(NamedTuple):
    """Holds the held-out rows that can be put in one missing case, and their logits in it."""

    positions: Int[np.ndarray, "n"]  # Among all the held-out rows, in rising order.
    logits: AdjustedLogits
    labels: Shaped[np.ndarray, "n ..."]
    is_natural: Bool[np.ndarray, "n"]  # Whether the row is in this case in the data itself.


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """Holds the logits of the validation rows, and any out-of-fold logits of the training rows.

    Attributes:
        task: What the logits predict.
        modalities: The names of the inputs, in the order of their bits in a case.
        splits: The logits, and the masks that say which of them may be used.
        prior_logits: The logits of a model that knows only how the training labels are distributed.
        class_weights: Those of the training loss, or empty if all are 1.
        calibration: The run's temperatures and thresholds, if it has any.
    """

    task: Task
    modalities: tuple[str, ...]
    splits: tuple[MaskedLogits, ...]
    prior_logits: Float[np.ndarray, "C"]
    class_weights: tuple[float, ...] = ()
    calibration: Calibration | None = None

    @classmethod
    def load(cls, folder: RunFolder, manifest: Manifest) -> "HeldOut":
        """Returns a run's held-out predictions.

        Raises:
            UserError: If the run has stored none.
        """
        settings = manifest.settings
        splits = []
        if stored := CaseLogits.load(folder, "val"):
            cases = masks.cases_of(
                settings, stored.index, manifest.modalities, "val", settings.seed
            )
            splits.append(MaskedLogits(stored, cases))
        stored = out_of_fold.load(folder)
        # With times, a fold is predicted from later rows too, which is easier than a new row is.
        if stored and stored.index.times is None:
            train = MaskedLogits(stored, stored.index.cases, bool(settings.missing.train.rate))
            if not any(is_too_good(manifest.task, train, val) for val in splits):
                splits.append(train)
        if not splits:
            workdir = shlex.quote(str(folder.path))
            raise UserError(
                "Prediction sets, intervals and gains are learned from the validation logits, "
                "which this run has not stored. Store them with: "
                f"mmprompt evaluate --workdir={workdir} --split=val"
            )
        training_rows = TrainingRows.load(folder)
        uniform = np.zeros(len(manifest.task.classes))
        return cls(
            manifest.task,
            manifest.modalities,
            tuple(splits),
            training_rows.guesses[-1] if training_rows else uniform,
            manifest.class_weights,
            Calibration.load(folder),
        )

    @property
    def labels(self) -> Shaped[np.ndarray, "N ..."]:
        """The label of each row, through all the splits."""
        return np.concatenate([np.asarray(split.stored.index.labels) for split in self.splits])

    @property
    def has_known_answer(self) -> Bool[np.ndarray, "N"]:
        """Flags the rows whose label the model could give, which are the only ones used."""
        return is_known_answer(self.task, self.labels)

    @property
    def cases(self) -> Int[np.ndarray, "N"]:
        """The case of each row under its split's missing rule."""
        return np.concatenate([split.cases for split in self.splits])

    @property
    def scored_cases(self) -> list[int]:
        """The cases in which any row may have logits: the simulated ones, and those that occur."""
        cases = set(self.cases.tolist())
        for split in self.splits:
            cases.update(missing.simulated_cases(self.modalities, split.stored.leave_one_out))
            if split.stored.combinations is not None:
                cases.update(split.stored.combinations.cases.tolist())
        return sorted(cases)

    def in_case(self, case: int) -> CaseRows:
        """Returns the rows that are in a case or can be put in it, if their answer is a class."""
        is_shown = np.concatenate([split.can_show(case) for split in self.splits])
        positions = np.flatnonzero(is_shown & self.has_known_answer)
        logits = np.concatenate([split.stored.in_case(case) for split in self.splits])
        is_natural = np.concatenate([split.is_naturally_in(case) for split in self.splits])
        cases = np.full(len(positions), case)
        adjusted = adjust(logits[positions], cases, self.class_weights, self.calibration)
        return CaseRows(positions, adjusted, self.labels[positions], is_natural[positions])


def is_too_good(task: Task, train: MaskedLogits, val: MaskedLogits) -> bool:
    """Returns whether out-of-fold predictions are clearly better than those of validation.

    They are if training rows have relatives in other folds that nobody named, such as one speaker's
    recordings. That shows as too many validation losses among the highest out-of-fold ones.
    """
    is_high = []
    for case in np.intersect1d(train.cases, val.cases).tolist():
        train_losses = train.losses(task, case)
        if len(train_losses):
            is_high += (val.losses(task, case) > np.quantile(train_losses, 1 - _TAIL)).tolist()
    if not is_high:
        return False
    variance = _TAIL * (1 - _TAIL) * (1 / len(is_high) + 1 / len(train.cases))
    return bool(np.mean(is_high) > _TAIL + _STANDARD_ERRORS * np.sqrt(variance))


def is_known_answer(task: Task, labels: Shaped[np.ndarray, "N ..."]) -> Bool[np.ndarray, "N"]:
    """Returns which labels the model could give. An open question's answer may be no class."""
    if task.kind == "single_label":
        return labels != UNKNOWN_ANSWER
    return np.ones(len(labels), bool)
