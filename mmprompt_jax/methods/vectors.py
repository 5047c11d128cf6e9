"""Normalises and clusters vectors, for the methods that compare examples."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

K_MEANS_RESTARTS = 10
# A restart ends when the mean distance to a centre falls by less than this share of the spread.
K_MEANS_TOLERANCE = 1e-5


def l2_normalize(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Returns the vectors scaled to length 1. A zero vector stays zero, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def k_means(
    points: Float[np.ndarray, "N D"], count: int, rng: np.random.Generator
) -> Float[np.ndarray, "K D"]:
    """Returns `count` cluster centres: the best of several runs of SciPy's k-means.

    With no more points than `count` it returns the points, and with none it returns one zero row.
    """
    if not len(points):
        return np.zeros((1, points.shape[1]), np.float32)
    if len(points) <= count:
        return points
    mean = points.mean(0)
    centred = points - mean  # Distances come from squared norms, which would cancel badly.
    threshold = K_MEANS_TOLERANCE * np.linalg.norm(centred.std(0))

    def inertia(centres: Float[np.ndarray, "K D"]) -> float:
        _, distances = scipy.cluster.vq.vq(centred, centres)
        return np.square(distances).sum()

    restarts = []
    for _ in range(K_MEANS_RESTARTS):
        centres, _ = scipy.cluster.vq.kmeans(
            centred, _first_centres(centred, count, rng), thresh=threshold
        )
        restarts.append(centres)
    best = min(restarts, key=inertia)
    # SciPy drops a centre that no point is nearest to, as happens where points repeat.
    return np.resize(best, (count, points.shape[1])) + mean


def _first_centres(
    points: Float[np.ndarray, "N D"], count: int, rng: np.random.Generator
) -> Float[np.ndarray, "K D"]:
    """Chooses points to start from by greedy k-means++ (Arthur and Vassilvitskii, 2007).

    SciPy's own k-means++ measures the distance to all earlier centres again for each new one, so
    its time grows with the square of `count`.
    """
    squared_norms = np.square(points).sum(1)

    def squared_distances(rows: np.ndarray) -> Float[np.ndarray, "N rows"]:
        products = points @ points[rows].T
        return (squared_norms[:, None] - 2 * products + squared_norms[rows]).clip(0)

    chosen = [rng.choice(len(points))]
    to_nearest = squared_distances(np.array(chosen))[:, 0]
    draws = 2 + int(np.log(count))  # As in scikit-learn.
    while len(chosen) < count:
        weights = to_nearest.astype(float) + 1e-30
        candidates = rng.choice(len(points), draws, p=weights / weights.sum())
        with_candidate = np.minimum(to_nearest[:, None], squared_distances(candidates))
        best = with_candidate.sum(0).argmin()
        chosen.append(candidates[best])
        to_nearest = with_candidate[:, best]
    return points[chosen]
