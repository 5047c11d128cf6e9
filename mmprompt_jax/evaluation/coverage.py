"""Measures on labelled rows whether a model knows how sure it is."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines.dataset import Task
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.held_out import HeldOut, MaskedLogits
from mmprompt_jax.runs.calibration import AdjustedLogits
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.tasks import metrics, objectives


class Reached(NamedTuple):
    """Holds how the sets or intervals of some rows turned out. Without rows, the means are NaN."""

    rows: int
    coverage: float  # The share that hold the truth.
    size: float  # The mean number of classes, or the mean width.


class CaseCoverage(NamedTuple):
    """Holds how the sets or intervals of one missing case turned out on a split."""

    masked: Reached  # On the rows that are in the case under the split's missing rule.
    simulated: Reached  # On all the rows that are in the case in the data, or can be put in it.


def by_case(
    held_out: HeldOut,
    conformal: Conformal,
    stored: CaseLogits,
    cases: Int[np.ndarray, "N"],
    coverage: float,
) -> dict[int, CaseCoverage]:
    """Returns the coverage and the size reached in each case that any row of a split can show.

    Args:
        held_out: The run's held-out rows, for its task and its calibration.
        conformal: What was fitted on them.
        stored: The logits of the split to measure on. Rows whose answer is no class are left out.
        cases: The case of each of its rows under its missing rule.
        coverage: The coverage to ask for.
    """
    task = held_out.task
    split = dataclasses.replace(held_out, splits=(MaskedLogits(stored, stored.index.cases),))
    found = {}
    for case in split.scored_cases:
        rows = split.in_case(case)
        row_cases = np.full(len(rows.labels), case)
        if task.kind == "regression":
            low, high = conformal.intervals(task, rows.logits, row_cases, coverage).T
            is_covered = (low <= rows.labels) & (rows.labels <= high)
            sizes = high - low
        else:
            sets = conformal.sets(task, rows.logits, row_cases, coverage)
            is_covered = (sets >= metrics.flags(task, rows.labels)).all(axis=1)
            sizes = sets.sum(axis=1)
        if len(sizes):
            in_case = cases[rows.positions] == case
            masked = _reached(is_covered[in_case], sizes[in_case])
            found[case] = CaseCoverage(masked, _reached(is_covered, sizes))
    return found


def _reached(is_covered: Shaped[np.ndarray, "n"], sizes: Shaped[np.ndarray, "n"]) -> Reached:
    """Returns the means over some rows."""
    if not len(sizes):
        return Reached(0, np.nan, np.nan)
    return Reached(len(sizes), float(is_covered.mean()), float(sizes.mean()))


def confidences(task: Task, logits: AdjustedLogits) -> Float[np.ndarray, "N"]:
    """Returns the probability that a classifier gives to its own prediction for each row.

    With several labels, that is the probability that every label is decided rightly.
    """
    probabilities = objectives.probabilities(task, logits.for_probabilities)
    predicted = objectives.decide(task, logits.for_decisions)
    if task.kind == "multi_label":
        return np.where(predicted, probabilities, 1 - probabilities).prod(axis=1)
    return probabilities[np.arange(len(predicted)), predicted]
