"""Fits the mixture on the learners' held-out scores, in the rows' own and in simulated cases."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from data_pipelines.dataset import MIN_ROWS
from mmprompt_jax.methods.stack import mixture, model
from mmprompt_jax.methods.stack.learner import Labels, Learner, Presence
from mmprompt_jax.methods.stack.model import LearnerName

MIN_WEIGHT = 0.01  # A learner that never has more is left out of the model.
MAX_MIXTURE_VALUES = 4_000_000  # Rows times learners times classes. Beyond it, rows are sampled.
SIMULATED_CASES = 2  # For each row with several inputs, when the weights are fitted.


def weigh(
    learners: Mapping[LearnerName, Learner],
    present: Presence,
    labels: Labels,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Returns the entries "learners" and "mixture", without the learners that add nothing."""
    prior = labels.prior
    sample_size = MAX_MIXTURE_VALUES // max(len(learners), 1) // len(prior)
    calibrated = _calibrated(learners, present, labels, sample_size, rng)
    if not calibrated:
        return {}

    sample = rng.permutation(len(labels))[: sample_size // (1 + SIMULATED_CASES)]
    evidences = []
    shown = []
    rows = []
    weights = []
    for view in _views_of(sample, present, rng):
        scores = {}
        for key in calibrated:
            scores[key] = learners[LearnerName.parse(key)].held_out(view.shown)[view.rows]
        evidences.append(model.evidences(calibrated, scores, view.shown[view.rows]))
        shown.append(view.shown[view.rows])
        rows.append(view.rows)
        weights.append(view.share * labels.weights[view.rows])
    all_shown = np.concatenate(shown)
    all_labels = dataclasses.replace(
        labels.take(np.concatenate(rows)), weights=np.concatenate(weights)
    )
    fitted = mixture.fit_weights(np.concatenate(evidences), all_shown, all_labels, prior)

    is_used = mixture.weights(fitted, all_shown).max(0) >= MIN_WEIGHT
    if not is_used.any():
        return {}
    used_keys = np.array(sorted(calibrated))[is_used].tolist()
    return {
        "learners": {key: calibrated[key] for key in used_keys},
        "mixture": {name: values[..., is_used] for name, values in fitted.items()},
    }


def _calibrated(
    learners: Mapping[LearnerName, Learner],
    present: Presence,
    labels: Labels,
    sample_size: int,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Returns the entry "learners" for those learners whose scores say anything."""
    calibrated = {}
    for name, learner in learners.items():
        rows = rng.permutation(np.flatnonzero(name.can_read(present)))[:sample_size]
        if len(rows) < MIN_ROWS:
            continue
        scores = learner.held_out(present)[rows]
        calibration = mixture.fit_calibration(scores, labels.take(rows), labels.prior)
        if calibration["slopes"].any():
            calibrated[str(name)] = {"arrays": learner.arrays, "calibration": calibration}
    return calibrated


class _View(NamedTuple):
    """Holds some rows in one missing case each, with the share of a row's weight there."""

    rows: Int[np.ndarray, "n"]
    shown: Presence  # For all the rows, and not only these.
    share: float


def _views_of(
    rows: Int[np.ndarray, "n"], present: Presence, rng: np.random.Generator
) -> Iterator[_View]:
    """Yields the rows as they are, and as much again in cases that hide some of their inputs."""
    yield _View(rows, present, 1.0)
    input_counts = present.sum(1)
    for _ in range(SIMULATED_CASES):
        # A row shows its first few inputs in a random order: at least one, but not all.
        order = np.where(present, rng.random(present.shape), np.inf).argsort(axis=1)
        places_in_order = order.argsort(axis=1)
        shown_counts = rng.integers(1, input_counts.clip(min=2))
        shown = present & (places_in_order < shown_counts[:, None])
        yield _View(rows[input_counts[rows] > 1], shown, 1 / SIMULATED_CASES)
