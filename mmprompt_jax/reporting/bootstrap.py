"""How far a method is ahead of its baseline, with a paired bootstrap interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from mmprompt_jax.config import schema, sections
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


def against_baselines(groups: Sequence[Group]) -> list[tuple[Group, Group, Difference]]:
    """Returns each tested group that has a tested baseline, that one, and their difference."""
    found = []
    for group, baseline in zip(groups, _baselines(groups), strict=True):
        if baseline is group or not (group.tested and baseline.tested):
            continue
        partners = {result.cell.settings.seed: result for result in baseline.results}
        pairs = [
            (ours, theirs)
            for ours in group.results
            if (theirs := partners.get(ours.cell.settings.seed))
            and theirs.manifest.data_fingerprint == ours.manifest.data_fingerprint
        ]
        if pairs:
            items = results.stored_logits(pairs[0][0].folder).index.items
            scorings = [(_scoring(ours), _scoring(theirs)) for ours, theirs in pairs]
            found.append((group, baseline, paired_difference(scorings, items)))
    return found


def _baselines(groups: Sequence[Group]) -> list[Group]:
    """For each group, the plainest that has no other method and agrees on all that it reads."""
    switches = sections.switches()
    methods = [set(wording.methods_of(group.settings)) for group in groups]
    amounts = [key for key in switches if switches[key].type is int] + ["loss.balance"]
    read, additions = [], []
    for group, own in zip(groups, methods, strict=True):
        free = {wording.METHOD, *switches, *amounts, *sections.idle_keys(group.settings)}
        read.append([axis for axis in group.place if axis not in free])
        values = schema.values_of(group.settings)
        additions.append((len(own), *(values[key] for key in amounts)))

    def baseline(ours: int) -> Group:
        alike = (
            n
            for n, group in enumerate(groups)
            if methods[n] <= methods[ours] and group.at(read[n]) == groups[ours].at(read[n])
        )
        return groups[min([ours, *alike], key=additions.__getitem__)]

    return list(map(baseline, range(len(groups))))


def _scoring(result: Result) -> weighted.Scoring:
    stored = results.stored_logits(result.folder)
    assert stored.index.labels is not None
    cases = results.tested_cases(result.cell.settings, result.manifest, stored)
    return weighted.scoring(result.manifest.task, stored.select(cases), stored.index.labels)
