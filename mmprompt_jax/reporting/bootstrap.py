"""Gives bootstrap intervals for a score, and for how far one method is ahead of another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines.dataset import Index
from mmprompt_jax.tasks import metrics

RESAMPLES = 2000
_RESAMPLES_IN_MEMORY = 100


class Estimate(NamedTuple):
    """Holds a score or a difference of scores, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float
    seeds: int  # How many runs, or pairs of runs, it is the mean of.


def independent_units(index: Index) -> Int[np.ndarray, "N"]:
    """Returns a number for each example, which examples share if they are not independent.

    Those are the examples of one group, such as a patient's, or else of one item, such as the plots
    of a film. Drawing them one by one would make an interval too narrow.
    """
    _, item_numbers = np.unique(index.items, return_inverse=True)
    if index.groups is None:
        return item_numbers
    _, group_numbers = np.unique(index.groups, return_inverse=True)
    return np.where(index.groups != 0, len(index) + group_numbers, item_numbers)


def paired_difference(
    pairs: Sequence[tuple[metrics.Scorer, metrics.Scorer]], units: Shaped[np.ndarray, "N"]
) -> Estimate:
    """Returns one method's score minus another's, as the mean over seeds, with its 95% interval.

    Each resample is the same for both methods.

    Args:
      pairs: For each seed, the scorers of the two methods on the same N test examples.
      units: As for `mean_over_seeds`.
    """

    def difference_of(first: metrics.Scorer, second: metrics.Scorer) -> metrics.Scorer:
        """Returns the scorer of the first score minus the second."""
        return lambda counts: first(counts) - second(counts)

    return mean_over_seeds([difference_of(first, second) for first, second in pairs], units)


def mean_over_seeds(scorers: Sequence[metrics.Scorer], units: Shaped[np.ndarray, "N"]) -> Estimate:
    """Returns the mean of a score over seeds, with its 95% interval.

    Each resample draws both the seeds and the test examples with replacement.

    Args:
      scorers: For each seed, the scorer of the same N test examples.
      units: The examples with the same value here are drawn together. See `independent_units`.
    """
    distinct_units, unit_of_example = np.unique(units, return_inverse=True)
    rng = np.random.default_rng(0)

    def scores(counts: metrics.Counts) -> Float[np.ndarray, "selections seeds"]:
        """Returns the score for each selection and seed."""
        return np.stack([scorer(counts) for scorer in scorers], axis=1)

    batches = []
    for _ in range(RESAMPLES // _RESAMPLES_IN_MEMORY):
        example_counts = _draw_counts(rng, len(distinct_units))[:, unit_of_example]
        seed_counts = _draw_counts(rng, len(scorers))
        batches.append((scores(example_counts) * seed_counts).mean(1))
    resampled = np.concatenate(batches)
    resampled = resampled[~np.isnan(resampled)]  # AUROC has no value on a resample of one class.
    low, high = np.quantile(resampled, [0.025, 0.975]) if len(resampled) else (np.nan, np.nan)
    observed = scores(np.ones((1, len(units)), int)).mean()
    return Estimate(float(observed), float(low), float(high), len(scorers))


def _draw_counts(rng: np.random.Generator, size: int) -> Int[np.ndarray, "resamples size"]:
    """Returns how often each of `size` things comes up in `size` draws, for each resample."""
    draws = rng.integers(size, size=(_RESAMPLES_IN_MEMORY, size))
    return np.array([np.bincount(resample, minlength=size) for resample in draws])
