"""Turns the model's logits into predictions and explanations, with the labels that training had."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipelines.dataset import Task
from mmprompt_jax.evaluation import gains
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.predictions import Explanations, Predictions
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.runs import calibration
from mmprompt_jax.tasks import objectives

_OVERFLOW = "its values are so large that the model overflows"

Item = TypeVar("Item")


class RowOutputs(NamedTuple):
    """Holds one of the model's outputs for each row that was given, with what else is known."""

    values: Float[np.ndarray, "N ..."]  # NaN for a row that was skipped.
    cases: Int[np.ndarray, "N"]
    is_skipped: Bool[np.ndarray, "N"]
    notes: list[str]


class _Answered(NamedTuple):
    """Holds calibrated logits. They are arbitrary in the rows that get no answer."""

    logits: calibration.AdjustedLogits
    has_answer: Bool[np.ndarray, "N"]

    @classmethod
    def of(
        cls,
        description: ModelDescription,
        logits: Float[np.ndarray, "N C"],
        cases: Int[np.ndarray, "N"],
    ) -> "_Answered":
        """Calibrates the model's logits. A row gets no answer unless all of its are finite."""
        is_finite = np.isfinite(logits)
        finite_logits = np.where(is_finite, logits, 0).astype(np.float64)
        adjusted = calibration.adjust(
            finite_logits, cases, description.class_weights, description.calibration
        )
        return cls(adjusted, is_finite.all(axis=1))

    def or_nan(self, values: Float[np.ndarray, "N ..."]) -> Float[np.ndarray, "N ..."]:
        """Returns the values with NaN in the rows that get no answer."""
        return np.where(np.expand_dims(self.has_answer, [*range(1, values.ndim)]), values, np.nan)

    def or_none(self, items: list[Item]) -> list[Item | None]:
        """Returns the items with None for the rows that get no answer."""
        pairs = zip(items, self.has_answer, strict=True)
        return [item if has_answer else None for item, has_answer in pairs]


def predictions(description: ModelDescription, rows: RowOutputs) -> Predictions:
    """Returns the predictions for rows' logits.

    A row that was skipped gets the case "skipped", no label and NaN probabilities. So does one
    whose logits are not finite, with a note that says so.
    """
    task = description.task
    answered = _Answered.of(description, rows.values, rows.cases)
    names = objectives.name_decisions(task, objectives.decide(task, answered.logits.for_decisions))
    cases = answered.or_none([description.case_names[case] for case in rows.cases])
    has_overflowed = ~answered.has_answer & ~rows.is_skipped
    return Predictions(
        objectives.class_names(task),
        [case or "skipped" for case in cases],
        answered.or_none([_typed_label(description, name) for name in names]),
        answered.or_nan(objectives.probabilities(task, answered.logits.for_probabilities)),
        _joined(rows.notes, [_OVERFLOW if flag else "" for flag in has_overflowed]),
    )


def covering_predictions(
    description: ModelDescription, rows: RowOutputs, conformal: Conformal, coverage: float
) -> Predictions:
    """Returns `predictions` with the sets or intervals that hold the truth as often as asked."""
    task = description.task
    plain = predictions(description, rows)
    answered = _Answered.of(description, rows.values, rows.cases)
    notes = _joined(plain.notes, answered.or_none(conformal.notes(rows.cases, coverage)))
    if task.kind == "regression":
        intervals = conformal.intervals(task, answered.logits, rows.cases, coverage)
        return dataclasses.replace(plain, notes=notes, intervals=answered.or_nan(intervals))

    labels = list(description.labels.values())
    is_in_set = conformal.sets(task, answered.logits, rows.cases, coverage)
    rankings = np.argsort(-answered.logits.for_probabilities, axis=1, kind="stable")
    sets = []
    for ranking, flags in zip(rankings, is_in_set, strict=True):
        sets.append([labels[number] for number in ranking[flags[ranking]]])
    return dataclasses.replace(plain, notes=notes, sets=answered.or_none(sets))


def explained_values(
    description: ModelDescription, logits: Float[np.ndarray, "N C"], cases: Int[np.ndarray, "N"]
) -> Float[np.ndarray, "N C"]:
    """Returns the probabilities that `predictions` gives, or a regression's value as one column."""
    answered = _Answered.of(description, logits, cases)
    return answered.or_nan(_values(description.task, answered.logits.for_probabilities))


def prior_values(task: Task, statistics: RowStatistics) -> Float[np.ndarray, "C"]:
    """Returns the `explained_values` of a row without inputs. An unknown prior has logits of 0."""
    logits = statistics.prior_logits or [0.0] * len(task.classes)
    return _values(task, np.array([logits]))[0]


def explanations(
    description: ModelDescription,
    rows: RowOutputs,
    predicted: Predictions,
    effects_by_class: Float[np.ndarray, "N M C"],
    statistics: RowStatistics,
) -> Explanations:
    """Returns the explanations of rows, from their logits, predictions and Shapley values."""
    task = description.task
    inputs = description.preprocessor.names
    answered = _Answered.of(description, rows.values, rows.cases)
    explained = answered.logits.for_decisions.argmax(axis=1)
    labels = [None] if task.kind == "regression" else list(description.labels.values())

    expected_gains = np.full((len(explained), len(inputs)), np.nan)
    if statistics.gain_model:
        estimates = statistics.gain_model.gains(task, answered.logits, rows.cases)
        expected_gains = answered.or_nan(estimates)
    effects_by_class = answered.or_nan(effects_by_class)
    return Explanations(
        predicted,
        inputs,
        explained=answered.or_none([labels[number] for number in explained]),
        priors=answered.or_nan(prior_values(task, statistics)[explained]),
        effects=effects_by_class[np.arange(len(explained)), :, explained],
        effects_by_class=effects_by_class,
        gains=expected_gains,
        collect=gains.to_collect(expected_gains, inputs),
    )


def _values(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N C"]:
    """Returns the classes' probabilities, or a regression's value as one column."""
    if task.kind == "regression":
        return objectives.decide(task, logits)[:, None]
    return objectives.probabilities(task, logits)


def _typed_label(description: ModelDescription, decision: Any) -> Any:
    """Returns a class's name, or a list of names, in the type of the training labels."""
    if isinstance(decision, list):
        return [description.labels[name] for name in decision]
    return description.labels[decision] if isinstance(decision, str) else decision


def _joined(notes: list[str], more_notes: list[Any]) -> list[str]:
    """Returns each row's notes followed by a further one, where that is neither None nor empty."""
    return ["; ".join(filter(None, pair)) for pair in zip(notes, more_notes, strict=True)]
