"""Makes sets of classes, or intervals, that hold the truth at a chosen rate in each missing case.

This is split conformal prediction with one group for each case (Mondrian conformal prediction).
A nonconformity score says how badly an answer fits a prediction. Of the n scores of the held-out
rows' true answers, the one of rank ⌈(n + 1) · coverage⌉ is the threshold, and a new row gets every
answer whose score is within it. If the new row is exchangeable with the held-out ones, its truth is
among those answers with at least that probability, whatever the model.

    task             score of an answer
    one class        -log of its probability, or 0 for the predicted class
    several labels   the highest such score among the labels, so that a set holds all of them
    regression       the absolute error, on the scale of `error_scale.py`

An export imports this module, so it needs neither Flax nor the run.
"""

import bisect
import dataclasses
import decimal
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from mmprompt_jax.evaluation.error_scale import ErrorScale
from mmprompt_jax.evaluation.stored_form import reading_version
from mmprompt_jax.runs.calibration import AdjustedLogits
from mmprompt_jax.tasks import metrics, objectives

if TYPE_CHECKING:
    from mmprompt_jax.evaluation.held_out import HeldOut

VERSION = 1
# Thresholds are kept for these coverages, in thousandths. Any other is rounded up to the next.
LEVELS = tuple(sorted([*range(10, 1000, 10), 975, 995, 999]))
# Rows that really lack an input may differ from those that had it hidden. From this many on, they
# alone set their case's threshold.
ENOUGH_NATURAL_ROWS = 100
COMMON_SHARE = 0.1  # A case with this share of the rows must have enough of them for a coverage.
# An exact threshold could give away one row's label. Rounding it up keeps the coverage.
_ROUNDING = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)


@dataclasses.dataclass(frozen=True)
class Quantiles:
    """Holds the conformal quantiles of some rows' nonconformity scores.

    Attributes:
        rows: The number of scores.
        thresholds: The quantile for each of `LEVELS`, as far up as there are enough rows.
    """

    rows: int = 0
    thresholds: tuple[float, ...] = ()

    @classmethod
    def of(cls, scores: Float[np.ndarray, "n"]) -> "Quantiles":
        """Returns the quantiles of these scores."""
        ranks = np.ceil((len(scores) + 1) * np.array(LEVELS) / 1000).astype(int)
        thresholds = np.sort(scores)[ranks[ranks <= len(scores)] - 1]
        rounded = [float(_ROUNDING.create_decimal(value)) for value in thresholds.tolist()]
        return cls(len(scores), tuple(rounded))

    def at(self, coverage: float) -> float:
        """Returns the threshold for a coverage, or NaN if there are too few rows for it."""
        level = _level_of(coverage)
        return self.thresholds[level] if level < len(self.thresholds) else np.nan


@dataclasses.dataclass(frozen=True)
class Conformal:
    """Turns predictions into sets or intervals. It holds quantiles, and nothing of a single row.

    A rare case may have too few held-out rows for a coverage, or none. Its rows then get the set or
    interval of a model that ignores the inputs, joined with their own prediction. That keeps the
    coverage, since it needs no rows of that case, but it is wide.

    Attributes:
        by_case: The quantiles of each case that any held-out row shows.
        scarcest_case: Of the common cases, the one with the fewest rows. It limits the coverage.
        scarcest_name: That case's name.
        prior_logits: The logits of the model that ignores the inputs.
        of_prior: The quantiles of that model, from all the held-out rows.
        scale: How a regression's errors are measured.
    """

    by_case: Mapping[int, Quantiles]
    scarcest_case: int
    scarcest_name: str
    prior_logits: tuple[float, ...]
    of_prior: Quantiles
    scale: ErrorScale

    @classmethod
    def fit(cls, held_out: "HeldOut") -> "Conformal":
        """Returns the conformal predictor that a run's held-out rows calibrate."""
        task = held_out.task
        labels = held_out.labels[held_out.has_known_answer]
        scale = ErrorScale.of(labels) if task.kind == "regression" else ErrorScale()
        by_case = {}
        for case in held_out.scored_cases:
            rows = held_out.in_case(case)
            scores = nonconformity(task, rows.logits, rows.labels, scale)
            if case != missing.COMPLETE and rows.is_natural.sum() >= ENOUGH_NATURAL_ROWS:
                scores = scores[rows.is_natural]
            by_case[case] = Quantiles.of(scores)

        sizes = np.bincount(held_out.cases)
        common_cases = np.flatnonzero(sizes >= min(COMMON_SHARE * sizes.sum(), sizes.max()))
        scarcest = min(common_cases.tolist(), key=lambda case: by_case[case].rows)

        prior_logits = tuple(held_out.prior_logits.tolist())
        prior_scores = nonconformity(task, _repeated(prior_logits, len(labels)), labels, scale)
        name = missing.case_names(held_out.modalities)[scarcest]
        return cls(by_case, scarcest, name, prior_logits, Quantiles.of(prior_scores), scale)

    @property
    def highest_coverage(self) -> float:
        """The highest coverage that there are enough held-out rows for, or 0 if there is none."""
        level_count = len(self.by_case[self.scarcest_case].thresholds)
        return LEVELS[level_count - 1] / 1000 if level_count else 0.0

    def check(self, coverage: float) -> None:
        """Raises a `UserError` unless this is a coverage that there are enough rows for."""
        if not (isinstance(coverage, numbers.Real) and 0 < coverage < 1):
            raise UserError(
                f"The coverage must be a number between 0 and 1, such as 0.9, not {coverage!r:.40}."
            )
        level = _level_of(coverage)
        scarcest = self.by_case[self.scarcest_case]
        if level < len(scarcest.thresholds):
            return
        if level < len(LEVELS):
            rows_needed = int(np.ceil(LEVELS[level] / (1000 - LEVELS[level])))
            cause = (
                f"needs at least {rows_needed:,} held-out rows in each common case, and the case "
                f"{self.scarcest_name} has {scarcest.rows:,}"
            )
        else:
            cause = "is more than can be promised"
        raise UserError(
            f"A coverage of {coverage} {cause}. This model allows up to {self.highest_coverage:g}."
        )

    def sets(
        self, task: Task, logits: AdjustedLogits, cases: Int[np.ndarray, "N"], coverage: float
    ) -> Bool[np.ndarray, "N C"]:
        """Returns flags for the classes in each row's set, which always holds the prediction."""
        thresholds = self._thresholds(cases, coverage)[:, None]
        scores = _class_scores(task, logits)
        prior_scores = _class_scores(task, _repeated(self.prior_logits, 1))
        without_rows = (prior_scores <= self.of_prior.at(coverage)) | (scores == 0)
        return np.where(np.isnan(thresholds), without_rows, scores <= thresholds)

    def intervals(
        self, task: Task, logits: AdjustedLogits, cases: Int[np.ndarray, "N"], coverage: float
    ) -> Float[np.ndarray, "N 2"]:
        """Returns the low and the high end of each row's interval, which holds the prediction."""
        radii = self._thresholds(cases, coverage)
        predicted = objectives.decide(task, logits.for_decisions)
        prior_value = objectives.decide(task, np.array([self.prior_logits]))
        is_without_rows = np.isnan(radii)
        centres = np.where(is_without_rows, prior_value, predicted)
        radii = np.where(is_without_rows, self.of_prior.at(coverage), radii)
        low, high = self.scale.within(centres, radii).T
        return np.stack([np.minimum(low, predicted), np.maximum(high, predicted)], axis=1)

    def notes(self, cases: Int[np.ndarray, "N"], coverage: float) -> list[str]:
        """Returns for each row a clause if its case has too few held-out rows, and else ""."""
        note = (
            "too few held-out rows lack just these inputs, so the set or interval goes by the "
            "training labels alone, and is wide"
        )
        return [note if np.isnan(value) else "" for value in self._thresholds(cases, coverage)]

    def _thresholds(self, cases: Int[np.ndarray, "N"], coverage: float) -> Float[np.ndarray, "N"]:
        """Returns each row's threshold, or NaN where its case has too few held-out rows."""
        self.check(coverage)
        distinct, inverse = np.unique(cases, return_inverse=True)
        quantiles = [self.by_case.get(case, Quantiles()) for case in distinct.tolist()]
        return np.array([each.at(coverage) for each in quantiles], float)[inverse]

    def to_json(self) -> dict[str, Any]:
        """Returns the predictor as a JSON object, which `from_json` turns back."""

        def stored(quantiles: Quantiles) -> dict[str, Any]:
            """Returns one set of quantiles as a JSON object."""
            return {"rows": quantiles.rows, "thresholds": list(quantiles.thresholds)}

        return {
            "version": VERSION,
            "by_case": {str(case): stored(each) for case, each in self.by_case.items()},
            "scarcest_case": self.scarcest_case,
            "scarcest_name": self.scarcest_name,
            "prior_logits": list(self.prior_logits),
            "of_prior": stored(self.of_prior),
            "scale": dataclasses.asdict(self.scale),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Conformal":
        """Returns what `to_json` stored, or raises a `UserError` if it is damaged or too new."""

        def restored(stored: Mapping[str, Any]) -> Quantiles:
            """Returns the quantiles in a JSON object."""
            return Quantiles(int(stored["rows"]), tuple(map(float, stored["thresholds"])))

        with reading_version(content, VERSION, "conformal thresholds"):
            by_case = {int(case): restored(each) for case, each in content["by_case"].items()}
            if content["scarcest_case"] not in by_case:
                raise KeyError(content["scarcest_case"])
            return cls(
                by_case,
                content["scarcest_case"],
                content["scarcest_name"],
                tuple(map(float, content["prior_logits"])),
                restored(content["of_prior"]),
                ErrorScale(**content["scale"]),
            )


def nonconformity(
    task: Task, logits: AdjustedLogits, labels: Shaped[np.ndarray, "N ..."], scale: ErrorScale
) -> Float[np.ndarray, "N"]:
    """Returns the score of each row's true answer: the lowest threshold that would cover it."""
    if task.kind == "regression":
        return scale.errors(objectives.decide(task, logits.for_decisions), labels)
    return np.where(metrics.flags(task, labels), _class_scores(task, logits), 0).max(axis=1)


def _class_scores(task: Task, logits: AdjustedLogits) -> Float[np.ndarray, "N C"]:
    """Returns each class's nonconformity score, which is 0 for those that every set holds.

    These are the predicted classes, or the likeliest if none is predicted. Counting them in the
    score makes the sets smaller than adding them to the finished sets would.
    """
    scores = -objectives.log_probabilities(task, logits.for_probabilities)
    is_predicted = metrics.flags(task, objectives.decide(task, logits.for_decisions))
    scores[is_predicted] = 0
    without_prediction = np.flatnonzero(~is_predicted.any(axis=1))
    scores[without_prediction, scores[without_prediction].argmin(axis=1)] = 0
    return scores


def _repeated(logits: tuple[float, ...], rows: int) -> AdjustedLogits:
    """Returns the same logits for each of so many rows."""
    table = np.broadcast_to(logits, (rows, len(logits)))
    return AdjustedLogits(table, table)


def _level_of(coverage: float) -> int:
    """Returns the position in `LEVELS` of the lowest level that is at least this coverage."""
    return bisect.bisect_left(LEVELS, round(1000 * float(coverage), 3))
