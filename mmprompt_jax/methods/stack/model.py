"""Applies a fitted stack, which is a tree of arrays with these entries.

learners   By each `LearnerName`, the learner's own "arrays" and its "calibration".
mixture    The learners' weights, in the order of their sorted names.
prior      The logits without any evidence.
is_known   Which inputs enough training rows had. Any other counts as absent.
flags      By the number of each table input, the categories that `with_flags` marks.
scale      For a regression, the arrays of `regression_scale.to_logits`.

Runs and exports store this tree, so a change of its meaning needs a new version of their formats.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mmprompt_jax.methods.stack import (
    counts,
    kernel_ridge,
    mixture,
    network,
    regression_scale,
    trees,
)
from mmprompt_jax.methods.stack.learner import AnyArray, Arrays, Reading

ALL_INPUTS = -1  # In place of an input's number, for the network.

StackArrays = Mapping[str, Any]

_PREDICT: dict[str, Callable[[Arrays, Reading], AnyArray]] = {
    "kernel": kernel_ridge.predict,
    "words": counts.predict,
    "categories": counts.predict,
    "trees": trees.predict,
}


class LearnerName(NamedTuple):
    """Says which learner an entry of "learners" is. Its `str` is the entry's key.

    Attributes:
        kind: "kernel", "words", "categories", "trees" or "network".
        input: The number of the input that it reads, or `ALL_INPUTS`.
        age: How many runs ago it was fitted, by way of `train.init_from`.
    """

    kind: str
    input: int
    age: int = 0

    def __str__(self) -> str:
        return f"{self.kind}_{self.input}_{self.age}"

    @classmethod
    def parse(cls, key: str) -> "LearnerName":
        kind, number, age = key.split("_")
        return cls(kind, int(number), int(age))

    def can_read(self, present: Bool[AnyArray, "N M"]) -> Bool[AnyArray, "N"]:
        """Returns which rows show what this learner needs."""
        return present.any(1) if self.input == ALL_INPUTS else present[:, self.input]


def logits(
    stack: StackArrays, readings: Sequence[Reading], present: Bool[AnyArray, "N M"]
) -> Float[AnyArray, "N C"]:
    """Returns the logits of rows, from the inputs that they show."""
    readings = with_flags(readings, stack.get("flags", {}))
    present = present & stack["is_known"]
    scores = {
        key: learner_scores(LearnerName.parse(key), learner["arrays"], readings, present)
        for key, learner in stack.get("learners", {}).items()
    }
    return mixed(stack, scores, present)


def learner_scores(
    name: LearnerName, arrays: Arrays, readings: Sequence[Reading], present: Bool[AnyArray, "N M"]
) -> Float[AnyArray, "N C"]:
    """Returns one learner's scores, which are arbitrary in the rows that it cannot read."""
    if name.input == ALL_INPUTS:
        return network.predict(arrays, readings, present)
    return _PREDICT[name.kind](arrays, readings[name.input])


def mixed(
    stack: StackArrays, scores: Mapping[str, Float[AnyArray, "N C"]], present: Bool[AnyArray, "N M"]
) -> Float[AnyArray, "N C"]:
    """Returns the logits that the learners' scores give, by their keys."""
    xp = present.__array_namespace__()
    total = xp.broadcast_to(stack["prior"], (len(present), len(stack["prior"])))
    if "learners" in stack:
        weights = mixture.weights(stack["mixture"], present)
        total = total + (weights[..., None] * evidences(stack["learners"], scores, present)).sum(1)
    return regression_scale.to_logits(stack["scale"], total) if "scale" in stack else total


def evidences(
    learners: Mapping[str, Any],
    scores: Mapping[str, Float[AnyArray, "N C"]],
    present: Bool[AnyArray, "N M"],
) -> Float[AnyArray, "N L C"]:
    """Returns the learners' evidence in the order of their keys, and 0 where one cannot read."""
    xp = present.__array_namespace__()
    by_learner = []
    for key in sorted(learners):
        evidence = mixture.evidence(learners[key]["calibration"], scores[key])
        by_learner.append(xp.where(LearnerName.parse(key).can_read(present)[:, None], evidence, 0))
    return xp.stack(by_learner, axis=1)


def with_flags(readings: Sequence[Reading], flags: Mapping[str, Arrays]) -> list[Reading]:
    """Returns the readings with a flag after a table's numbers for each of its common categories.

    Args:
        readings: Each input's reading, in which a table's vectors are only its numbers.
        flags: By a table's number among the inputs, the "codes" of the categories and their
            "columns".
    """
    extended = list(readings)
    for number, categories in flags.items():
        numbers, codes = readings[int(number)]
        assert codes is not None
        is_set = codes[:, categories["columns"]] == categories["codes"]
        xp = numbers.__array_namespace__()
        vectors = xp.concatenate([numbers, is_set.astype(np.float32)], axis=1)
        extended[int(number)] = Reading(vectors, codes)
    return extended
