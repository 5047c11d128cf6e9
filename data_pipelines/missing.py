"""Which examples lose which modality.

A case is a bit set of absent modalities. For ("text", "image") that gives the paper's
numbering: 0 complete, 1 missing text, 2 missing image. No case lacks every modality.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines import seeding
from data_pipelines.dataset import Example, Index
from data_pipelines.errors import UserError, suggest

COMPLETE = 0


def case_count(modalities: Sequence[str]) -> int:
    return 2 ** len(modalities) - 1


def absent_in(case: int, modalities: Sequence[str]) -> list[str]:
    return [name for bit, name in enumerate(modalities) if case >> bit & 1]


def case_names(modalities: Sequence[str]) -> list[str]:
    incomplete = range(1, case_count(modalities))
    return ["complete", *("_".join(["missing", *absent_in(c, modalities)]) for c in incomplete)]


def possible_cases(index: Index, modalities: Sequence[str]) -> Bool[np.ndarray, "N K"]:
    """Marks the cases that hiding can give each example: any if complete, else only its own."""
    own = index.cases[:, None]
    return (own == COMPLETE) | (own == np.arange(case_count(modalities)))


def hide(example: Example, case: int, modalities: Sequence[str]) -> Example:
    absent = absent_in(case, modalities)
    return {name: array for name, array in example.items() if name not in absent}


def cases_of_type(missing_type: str, modalities: Sequence[str]) -> list[int]:
    """Returns the cases that share a missing rate: one modality's, or with "both" all of them.

    There are none where the data has a single modality, which cannot be hidden.
    """
    if missing_type == "both":
        return list(range(1, case_count(modalities)))
    if missing_type not in modalities:
        hint = suggest(missing_type, [*modalities, "both"])
        raise UserError(f"{missing_type!r} is not a missing type for this data. {hint}")
    return [1 << modalities.index(missing_type)] if len(modalities) > 1 else []


def draw_cases(
    index: Index,
    modalities: Sequence[str],
    *,
    missing_type: str,
    rate: float,
    seed: int,
    split: str,
) -> Int[np.ndarray, "N"]:
    """Makes exactly floor(rate * n) of the n complete items incomplete.

    A higher rate hides all that a lower one does, so curves over the rate are paired.
    """
    targets = cases_of_type(missing_type, modalities)
    cases = index.cases.copy()
    if not targets:
        return cases
    complete = np.flatnonzero(cases == COMPLETE)
    lots = seeding.draw(index.item_keys[complete], "missing", seed, split)
    distinct, rank = np.unique(lots, return_inverse=True)
    # In exact fractions, since int(0.7 * 90) is 62.
    chosen = rank < math.floor(Fraction(str(rate)) * len(distinct))
    cases[complete[chosen]] = np.take(targets, rank[chosen] % len(targets))
    return cases


def resample(
    cases: Int[np.ndarray, "N"], index: Index, modalities: Sequence[str], *, seed: int, epoch: int
) -> Int[np.ndarray, "N"]:
    """Gives each complete item one of all the cases, with equal chances (the paper's Figure 5c)."""
    lots = seeding.draw(index.item_keys, "resample", seed, epoch) % case_count(modalities)
    return np.where(cases == COMPLETE, lots.astype(cases.dtype), cases)
