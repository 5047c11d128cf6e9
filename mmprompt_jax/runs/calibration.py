"""Fits a temperature for each missing case, and a decision threshold for each class."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import CalibrationSettings
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import CALIBRATION, TRAINING_ROWS, RunFolder
from mmprompt_jax.tasks import balance, metrics, scoring

TEMPERATURES = np.geomspace(0.25, 8, 101)  # The candidates.
MIN_EXAMPLES = 20  # A case with fewer keeps the temperature 1.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Holds the temperatures and thresholds that turn logits into probabilities and decisions.

    A run stores them in calibration.json.

    Attributes:
        temperatures: For each case, what its logits are divided by before a decision.
        thresholds: For each class, the threshold on the divided logit. 0 is the probability 0.5.
        unweighted_temperatures: For each case, the temperature for probabilities, from whose logits
            the class weights are taken out first. If it is empty, `temperatures` serve for both.
        checkpoint: The `checkpoints.checkpoint_id` of the parameters that it was fitted for.
        class_weights: Any class weights that are taken out of the logits for decisions as well.
    """

    temperatures: list[float]
    thresholds: list[float]
    unweighted_temperatures: list[float] = dataclasses.field(default_factory=list)
    checkpoint: str = ""
    class_weights: tuple[float, ...] = ()

    def temper(
        self, unweighted: Float[np.ndarray, "N C"], cases: Int[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N C"]:
        """Returns the logits divided by the temperature of each example's missing case.

        The effect of any class weights must have been removed from them, by `balance.unweighted`.
        """
        temperatures = self.unweighted_temperatures or self.temperatures
        return unweighted / np.take(temperatures, cases)[:, None]

    def margins(
        self, logits: Float[np.ndarray, "N C"], cases: Int[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N C"]:
        """Returns how far each calibrated logit is above its class's threshold, for deciding."""
        logits = balance.unweighted(logits, self.class_weights)
        return logits / np.take(self.temperatures, cases)[:, None] - self.thresholds

    def scores(
        self,
        task: Task,
        modalities: tuple[str, ...],
        stored: CaseLogits,
        cases: Int[np.ndarray, "N"],
    ) -> dict[str, float | None]:
        """Returns the score of the calibrated decisions, for all examples and for each case."""
        labels = stored.index.labels
        assert labels is not None
        margins = self.margins(stored.select(cases), cases)
        return scoring.summarize(task_for_decisions(task), modalities, margins, labels, cases)[
            "scores"
        ]

    def save(self, folder: RunFolder) -> None:
        """Writes the calibration into a run's folder."""
        folder.write_json(CALIBRATION, dataclasses.asdict(self))

    @classmethod
    def load(cls, folder: RunFolder) -> "Calibration | None":
        """Returns a run's calibration, or None if it has none for its current parameters."""
        stored = folder.read_current(CALIBRATION)
        if stored is None:
            return None
        del stored["format_version"]
        try:
            return cls(**stored)
        except TypeError as error:
            raise UserError(f"{folder.path / CALIBRATION} is damaged: {error}.") from None


class AdjustedLogits(NamedTuple):
    """Holds the logits that a prediction is made from, and those of its probabilities.

    They differ because class weights and thresholds are meant to shift the decisions, but must not
    skew the probabilities.
    """

    for_decisions: Float[np.ndarray, "N C"]
    for_probabilities: Float[np.ndarray, "N C"]


def adjust(
    logits: Float[np.ndarray, "N C"],
    cases: Int[np.ndarray, "N"],
    class_weights: tuple[float, ...],
    calibration: Calibration | None,
) -> AdjustedLogits:
    """Returns a model's logits as `predict` uses them, given its class weights and calibration."""
    unweighted = balance.unweighted(logits, class_weights)
    if calibration is None:
        return AdjustedLogits(logits, unweighted)
    return AdjustedLogits(calibration.margins(logits, cases), calibration.temper(unweighted, cases))


def task_for_decisions(task: Task) -> Task:
    """Returns the task with the metric for calibrated decisions.

    For several labels that is macro-F1, since a ranking metric would not show what thresholds do.
    """
    return dataclasses.replace(task, metric="macro_f1") if task.kind == "multi_label" else task


def applies(settings: CalibrationSettings, task: Task) -> bool:
    """Returns whether any calibration applies to a task.

    `priors` is ignored unless the task has several labels, and `temperatures` in a regression, so
    that a recipe for any kind of data can ask for both.
    """
    uses_priors = settings.priors and task.kind == "multi_label"
    uses_temperatures = settings.temperatures and task.kind != "regression"
    return uses_priors or uses_temperatures or settings.thresholds


def check(settings: CalibrationSettings, task: Task) -> None:
    """Raises if the settings ask for a calibration that this kind of task cannot have."""
    if settings.thresholds and task.kind != "multi_label":
        raise UserError("calibration.thresholds is for tasks with several labels to an example.")
    if settings.temperatures and task.kind == "multiple_choice":
        raise UserError(f"calibration.temperatures does not apply to a {task.kind} task.")


def fit(
    settings: CalibrationSettings,
    task: Task,
    val: CaseLogits,
    cases: Int[np.ndarray, "N"],
    class_weights: tuple[float, ...] = (),
    prior_logits: Float[np.ndarray, "C"] | None = None,
) -> Calibration:
    """Returns the calibration that the settings ask for, fitted on the validation split.

    Args:
        settings: Which parts to fit. The others keep the temperature 1 and the threshold 0.
        task: The run's task.
        val: The validation examples' logits in every case.
        cases: Their cases under validation's missing rule. What these hide is never used.
        class_weights: Those of the training loss, which skew the logits; empty if all are 1.
        prior_logits: The log-odds of each label in the training rows, for `settings.priors`.
    """
    labels = val.index.labels
    assert labels is not None
    _, column_count, class_count = val.logits.shape
    # With leave-one-out there is a column for the complete case and one for each modality.
    case_count = 2 ** (column_count - 1) - 1 if val.leave_one_out else column_count

    def fit_temperatures(weights: tuple[float, ...]) -> list[float]:
        if not settings.temperatures:
            return [1.0] * case_count
        return [_best_temperature(task, val, cases, case, weights) for case in range(case_count)]

    calibration = Calibration(
        temperatures=fit_temperatures(()),
        thresholds=[0.0] * class_count,
        unweighted_temperatures=fit_temperatures(class_weights) if class_weights else [],
        checkpoint=val.checkpoint,
    )
    thresholds = np.zeros(class_count)
    if settings.priors and task.kind == "multi_label":
        if prior_logits is None:
            raise UserError(
                f"calibration.priors needs the run's {TRAINING_ROWS}. Repeat its train command."
            )
        # These thresholds are on the true log-odds, so decisions too are made without the weights.
        thresholds += prior_logits / 2
        calibration = dataclasses.replace(
            calibration,
            temperatures=calibration.unweighted_temperatures or calibration.temperatures,
            class_weights=class_weights,
        )
    if settings.thresholds:
        tempered = calibration.margins(val.select(cases), cases)
        for label in np.flatnonzero(labels.any(axis=0)):
            thresholds[label] = best_threshold(tempered[:, label], labels[:, label].astype(bool))
    return dataclasses.replace(calibration, thresholds=thresholds.tolist())


def _best_temperature(
    task: Task,
    val: CaseLogits,
    cases: Int[np.ndarray, "N"],
    case: int,
    class_weights: tuple[float, ...],
) -> float:
    """Returns the temperature with the lowest validation loss in one case, or 1 if data is scarce.

    It is fitted on the examples in that case, and on the complete ones as they were scored in it.
    """
    labels = val.index.labels
    assert labels is not None
    column = val.columns(np.array(case))
    rows = cases == case
    if column > 0:  # In column 0, complete examples have nothing hidden, whatever the case.
        rows |= cases == missing.COMPLETE
    if rows.sum() < MIN_EXAMPLES:
        return 1.0
    logits = balance.unweighted(val.logits[rows, column], class_weights)
    losses = [
        np.nansum(metrics.losses(task, logits / temperature, labels[rows]))
        for temperature in TEMPERATURES
    ]
    return float(TEMPERATURES[np.argmin(losses)])


def best_threshold(logits: Float[np.ndarray, "N"], truth: Bool[np.ndarray, "N"]) -> float:
    """Returns the threshold with the highest F1, midway between the two logits it separates."""
    levels = np.unique(logits)
    candidates = np.concatenate([[levels[0] - 1], (levels[:-1] + levels[1:]) / 2])
    predicted_positives = len(logits) - np.searchsorted(np.sort(logits), candidates)
    true_positives = truth.sum() - np.searchsorted(np.sort(logits[truth]), candidates)
    half_f1 = true_positives / (predicted_positives + truth.sum())
    return float(candidates[np.argmax(half_f1)])
