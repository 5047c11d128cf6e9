"""Finds the scores that stand out in a table: the best, and those that differ from a baseline."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mmprompt_jax.config import sections
from mmprompt_jax.reporting import wording
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.baselines import Comparison
from mmprompt_jax.reporting.results import DATA_AXES, SeedGroup
from mmprompt_jax.runs.masks import rule_of

_BETTER_MARK = "*"
_WORSE_MARK = "†"
# Besides the data itself, these axes decide which rows are tested, and on which labels.
_TEST_SET_AXES = (
    *DATA_AXES,
    "data.split_seed",
    "data.test_share",
    "data.columns.label",
    "data.fold",
    "data.folds",
)


def best(
    groups: Sequence[SeedGroup],
    scores: Sequence[Float[np.ndarray, "seeds"] | None],
    split: str = "test",
) -> set[int]:
    """Returns the numbers of the groups with the best mean score among those that took their test.

    Scores on other data or under another missing rule are never compared, so a group that has no
    rival is not the best. Scores that are written alike are all the best.

    Args:
      groups: Groups that each have a finished cell.
      scores: Each group's scores by seed, or None if it has none.
      split: The split that they are of. For a group that was not tested, it is always "val".
    """
    means_by_test: dict[object, dict[int, float]] = {}
    for number, (group, by_seed) in enumerate(zip(groups, scores, strict=True)):
        if by_seed is not None and len(by_seed) and not np.isnan(by_seed).any():
            mean_as_written = float(group.metric.number(by_seed.mean()))
            means = means_by_test.setdefault(_test_of(group, split), {})
            means[number] = group.metric.sign * mean_as_written
    winners = set()
    for means in means_by_test.values():
        if len(means) > 1:
            highest = max(means.values())
            winners |= {number for number, mean in means.items() if mean == highest}
    return winners


def mark(comparison: Comparison) -> str:
    """Returns the mark of a group that differs significantly from its baseline, or else ""."""
    sign = comparison.group.metric.sign
    gains = sign * np.array([comparison.difference.low, comparison.difference.high])
    if (gains > 0).all():
        return _BETTER_MARK
    return _WORSE_MARK if (gains < 0).all() else ""


def mark_sentences(comparisons: Sequence[Comparison], baseline: str) -> list[str]:
    """Returns what a caption says of the marks. `baseline` is a phrase, such as "its baseline"."""
    marks = set(map(mark, comparisons))
    better = f"A score marked {_BETTER_MARK} is significantly better than {baseline}"
    if {_BETTER_MARK, _WORSE_MARK} <= marks:
        claim = f"{better}, and one marked {_WORSE_MARK} is worse"
    elif _BETTER_MARK in marks:
        claim = better
    elif _WORSE_MARK in marks:
        claim = f"A score marked {_WORSE_MARK} is significantly worse than {baseline}"
    else:
        claim = f"No score differs significantly from {baseline}"
    return [f"{claim}, by the 95% interval of a paired bootstrap."] if comparisons else []


def baseline_title(comparison: Comparison, names: AxisNames) -> str:
    """Returns the title of a baseline: its method, and the values in which it differs."""
    group, baseline, _ = comparison
    point = {wording.METHOD: wording.method_of(baseline.settings)}
    has_other_method = point[wording.METHOD] != wording.method_of(group.settings)
    idle_keys = sections.idle_keys(baseline.settings)
    for axis, value in baseline.coordinates.items():
        if value == group.coordinates[axis] or axis in idle_keys:
            continue
        # That a baseline of another method also has no LoRA and no balance goes without saying.
        is_off = value == 0 and axis in (*sections.switches(), "loss.balance")
        if not (is_off and has_other_method):
            point[axis] = value
    return names.point(point)


def _test_of(group: SeedGroup, split: str) -> object:
    """Returns a key that two groups share if they were scored on the same examples and masks."""
    scored_split = split if group.tested else "val"
    data = group.at(axis for axis in group.coordinates if axis in _TEST_SET_AXES)
    return data, group.metric, scored_split, rule_of(group.settings, scored_split)
