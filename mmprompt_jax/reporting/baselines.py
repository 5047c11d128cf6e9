"""Chooses a baseline for each setting of a sweep, and compares the two on the test split."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, schema, sections
from mmprompt_jax.config.keys import CommandLineText, Key
from mmprompt_jax.experiments.grid import Cell, Values, keys_of
from mmprompt_jax.reporting import bootstrap, results, wording
from mmprompt_jax.reporting.results import FinishedCell, SeedGroup


class Comparison(NamedTuple):
    """Holds a group, its baseline, and the group's test score minus the baseline's."""

    group: SeedGroup
    baseline: SeedGroup
    difference: bootstrap.Estimate


class _Candidate(NamedTuple):
    """Holds a group that may serve as a baseline, with what the choice among them needs."""

    group: SeedGroup
    methods: set[str]
    complexity: tuple[float, ...]  # The lowest is preferred.
    axes_to_match: list[str]  # A group that it serves must agree with it on these.


def compare(groups: Sequence[SeedGroup], against: Values) -> list[Comparison]:
    """Compares each group with its baseline, at the seeds for which both have test scores.

    Args:
      groups: All the groups of a sweep.
      against: The values that a baseline must have. If it is empty, a group's baseline is the one
        with the fewest of its methods, and otherwise the same settings.
    """
    candidates = [_as_candidate(group, against) for group in groups if matches(group, against)]
    comparisons = []
    for group in groups:
        baseline = _baseline_of(group, candidates, against)
        if baseline is group or not (group.tested and baseline.tested):
            continue
        if pairs := _pairs_by_seed(group, baseline):
            scorers = [(first.scorer(), second.scorer()) for first, second in pairs]
            difference = bootstrap.paired_difference(scorers, pairs[0][0].independent_units())
            comparisons.append(Comparison(group, baseline, difference))
    return comparisons


def matches(group: SeedGroup, against: Values) -> bool:
    """Returns whether a group has all these values, each of which may be given as text.

    The axis `method` takes a title from the report's tables.
    """
    return all(_has_value(group, axis, value) for axis, value in against.items())


def _has_value(group: SeedGroup, axis: str, requested: Any) -> bool:
    """Returns whether the group's value on an axis equals `requested`, parsed as the same type."""
    cell = Cell({wording.METHOD: wording.method_of(group.settings)}, group.settings)
    value = group.coordinates.get(axis, results.value_on(axis, cell))
    if value is None:
        return False
    try:
        return value == Key(axis, type(value)).check(CommandLineText(requested))
    except UserError:
        return False


def _as_candidate(group: SeedGroup, against: Values) -> _Candidate:
    """Describes a group as a possible baseline for others."""
    # A group may differ from its baseline in what `against` names, and in what that ignores.
    against_keys = {key for axis in against for key in keys_of(axis)}
    free_keys = against_keys | sections.idle_keys(group.settings)
    # It may also have other methods, unless `against` names only settings of another kind.
    method_keys = {wording.METHOD, *sections.switches()}
    if not against or against_keys & method_keys:
        free_keys |= {*method_keys, *_strength_keys()}
    axes_to_match = [axis for axis in group.coordinates if free_keys.isdisjoint(keys_of(axis))]
    methods = set(wording.methods_of(group.settings))
    return _Candidate(group, methods, (len(methods), *_strengths(group.settings)), axes_to_match)


def _strength_keys() -> list[str]:
    """Returns the numeric keys that turn something off at 0, such as `lora.rank`."""
    numeric_switches = [name for name, key in sections.switches().items() if key.type is int]
    return [*numeric_switches, "loss.balance"]


def _strengths(settings: Settings) -> list[float]:
    """Returns the value of each setting that turns something off at 0, such as `lora.rank`."""
    values = schema.values_of(settings)
    return [values[key] for key in _strength_keys()]


def _baseline_of(group: SeedGroup, candidates: Sequence[_Candidate], against: Values) -> SeedGroup:
    """Returns the simplest candidate that agrees with a group, or else the group itself."""
    methods = set(wording.methods_of(group.settings))

    def agrees(candidate: _Candidate) -> bool:
        """Returns whether the candidate differs from the group only as a baseline may."""
        group_values = group.at(candidate.axes_to_match)
        candidate_values = candidate.group.at(candidate.axes_to_match)
        if not against:
            return candidate.methods <= methods and group_values == candidate_values
        # A chosen baseline may have a method that the group lacks. Its axes are None for the group.
        pairs = zip(group_values, candidate_values, strict=True)
        return all(first == second or None in (first, second) for first, second in pairs)

    def preference(candidate: _Candidate) -> tuple[tuple[float, ...], bool]:
        """Returns a key by which the best baseline sorts first."""
        # A group that is as simple as any other is its own baseline, and is not compared.
        return candidate.complexity, candidate.group is not group

    suitable = list(filter(agrees, candidates))
    return min(suitable, key=preference).group if suitable else group


def _pairs_by_seed(
    group: SeedGroup, baseline: SeedGroup
) -> list[tuple[FinishedCell, FinishedCell]]:
    """Pairs each of a group's cells with the baseline's of the same seed and test examples."""
    baseline_by_seed = {cell.cell.settings.seed: cell for cell in baseline.finished}
    pairs = []
    for cell in group.finished:
        partner = baseline_by_seed.get(cell.cell.settings.seed)
        if partner and _have_same_test(cell, partner):
            pairs.append((cell, partner))
    return pairs


def _have_same_test(first: FinishedCell, second: FinishedCell) -> bool:
    """Returns whether two cells were tested on the same examples and labels, by the same metric.

    The data's fingerprint cannot tell, since it also differs between backbones.
    """
    first_index = first.logits().index
    second_index = second.logits().index
    assert first_index.labels is not None and second_index.labels is not None
    return (
        np.array_equal(first_index.ids, second_index.ids)
        and np.array_equal(first_index.labels, second_index.labels)
        and first.manifest.task == second.manifest.task
    )
