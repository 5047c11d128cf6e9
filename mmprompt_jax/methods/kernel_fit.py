"""Fits and applies one kernel expert: a kernel ridge regression and a vote of neighbours.

The regression has a Gaussian kernel and is made of a subset of the training rows, its anchors (the
Nyström approximation). With K the kernel between all rows and the anchors, and K_aa that among the
anchors, its coefficients solve (K^T K + penalty K_aa) a = K^T y. A row's leave-one-out prediction
is (f_i - h_i y_i) / (1 - h_i), where f_i is its fitted value and h_i its leverage. Rows that
belong together, a fold, are left out together: with H the fold's block of the hat matrix, their
predictions are (I - H)^-1 (f - H y).

The vote is the mean of the anchors' labels, weighted by softmax(cosine / temperature).
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Int

VOTE_TEMPERATURE = 0.06  # A neighbour's vote falls by a factor of e for so much less cosine.
PRIOR_VOTE = 1e-3  # The prior's share of the votes, which keeps their logarithm finite.
JITTER = 1e-4  # Equal anchors would otherwise leave the equations without one solution.
CHUNK = 2048  # Rows whose kernel values are held at once.

Expert = dict[str, Any]  # Holds the arrays that `fit` returns.


def fit(
    vectors: Float[np.ndarray, "N D"],
    labels: Float[np.ndarray, "N C"],
    task_kind: str,
    penalty: float,
    max_anchors: int,
    folds: Int[np.ndarray, "N"] | None = None,
) -> Expert:
    """Fits an expert on one input's training rows. All of them count, even if few are anchors.

    Args:
        vectors: The encoder's output for each row.
        labels: One-hot or multi-hot labels, or a regression's standardised value.
        task_kind: The task's kind, such as "multi_label".
        penalty: The ridge penalty.
        max_anchors: The most rows to keep as anchors.
        folds: A number that is equal for rows that are left out together. By default, each row is
            left out by itself.

    Returns:
        The "mean" and "scale" that standardise a vector; the standardised "anchors" and their
        "labels"; the labels' "prior"; the regression's "solution"; and as "held_out" each row's
        predictions without its fold, [N, C, 2], in the form that `predict` gives.
    """
    folds = np.arange(len(vectors)) if folds is None else folds
    mean = vectors.mean(0, dtype=float)
    scale = np.sqrt(vectors.var(0, dtype=float).sum()) + 1e-6
    prior = smoothed_mean(labels, task_kind)
    anchor_rows = np.random.default_rng(0).permutation(len(vectors))[:max_anchors]
    anchors = (vectors[anchor_rows] - mean) / scale
    expert = {
        "mean": mean,
        "scale": scale,
        "anchors": anchors,
        "labels": labels[anchor_rows],
        "prior": prior,
    }
    targets = labels - prior
    if task_kind != "regression":
        targets /= np.sqrt(prior * (1 - prior))

    def chunks(indices: Int[np.ndarray, "n"]) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields some of the indices at a time, with their rows' kernel values and cosines."""
        for start in range(0, len(indices), CHUNK):
            rows = indices[start : start + CHUNK]
            yield rows, *kernel_and_cosines((vectors[rows] - mean) / scale, anchors)

    # The anchors' kernel is not kept in a variable, since it can take gigabytes.
    normal_matrix = kernel_and_cosines(anchors, anchors)[0] + JITTER * np.eye(len(anchors))
    normal_matrix *= penalty
    right_side = np.zeros((len(anchors), targets.shape[1]))
    for rows, kernel, _ in chunks(np.arange(len(vectors))):
        normal_matrix += kernel.T @ kernel
        right_side += kernel.T @ targets[rows]
    cholesky = scipy.linalg.cholesky(normal_matrix, lower=True)
    expert["solution"] = scipy.linalg.cho_solve((cholesky, True), right_side)

    held_out = np.zeros((*targets.shape, 2))
    for indices in _whole_folds(folds):
        solution = None
        if len(indices) > CHUNK:  # One fold, whose block of the hat matrix may not fit in memory.
            solution = _solve_without(chunks(indices), normal_matrix, right_side, targets)
        for rows, kernel, cosines in chunks(indices):
            if solution is None:
                fitted = kernel @ expert["solution"]
                whitened = scipy.linalg.solve_triangular(cholesky, kernel.T, lower=True)
                regression = _leave_folds_out(fitted, targets[rows], whitened, folds[rows])
            else:
                regression = kernel @ solution
            cosines[folds[rows, None] == folds[anchor_rows]] = -np.inf
            held_out[rows] = np.stack([regression, _held_out_vote(expert, cosines, task_kind)], -1)
    expert["held_out"] = held_out
    return {name: np.asarray(values, np.float32) for name, values in expert.items()}


def _whole_folds(folds: Int[np.ndarray, "N"]) -> Iterator[Int[np.ndarray, "n"]]:
    """Yields the rows' indices in chunks that never divide a fold.

    A chunk has at most `CHUNK` rows, unless it is a single fold that is larger.
    """
    order = np.argsort(folds, kind="stable")
    fold_ends = np.cumsum(np.unique(folds, return_counts=True)[1])
    start = 0
    while start < len(order):
        later_ends = fold_ends[fold_ends > start]
        stop = later_ends[later_ends <= start + CHUNK].max(initial=later_ends[0])
        yield order[start:stop]
        start = stop


def _leave_folds_out(
    fitted: Float[np.ndarray, "n C"],
    targets: Float[np.ndarray, "n C"],
    whitened: Float[np.ndarray, "anchors n"],
    folds: Int[np.ndarray, "n"],
) -> Float[np.ndarray, "n C"]:
    """Returns what the regression predicts for each row if it is fitted without the row's fold.

    Args:
        fitted: The predictions of the regression on all rows.
        targets: The rows' targets.
        whitened: Has a column for each row. The products of two columns make the hat matrix.
        folds: The rows' folds, in ascending order.
    """
    # The leverage is the share that a row's own target has in its fitted value.
    leverage = np.square(whitened).sum(0)[:, None]
    predictions = (fitted - leverage * targets) / (1 - leverage)
    _, starts, sizes = np.unique(folds, return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        rows = slice(start, start + size)
        hat = whitened[:, rows].T @ whitened[:, rows]
        predictions[rows] = np.linalg.solve(np.eye(size) - hat, fitted[rows] - hat @ targets[rows])
    return predictions


def _solve_without(
    fold_chunks: Iterator[tuple[np.ndarray, ...]],
    normal_matrix: Float[np.ndarray, "anchors anchors"],
    right_side: Float[np.ndarray, "anchors C"],
    targets: Float[np.ndarray, "N C"],
) -> Float[np.ndarray, "anchors C"]:
    """Returns the regression's coefficients when it is fitted without one fold.

    `fold_chunks` yields that fold's rows with their kernel values, a chunk at a time.
    """
    for rows, kernel, _ in fold_chunks:
        normal_matrix = normal_matrix - kernel.T @ kernel
        right_side = right_side - kernel.T @ targets[rows]
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(normal_matrix), right_side)


def _held_out_vote(
    expert: Expert, cosines: Float[np.ndarray, "n anchors"], task_kind: str
) -> Float[np.ndarray, "n C"]:
    """Returns the vote on training rows, whose cosines to their own folds are minus infinity.

    The nearest neighbour has no vote either, since it is often a near copy that a new row would
    not have. A row that is left without voters gets 0. This overwrites the cosines.
    """
    cosines[np.arange(len(cosines)), cosines.argmax(1)] = -np.inf
    has_voters = np.isfinite(cosines).any(1)
    cosines[~has_voters] = 0
    return _vote(expert, cosines, task_kind) * has_voters[:, None]


def predict(expert: Expert, vectors: Float[Array, "B D"], task_kind: str) -> Float[Array, "B C 2"]:
    """Returns the regression's prediction and the neighbours' vote, stacked on the last axis.

    Both are relative to the prior, so 0 means that the input says nothing about a class.
    """
    standardized = (vectors - expert["mean"]) / expert["scale"]
    kernel, cosines = kernel_and_cosines(standardized, expert["anchors"])
    return jnp.stack([kernel @ expert["solution"], _vote(expert, cosines, task_kind)], -1)


def smoothed_mean(labels: Float[np.ndarray, "N C"], task_kind: str) -> Float[np.ndarray, "C"]:
    """Returns the mean label, with one imagined row that keeps a class's rate off 0 and 1."""
    imagined = 0.0 if task_kind == "regression" else 0.5
    return (labels.sum(0, dtype=float) + imagined) / (len(labels) + 1)


def kernel_and_cosines(vectors: Any, anchors: Any) -> tuple[Any, Any]:
    """Returns exp(-|v - a|² / 2) and cos(v, a) for all pairs, as [B, anchors], in NumPy or JAX."""
    xp = vectors.__array_namespace__()
    products = vectors @ anchors.T
    vector_squares = (vectors * vectors).sum(1)[:, None]
    anchor_squares = (anchors * anchors).sum(1)
    kernel = xp.exp(products - (vector_squares + anchor_squares) / 2)
    return kernel, products / xp.sqrt(vector_squares * anchor_squares + 1e-12)


def _vote(expert: Expert, cosines: Any, task_kind: str) -> Any:
    """Returns how far the anchors' weighted vote moves each class's logit from the prior's.

    It takes cosines [B, anchors] and returns [B, C], in NumPy or JAX.
    """
    xp = cosines.__array_namespace__()
    weights = xp.exp((cosines - cosines.max(1, keepdims=True)) / VOTE_TEMPERATURE)
    weights /= weights.sum(1, keepdims=True)

    def log_ratio_to_prior(labels: Any, prior: Any) -> Any:
        return xp.log(PRIOR_VOTE + (1 - PRIOR_VOTE) * (weights @ labels) / prior)

    labels = expert["labels"]
    prior = expert["prior"]
    if task_kind == "regression":
        return weights @ labels - prior
    if task_kind == "multi_label":
        return log_ratio_to_prior(labels, prior) - log_ratio_to_prior(1 - labels, 1 - prior)
    return log_ratio_to_prior(labels, prior)
