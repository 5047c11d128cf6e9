"""Calibrates each learner's scores, and weighs the learners for the inputs that a row has.

    logits = prior + sum over the learners l that can read the row of  weight_l * evidence_l
    weight_l = base_l * exp(sum over the absent inputs m of  absence_ml)

A learner's evidence is what its calibrated logits add to the prior's. All of this is fitted on
held-out scores, so the weights and the probabilities suit rows that were never seen.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy
from jaxtyping import Bool, Float

from mmprompt_jax.methods.stack.learner import AnyArray, Arrays, Labels

# These keep the fitted numbers near their starting values where there are few rows.
OFFSET_PENALTY = 0.1
BASE_PENALTY = 4.0
ABSENCE_PENALTY = 1.0
MAX_ITERATIONS = 60

Objective = Callable[[Float[np.ndarray, "P"]], tuple[float, Float[np.ndarray, "P"]]]


def fit_calibration(
    scores: Float[np.ndarray, "N C"], labels: Labels, prior: Float[np.ndarray, "C"]
) -> Arrays:
    """Returns the "spread", "slopes" and "offsets" with which `evidence` has the least loss."""
    spread = np.float32(scores.std() + 1e-6)
    halves = _halves(scores / spread)
    labels = _smoothed(labels)

    def objective(values: Float[np.ndarray, "2+C"]) -> tuple[float, Float[np.ndarray, "2+C"]]:
        slopes, offsets = np.split(values, [2])
        loss, gradient = labels.loss_and_gradient(prior + halves @ slopes + offsets)
        slope_gradient = gradient.ravel() @ halves.reshape(-1, 2)
        offset_gradient = gradient.sum(0) + 2 * OFFSET_PENALTY * offsets
        loss += OFFSET_PENALTY * offsets @ offsets
        return loss, np.concatenate([slope_gradient, offset_gradient])

    # A negative slope could only fit noise: a held-out mean is always a little off the other way.
    bounds = [(0, None)] * 2 + [(None, None)] * len(prior)
    slopes, offsets = np.split(_minimize(objective, np.zeros(len(bounds)), bounds), [2])
    return {"spread": spread, "slopes": slopes, "offsets": offsets}


def evidence(calibration: Arrays, scores: Float[AnyArray, "N C"]) -> Float[AnyArray, "N C"]:
    """Returns what a learner's scores add to the prior's logits."""
    halves = _halves(scores / calibration["spread"])
    return (halves * calibration["slopes"]).sum(-1) + calibration["offsets"]


def fit_weights(
    evidences: Float[np.ndarray, "N L C"],
    present: Bool[np.ndarray, "N M"],
    labels: Labels,
    prior: Float[np.ndarray, "C"],
) -> Arrays:
    """Returns the "base" [L] and "absence" [M, L] with which the mixture has the least loss.

    Args:
        evidences: Each learner's held-out evidence, which is 0 where it cannot read the row.
        present: The inputs that each row shows.
        labels: The rows' labels.
        prior: The logits without any evidence.
    """
    learner_count = evidences.shape[1]
    absent = (~present).astype(float)
    equal_share = 1 / learner_count
    labels = _smoothed(labels)

    def unpacked(values: Float[np.ndarray, "P"]) -> Arrays:
        base, absence = np.split(values, [learner_count])
        return {"base": base, "absence": absence.reshape(-1, learner_count)}

    def objective(values: Float[np.ndarray, "P"]) -> tuple[float, Float[np.ndarray, "P"]]:
        base, absence = unpacked(values).values()
        factors = np.exp(absent @ absence)
        logits = prior + np.einsum("nl,nlc->nc", base * factors, evidences)
        loss, logit_gradient = labels.loss_and_gradient(logits)
        loss += BASE_PENALTY * np.square(base - equal_share).sum()
        loss += ABSENCE_PENALTY * np.square(absence).sum()
        gradient = np.einsum("nc,nlc->nl", logit_gradient, evidences) * factors
        base_gradient = gradient.sum(0) + 2 * BASE_PENALTY * (base - equal_share)
        absence_gradient = absent.T @ gradient * base + 2 * ABSENCE_PENALTY * absence
        return loss, np.concatenate([base_gradient, absence_gradient.ravel()])

    absence_count = present.shape[1] * learner_count
    start = np.concatenate([np.full(learner_count, equal_share), np.zeros(absence_count)])
    bounds = [(0, None)] * learner_count + [(-3, 3)] * absence_count
    return unpacked(_minimize(objective, start, bounds))


def weights(mixture: Arrays, present: Bool[AnyArray, "N M"]) -> Float[AnyArray, "N L"]:
    """Returns each learner's weight in rows that show these inputs."""
    xp = present.__array_namespace__()
    return mixture["base"] * xp.exp((~present).astype(np.float32) @ mixture["absence"])


def _halves(scores: Float[AnyArray, "N C"]) -> Float[AnyArray, "N C 2"]:
    """Splits scores smoothly into a negative and a positive part, which add up to them.

    Each part gets its own slope. A ridge regression is linear in a label's probability, so with one
    slope its high scores would be too high as log-odds.
    """
    xp = scores.__array_namespace__()
    magnitude = xp.sqrt(scores**2 + 1)
    return xp.stack([scores - magnitude, scores + magnitude], axis=-1) / 2


def _smoothed(labels: Labels) -> Labels:
    """Moves flags towards their mean by about one row's worth, as Platt scaling does.

    Held-out scores that make no mistake would otherwise be calibrated to certainty.
    """
    if labels.task.kind == "regression":
        return labels
    share = 2 / (labels.weights.sum() + 2)
    return dataclasses.replace(labels, values=(1 - share) * labels.values + share * labels.mean)


def _minimize(
    objective: Objective, start: Float[np.ndarray, "P"], bounds: list[tuple]
) -> Float[np.ndarray, "P"]:
    options = {"maxiter": MAX_ITERATIONS, "ftol": 1e-7}
    result = scipy.optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return result.x.astype(np.float32)
