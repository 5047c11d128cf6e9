"""How far a method is ahead of the no-prompt baseline, with a paired bootstrap interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from mmprompt_jax.reporting import results, wording
from mmprompt_jax.reporting.results import Group, Result
from mmprompt_jax.tasks import weighted

RESAMPLES = 2000
_AT_ONCE = 100  # Resamples in memory.


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    seeds: int


def paired_difference(
    pairs: Sequence[tuple[weighted.Scoring, weighted.Scoring]], items: Shaped[np.ndarray, "N"]
) -> Difference:
    """Returns the first's score less the second's, over seeds, with its 95% interval.

    A resample draws both seeds and test items, the same for both methods. Items are drawn whole,
    since the plots of one film are not independent.
    """
    distinct, item_of = np.unique(items, return_inverse=True)
    rng = np.random.default_rng(0)

    def counts(size: int) -> np.ndarray:
        return np.array(
            [np.bincount(row, minlength=size) for row in rng.integers(size, size=(_AT_ONCE, size))]
        )

    def differences(selections: np.ndarray) -> np.ndarray:
        return np.stack([first(selections) - second(selections) for first, second in pairs], 1)

    drawn = np.concatenate(
        [
            (differences(counts(len(distinct))[:, item_of]) * counts(len(pairs))).mean(1)
            for _ in range(RESAMPLES // _AT_ONCE)
        ]
    )
    defined = drawn[~np.isnan(drawn)]  # AUROC has no value on a resample of one class.
    low, high = np.quantile(defined, [0.025, 0.975]) if len(defined) else (np.nan, np.nan)
    return Difference(differences(np.ones((1, len(items)), int)).mean(), low, high, len(pairs))


def against_baselines(groups: Sequence[Group]) -> list[tuple[Group, Difference]]:
    """Compares each group with the one that has no prompts and is otherwise the same.

    Where the grid varies LoRA or class weighting, that baseline has the least of them.
    """
    own = wording.METHOD, "prompt.", "lora.", "loss."
    axes = [axis for axis in groups[0].place if not axis.startswith(own)]
    tested = [group for group in groups if group.results and group.tested]
    least = min((_additions(x) for x in groups if wording.is_plain(x.settings)), default=None)
    plain = [x for x in tested if wording.is_plain(x.settings) and _additions(x) == least]
    found = []
    for group in tested:
        candidates, shared = plain, axes
        if any(group is x for x in plain):  # All that it can still have is query prompts.
            shared = [axis for axis in axes if not axis.startswith("query.")]
            has_queries = group.settings.query.kind != "none"
            candidates = [x for x in plain if has_queries and x.settings.query.kind == "none"]
        baselines = {
            result.cell.settings.seed: result
            for candidate in candidates
            if candidate.at(shared) == group.at(shared)
            for result in candidate.results
        }
        partners = [baselines.get(result.cell.settings.seed) for result in group.results]
        pairs = [
            (ours, theirs)
            for ours, theirs in zip(group.results, partners, strict=True)
            if theirs and theirs.manifest.data_fingerprint == ours.manifest.data_fingerprint
        ]
        if pairs:
            items = results.stored_logits(pairs[0][0].folder).index.items
            scorings = [(_scoring(ours), _scoring(theirs)) for ours, theirs in pairs]
            found.append((group, paired_difference(scorings, items)))
    return found


def _additions(group: Group) -> tuple[float, ...]:
    lora = group.settings.lora
    return lora.rank, group.settings.loss.balance, lora.alpha if lora.rank else 0


def _scoring(result: Result) -> weighted.Scoring:
    stored = results.stored_logits(result.folder)
    assert stored.index.labels is not None
    cases = results.tested_cases(result.cell.settings, result.manifest, stored)
    return weighted.scoring(result.manifest.task, stored.select(cases), stored.index.labels)
