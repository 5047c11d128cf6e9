"""Fits a ridge regression on one input's vector, with a Gaussian kernel and a linear term.

The kernel compares a row with landmarks (the Nyström approximation). A landmark is the mean of five
near rows, and not a row itself. No row is in two landmarks, since means of overlapping groups could
be solved for the rows.
"""

import contextlib
import functools
import importlib

import numpy as np
import scipy
import threadpoolctl
from jaxtyping import Float

from data_pipelines.dataset import MIN_ROWS
from mmprompt_jax.methods.stack.learner import (
    AnyArray,
    Arrays,
    Fit,
    Labels,
    Reading,
    in_chunks,
    mean_and_scale,
    rounded,
)

MAX_LANDMARKS = 768
MAX_LINEAR_WIDTH = 1024  # Of a wider vector, the linear term reads so many principal components.
LINEAR_SHARE = 0.75  # The length of the linear features, where the kernel's have about 1.
PENALTIES = np.geomspace(1e-3, 1e4, 15, dtype=np.float32)
SMALLEST_EIGENVALUE = 1e-3  # Of the landmarks' kernel. Smaller ones would magnify rounding.
LAPACK_BLOCK = 64  # With a workspace for so many columns, LAPACK takes its faster, blocked way.


def fit(reading: Reading, labels: Labels, rng: np.random.Generator) -> Fit:
    """Fits the regression, at the penalty with the least held-out error."""
    mean, scale = mean_and_scale(reading.vectors)
    vectors = (reading.vectors - mean) / scale
    landmarks = rounded(_landmarks(vectors, rng))

    # In these coordinates, a plain ridge penalty is that of kernel ridge regression.
    among_landmarks = _kernel(landmarks, landmarks).astype(float)
    with _on_one_thread():
        eigenvalues, eigenvectors = scipy.linalg.eigh(among_landmarks, driver="evd")
    is_kept = eigenvalues > SMALLEST_EIGENVALUE
    whitening = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).astype(np.float32)
    directions = LINEAR_SHARE * _linear_directions(vectors)

    def features_of(rows: slice) -> Float[np.ndarray, "n F"]:
        similarities = _kernel(vectors[rows], landmarks)
        return np.hstack([similarities @ whitening, vectors[rows] @ directions])

    features = in_chunks(features_of, len(vectors))
    feature_means = features.mean(0, dtype=np.float64).astype(np.float32)
    features -= feature_means

    solution, held_out = _cross_validated_ridge(features, labels)
    kernel_part, linear_part = np.split(solution, [whitening.shape[1]])
    arrays = {
        "mean": mean,
        "scale": scale,
        "landmarks": landmarks,
        "weights": np.vstack([whitening @ kernel_part, directions @ linear_part]),
        "bias": -feature_means @ solution,
    }
    return Fit(arrays, held_out)


def predict(arrays: Arrays, reading: Reading) -> Float[AnyArray, "N C"]:
    """Returns each row's score for each class."""
    vectors = (reading.vectors - arrays["mean"]) / arrays["scale"]
    xp = vectors.__array_namespace__()
    features = xp.concatenate([_kernel(vectors, arrays["landmarks"]), vectors], axis=1)
    return features @ arrays["weights"] + arrays["bias"]


def _squared_distances(
    rows: Float[AnyArray, "N D"], others: Float[AnyArray, "L D"]
) -> Float[AnyArray, "N L"]:
    distances = -2 * rows @ others.T
    # NumPy adds in place, which saves two more arrays of this size.
    distances += (rows**2).sum(1)[:, None]
    distances += (others**2).sum(1)
    return distances


def _kernel(rows: Float[AnyArray, "N D"], others: Float[AnyArray, "L D"]) -> Float[AnyArray, "N L"]:
    return rows.__array_namespace__().exp(-_squared_distances(rows, others))


def _landmarks(
    vectors: Float[np.ndarray, "N D"], rng: np.random.Generator
) -> Float[np.ndarray, "L D"]:
    """Returns the means of disjoint groups of `MIN_ROWS` near rows, and the centre."""
    sample = vectors[rng.permutation(len(vectors))[: MAX_LANDMARKS * MIN_ROWS]]
    distances = _squared_distances(sample, sample)
    # Five copies of a row, such as one image under five questions, would have that row as a mean.
    is_free = ~np.tril(distances < 1e-4, -1).any(1)
    # The groups leave so many rows over, or the mean of all rows would give those few away.
    group_count = is_free.sum() // MIN_ROWS - 1

    landmarks = [np.zeros(vectors.shape[1], np.float32)]
    for _ in range(group_count):
        distances_to_free = np.where(is_free, distances[is_free.argmax()], np.inf)
        group = np.argpartition(distances_to_free, MIN_ROWS)[:MIN_ROWS]
        is_free[group] = False
        landmarks.append(sample[group].mean(0))
    return np.array(landmarks)


def _linear_directions(vectors: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "D d"]:
    """Returns orthonormal columns that span all that the linear term is to read."""
    if vectors.shape[1] <= MAX_LINEAR_WIDTH:
        return np.eye(vectors.shape[1], dtype=np.float32)
    from sklearn.utils.extmath import randomized_svd  # Predicting need not wait for it to load.

    _, _, components = randomized_svd(vectors, MAX_LINEAR_WIDTH, n_iter=1, random_state=0)
    return components.T


def _cross_validated_ridge(
    features: Float[np.ndarray, "N F"], labels: Labels
) -> tuple[Float[np.ndarray, "F C"], Float[np.ndarray, "N C"]]:
    """Returns the solution on all rows, and the held-out scores, at the best of `PENALTIES`."""
    targets = labels.standardized
    root_weights = np.sqrt(labels.weights).astype(np.float32)[:, None]
    held_out_sets = labels.held_out_sets
    fold_grams = []
    fold_moments = []
    for rows in held_out_sets:
        weighted = features[rows] * root_weights[rows]
        fold_grams.append(weighted.T @ weighted)
        fold_moments.append(weighted.T @ (targets[rows] * root_weights[rows]))
    gram = np.sum(fold_grams, axis=0)
    moments = np.sum(fold_moments, axis=0)

    fold_solutions = []
    errors = np.zeros(len(PENALTIES))
    for rows, fold_gram, fold_moment in zip(held_out_sets, fold_grams, fold_moments, strict=True):
        fold_solutions.append(_solutions(gram - fold_gram, moments - fold_moment))
        fold_features = features[rows]
        for number, solution in enumerate(fold_solutions[-1]):
            residuals = (fold_features @ solution - targets[rows]) * root_weights[rows]
            errors[number] += np.square(residuals).sum()

    best = errors.argmin()
    held_out = np.zeros_like(targets)
    for rows, solutions in zip(held_out_sets, fold_solutions, strict=True):
        held_out[rows] = features[rows] @ solutions[best]
    return _solutions(gram, moments)[best], held_out


def _solutions(
    gram: Float[np.ndarray, "F F"], moments: Float[np.ndarray, "F C"]
) -> list[Float[np.ndarray, "F C"]]:
    """Solves (gram + penalty I) w = moments for each of `PENALTIES`, with one decomposition.

    If gram = Q T Q' with Q orthogonal, then w = Q (T + penalty I)^-1 Q' moments. A tridiagonal T
    is quick to solve, and takes half as long to find as a diagonal one.
    """
    basis, diagonal, off_diagonal = _tridiagonal_form(gram)
    (least_eigenvalue,) = scipy.linalg.eigvalsh_tridiagonal(diagonal, off_diagonal, "i", (0, 0))
    diagonal -= min(least_eigenvalue, 0)  # Rounding can make it negative, and cancel a penalty.
    above = np.pad(off_diagonal, (1, 0))
    below = np.pad(off_diagonal, (0, 1))
    rotated = basis.T @ moments
    solutions = [
        scipy.linalg.solve_banded((1, 1), [above, diagonal + penalty, below], rotated)
        for penalty in PENALTIES
    ]
    return np.hsplit(basis @ np.hstack(solutions), len(PENALTIES))


def _tridiagonal_form(
    matrix: Float[np.ndarray, "F F"],
) -> tuple[Float[np.ndarray, "F F"], Float[np.ndarray, "F"], Float[np.ndarray, "F-1"]]:
    """Returns an orthogonal Q, and the diagonal and off-diagonal of Q' matrix Q.

    The matrix must be symmetric. `scipy.linalg.hessenberg` would make no use of that.
    """
    reduce, multiply_out = scipy.linalg.get_lapack_funcs(("sytrd", "orghr"), [matrix])
    workspace = LAPACK_BLOCK * len(matrix)
    with _on_one_thread():
        reflectors, diagonal, off_diagonal, scales, _ = reduce(matrix, lower=True, lwork=workspace)
        basis, _ = multiply_out(reflectors, scales, lwork=workspace)
    return basis, diagonal, off_diagonal


def _on_one_thread() -> contextlib.AbstractContextManager:
    """Returns a context in which a decomposition uses a single thread.

    NumPy and SciPy each bring a BLAS whose idle threads spin for a while. Where their calls
    alternate, more threads only take the cores from one another, and it takes twice as long.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    """Returns the controller of both libraries' threads, which takes a while to make."""
    importlib.import_module("scipy.linalg")  # It finds only the libraries that have been loaded.
    return threadpoolctl.ThreadpoolController()
