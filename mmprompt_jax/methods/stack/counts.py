"""Fits a ridge regression on which terms a row has: words and word pairs, or categories.

An encoder blurs names and rare words, which often decide a label. The words here are the tokens of
the text's tokenizer. Each term is weighted by its inverse document frequency, and a row has the
length 1. A term is known only if at least `MIN_ROWS` training rows have it.
"""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from data_pipelines.dataset import MIN_ROWS
from mmprompt_jax.methods.stack.learner import (
    CHUNK,
    NO_TERM,
    AnyArray,
    Arrays,
    Fit,
    Labels,
    Reading,
    in_chunks,
)
from mmprompt_jax.methods.stack.search import search_sorted

MAX_TERMS = 40_000  # Of single terms, and of pairs. Its square must fit a 32-bit integer.
MAX_WEIGHTS = 2**21  # With many classes, fewer terms are kept, so that the model stays small.
PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)  # Tried in this order, until the error rises.
TOLERANCE = 0.01  # The relative residual at which conjugate gradients stop.


def fit(reading: Reading, labels: Labels, is_text: bool) -> Fit | None:
    """Fits the regression, with pairs for a text. Returns None if no term is common enough."""
    assert reading.terms is not None
    limit = min(MAX_TERMS, MAX_WEIGHTS // labels.values.shape[1])
    arrays = _known_terms(reading.terms, limit, is_text)
    if not len(arrays["terms"]):
        return None

    # Padded rows take many times the memory of sparse ones, so they are made a few at a time.
    chunks = np.split(reading.terms, range(CHUNK, len(labels), CHUNK))
    column_count = len(arrays["terms"]) + len(arrays.get("pairs", ()))
    row_counts = np.zeros(column_count, int)
    for terms in chunks:
        columns, is_counted = _columns(arrays, terms)
        np.add.at(row_counts, columns[is_counted], 1)
    arrays["idf"] = (1 + np.log(len(labels) / row_counts)).astype(np.float32)
    features = scipy.sparse.vstack([_features(arrays, terms) for terms in chunks], format="csr")

    arrays["weights"], held_out = _cross_validated_ridge(features, labels)
    return Fit(arrays, held_out)


def predict(arrays: Arrays, reading: Reading) -> Float[AnyArray, "N C"]:
    """Returns each row's score for each class."""
    columns, is_counted = _columns(arrays, reading.terms)
    values = _unit_values(arrays["idf"], columns, is_counted)
    return (values[..., None] * arrays["weights"][columns]).sum(1)


def _known_terms(terms: Int[np.ndarray, "N T"], limit: int, is_text: bool) -> Arrays:
    """Returns the up to `limit` commonest "terms", and for a text as many "pairs" if it has any."""
    # Copies of a text count once, or its word pairs would spell it out.
    counted = np.unique(terms, axis=0) if is_text else terms
    known = _common_values(counted, limit)
    if not (is_text and len(known)):
        return {"terms": known}
    codes = in_chunks(lambda rows: _pair_codes(_positions(known, counted[rows])), len(counted))
    pairs = _common_values(codes, limit)
    return {"terms": known, "pairs": pairs} if len(pairs) else {"terms": known}


def _features(arrays: Arrays, terms: Int[np.ndarray, "n T"]) -> "scipy.sparse.csr_array":
    """Returns the values of some rows' terms and pairs, with a column for each that is known."""
    columns, is_counted = _columns(arrays, terms)
    values = _unit_values(arrays["idf"], columns, is_counted)
    rows = np.nonzero(is_counted)[0].astype(np.int32)  # SciPy then keeps 32-bit indices.
    entries = values[is_counted], (rows, columns[is_counted])
    return scipy.sparse.csr_array(entries, shape=(len(terms), len(arrays["idf"])))


def _distinct(values: Int[AnyArray, "N T"]) -> tuple[Int[AnyArray, "N T"], Bool[AnyArray, "N T"]]:
    """Returns each row's values in order, and marks the first of each that is not `NO_TERM`."""
    xp = values.__array_namespace__()
    ordered = xp.sort(values, axis=1)
    previous = xp.pad(ordered[:, :-1], ((0, 0), (1, 0)), constant_values=NO_TERM)
    return ordered, ordered != previous


def _common_values(values: Int[np.ndarray, "N T"], limit: int) -> Int[np.ndarray, "V"]:
    """Returns, in order, the up to `limit` commonest values that at least `MIN_ROWS` rows have."""
    ordered, is_first = _distinct(values)
    distinct, row_counts = np.unique(ordered[is_first], return_counts=True)
    commonest = np.argsort(-row_counts, kind="stable")[:limit]
    return np.sort(distinct[commonest[row_counts[commonest] >= MIN_ROWS]]).astype(np.int32)


def _positions(known: Int[AnyArray, "V"], values: Int[AnyArray, "N T"]) -> Int[AnyArray, "N T"]:
    """Returns where each value is among the sorted `known` ones, or `NO_TERM`."""
    xp = values.__array_namespace__()
    positions = search_sorted(known, values).clip(max=len(known) - 1).astype(np.int32)
    return xp.where(known[positions] == values, positions, NO_TERM)


def _pair_codes(positions: Int[AnyArray, "N T"]) -> Int[AnyArray, "N T-1"]:
    """Returns a number for each pair of neighbours, or `NO_TERM` where either is unknown."""
    first = positions[:, :-1]
    second = positions[:, 1:]
    is_known = (first != NO_TERM) & (second != NO_TERM)
    return positions.__array_namespace__().where(is_known, first * MAX_TERMS + second, NO_TERM)


def _columns(
    arrays: Arrays, terms: Int[AnyArray, "N T"]
) -> tuple[Int[AnyArray, "N K"], Bool[AnyArray, "N K"]]:
    """Returns the columns of a row's terms and pairs, and which count: each known one, once."""
    xp = terms.__array_namespace__()
    columns = _positions(arrays["terms"], terms)
    if "pairs" in arrays:
        pairs = _positions(arrays["pairs"], _pair_codes(columns))
        pair_columns = xp.where(pairs == NO_TERM, NO_TERM, len(arrays["terms"]) + pairs)
        columns = xp.concatenate([columns, pair_columns], axis=1)
    return _distinct(columns)


def _unit_values(
    idf: Float[AnyArray, "V"], columns: Int[AnyArray, "N K"], is_counted: Bool[AnyArray, "N K"]
) -> Float[AnyArray, "N K"]:
    """Returns the value of each of a row's columns, scaled so that the row has the length 1."""
    values = idf[columns] * is_counted
    return values / ((values**2).sum(1, keepdims=True) + 1e-12) ** 0.5


def _cross_validated_ridge(
    features: "scipy.sparse.csr_array", labels: Labels
) -> tuple[Float[np.ndarray, "V C"], Float[np.ndarray, "N C"]]:
    """Returns the solution on all rows, and the held-out scores, at the best of `PENALTIES`."""
    targets = labels.standardized
    weights = labels.weights.astype(np.float32)[:, None]
    held_out_sets = labels.held_out_sets
    zeros = np.zeros((features.shape[1], targets.shape[1]), np.float32)
    fold_solutions = [zeros] * len(held_out_sets)

    least_error = np.inf
    for penalty in PENALTIES:
        held_out = np.zeros_like(targets)
        for fold, rows in enumerate(held_out_sets):
            fold_solutions[fold] = _solve(
                features[~rows], targets[~rows], weights[~rows], penalty, fold_solutions[fold]
            )
            held_out[rows] = features[rows] @ fold_solutions[fold]
        error = (weights * (held_out - targets) ** 2).sum()
        if error >= least_error:
            break
        least_error = error
        best_penalty = penalty
        best_held_out = held_out
    start = np.mean(fold_solutions, axis=0)
    return _solve(features, targets, weights, best_penalty, start), best_held_out


def _solve(
    features: "scipy.sparse.csr_array",
    targets: Float[np.ndarray, "N C"],
    weights: Float[np.ndarray, "N 1"],
    penalty: float,
    start: Float[np.ndarray, "V C"],
) -> Float[np.ndarray, "V C"]:
    """Solves a weighted ridge regression by conjugate gradients, for all classes at once."""

    def multiply(flat: Float[np.ndarray, "VC"]) -> Float[np.ndarray, "VC"]:
        solution = flat.reshape(start.shape)
        return (features.T @ (weights * (features @ solution)) + penalty * solution).ravel()

    operator = scipy.sparse.linalg.LinearOperator(
        (start.size, start.size), multiply, dtype=np.float32
    )
    moments = features.T @ (weights * targets)
    solution, _ = scipy.sparse.linalg.cg(
        operator, moments.ravel(), start.ravel(), rtol=TOLERANCE, maxiter=200
    )
    return solution.reshape(start.shape)
