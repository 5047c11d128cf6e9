"""Estimates how much a row's prediction would gain from each input that the row lacks.

Held-out rows that have an input are predicted with it and without it. That shows what share of the
model's doubt about each class the input removes, in each missing case. A new row's gain is its own
doubt about each class, p (1 - p), times those shares. So a row gains little if the model is already
sure, or if it wavers between classes that the input does not tell apart.

A regression has no probabilities. Its gain is the mean fall in the absolute error among held-out
rows with a similarly low, middling or high prediction.

An export imports this module, so it needs neither Flax nor the run.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines.dataset import Task
from mmprompt_jax.evaluation.stored_form import reading_version
from mmprompt_jax.runs.calibration import AdjustedLogits
from mmprompt_jax.tasks import metrics, objectives

if TYPE_CHECKING:
    from mmprompt_jax.evaluation.held_out import CaseRows, HeldOut

VERSION = 1
MIN_ROWS = 10  # With fewer, a case takes an input's shares from all the cases together.
PRIOR_ROWS = 10  # Each class's share is shrunk to that of all classes, as if by so many more rows.
# What a gain measures, by the kind of task.
MEANING = {
    "single_label": "the expected rise in the probability of the true class",
    "multiple_choice": "the expected rise in the probability of the right choice",
    "multi_label": "the expected rise in the probability of the truth, summed over the labels",
    "regression": "the expected fall in the absolute error",
}
_KNOTS = np.array([-1.0, 0.0, 1.0])  # A low, a middling and a high output of a regression.

Shares = tuple[float, ...]  # One for each column of `_doubts`.


class _Evidence(NamedTuple):
    """Holds sums over the held-out rows that were predicted both without an input and with it."""

    rows: int
    doubts: Float[np.ndarray, "K"]  # Without the input.
    improvements: Float[np.ndarray, "K"]

    def plus(self, other: "_Evidence") -> "_Evidence":
        """Returns the sums over the rows of both."""
        return _Evidence(
            self.rows + other.rows,
            self.doubts + other.doubts,
            self.improvements + other.improvements,
        )

    def shares(self) -> Shares:
        """Returns the improvement for each unit of doubt in each column, shrunk to their mean."""
        total_doubt = max(self.doubts.sum(), 1e-9)
        mean_share = self.improvements.sum() / total_doubt
        prior_doubt = PRIOR_ROWS * total_doubt / self.rows
        shares = (self.improvements + prior_doubt * mean_share) / (self.doubts + prior_doubt)
        return tuple(shares.tolist())


@dataclasses.dataclass(frozen=True)
class GainModel:
    """Predicts the gain from each absent input. It holds averages, and nothing of a single row.

    Attributes:
        by_case: For each input, its shares in each case that lacks it and has enough rows.
        pooled: For each input, its shares over all such cases together, or None if too few
            held-out rows have it.
    """

    by_case: tuple[Mapping[int, Shares], ...]
    pooled: tuple[Shares | None, ...]

    @classmethod
    def fit(cls, held_out: "HeldOut") -> "GainModel":
        """Returns the model that a run's held-out rows teach."""
        rows_by_case = {case: held_out.in_case(case) for case in held_out.scored_cases}
        by_case = []
        pooled = []
        for bit in range(len(held_out.modalities)):
            evidence = {}
            for case, without_input in rows_by_case.items():
                with_input = rows_by_case.get(case & ~(1 << bit))
                if case >> bit & 1 and with_input is not None:
                    evidence[case] = _compare(held_out.task, without_input, with_input)
            enough = [case for case in evidence if evidence[case].rows >= MIN_ROWS]
            by_case.append({case: evidence[case].shares() for case in enough})
            total = functools.reduce(_Evidence.plus, evidence.values()) if enough else None
            pooled.append(total.shares() if total else None)
        return cls(tuple(by_case), tuple(pooled))

    def gains(
        self, task: Task, logits: AdjustedLogits, cases: Int[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N M"]:
        """Returns each row's expected gain from each input, in the units that `MEANING` names.

        A gain is never negative. It is NaN for an input that the row has, or that too few held-out
        rows had.
        """
        doubts = _doubts(task, logits.for_probabilities)
        gains = np.full((len(cases), len(self.pooled)), np.nan)
        for case in np.unique(cases).tolist():
            rows = cases == case
            for bit, pooled_shares in enumerate(self.pooled):
                shares = self.by_case[bit].get(case, pooled_shares)
                if case >> bit & 1 and shares is not None:
                    gains[rows, bit] = np.maximum(doubts[rows] @ shares, 0)
        return gains

    def to_json(self) -> dict[str, Any]:
        """Returns the model as a JSON object, which `from_json` turns back."""
        inputs = []
        for shares_by_case, pooled in zip(self.by_case, self.pooled, strict=True):
            by_case = {str(case): list(shares) for case, shares in shares_by_case.items()}
            inputs.append({"by_case": by_case, "pooled": list(pooled) if pooled else None})
        return {"version": VERSION, "inputs": inputs}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "GainModel":
        """Returns what `to_json` stored, or raises a `UserError` if it is damaged or too new."""
        by_case = []
        pooled = []
        with reading_version(content, VERSION, "gains"):
            for stored in content["inputs"]:
                entries = stored["by_case"].items()
                by_case.append({int(case): tuple(map(float, shares)) for case, shares in entries})
                pooled.append(tuple(map(float, stored["pooled"])) if stored["pooled"] else None)
        return cls(tuple(by_case), tuple(pooled))


def to_collect(gains: Float[np.ndarray, "N M"], modalities: Sequence[str]) -> list[str | None]:
    """Returns the name of each row's absent input with the most gain, or None if it has none."""
    return [None if np.isnan(row).all() else modalities[int(np.nanargmax(row))] for row in gains]


def _compare(task: Task, without_input: "CaseRows", with_input: "CaseRows") -> _Evidence:
    """Returns what an input did for the rows that were predicted both without it and with it."""
    _, first, second = np.intersect1d(
        without_input.positions, with_input.positions, return_indices=True
    )
    labels = without_input.labels[first]
    before = without_input.logits.for_probabilities[first]
    after = with_input.logits.for_probabilities[second]
    doubts = _doubts(task, before)
    improvements = _errors(task, before, labels) - _errors(task, after, labels)
    if task.kind == "regression":  # A row's one error is divided between the knots beside it.
        improvements = improvements * doubts
    return _Evidence(len(labels), doubts.sum(axis=0), improvements.sum(axis=0))


def _doubts(task: Task, logits: Float[np.ndarray, "N C"]) -> Float[np.ndarray, "N K"]:
    """Returns each class's p (1 - p), or a regression's weights for interpolating at `_KNOTS`."""
    if task.kind == "regression":
        outputs = logits.clip(_KNOTS[0], _KNOTS[-1])
        return np.maximum(1 - np.abs(outputs - _KNOTS), 0)
    probabilities = objectives.probabilities(task, logits)
    return probabilities * (1 - probabilities)


def _errors(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Float[np.ndarray, "N C"]:
    """Returns how far each class's probability, or a regression's value, is from the truth."""
    if task.kind == "regression":
        return np.abs(objectives.decide(task, logits) - labels)[:, None]
    errors = np.abs(objectives.probabilities(task, logits) - metrics.flags(task, labels))
    # Where one class is true, the probability that it lacks shows a second time in the others.
    return errors if task.kind == "multi_label" else errors / 2
