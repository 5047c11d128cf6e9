"""Draws the missing-modality masks: which examples lose which modality.

The paper (Section 3.1) splits a dataset into complete examples, examples with only a text and
examples with only an image. Its experiments (Section 4.1) make such a dataset out of a complete
one, by hiding a modality in a share η of the examples, the missing rate. The settings
`missing.train.type` and `missing.train.rate` choose them, and likewise for `val` and `test`:

    missing type   complete   without text   without image
    "text"         1 - η      η              0
    "image"        1 - η      0              η
    "both"         1 - η      η / 2          η / 2

An example's mask is its case, a number whose bit i is set if modality i is absent. For the
modalities ("text", "image"), case 0 is complete, 1 lacks the text and 2 lacks the image. Each case
has its own prompts (Section 3.2). No case lacks every modality, so M modalities give 2^M - 1.

Cases are drawn for items. An item is usually one example, but all the plots of a film in MM-IMDb
are one item. Every draw is a hash of the seed and the item's id, so it depends neither on the
order of the rows nor on the number of hosts.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines import seeding
from data_pipelines.dataset import Example, Index
from data_pipelines.errors import UserError, suggest
from data_pipelines.settings import FEW_MODALITIES

COMPLETE = 0


# Drawing the masks


def draw_cases(
    index: Index,
    modalities: Sequence[str],
    *,
    missing_type: str,
    rate: float,
    seed: int,
    split: str,
) -> Int[np.ndarray, "N"]:
    """Makes exactly floor(η n) of a split's n complete items incomplete (Section 4.1).

    The items are put in a random order, and the first floor(η n) take the cases of the missing
    type in turn. So a higher rate hides all that a lower one does, and curves over η are paired.

    Args:
        index: The split's examples, with the item of each and the case that it really has.
        modalities: The names of the modalities, in the order of their bits.
        missing_type: What the chosen items lose; see `cases_of_type`.
        rate: The missing rate η, from 0 to 1.
        seed: The run's seed.
        split: The split's name, so that each split has a draw of its own.

    Returns:
        The case of each example. One that really lacks a modality keeps its case.
    """
    incomplete_cases = cases_of_type(missing_type, modalities)
    cases = index.cases.copy()
    if not incomplete_cases:
        return cases
    complete = np.flatnonzero(cases == COMPLETE)
    # The examples of one item draw the same number, and so get the same rank.
    random_numbers = seeding.draw(index.item_keys[complete], "missing", seed, split)
    items, rank = np.unique(random_numbers, return_inverse=True)
    # In exact fractions, since floating point makes int(0.7 * 90) 62 and not 63.
    is_chosen = rank < math.floor(Fraction(str(rate)) * len(items))
    turn = rank[is_chosen] % len(incomplete_cases)
    cases[complete[is_chosen]] = np.take(incomplete_cases, turn)
    return cases


def cases_of_type(missing_type: str, modalities: Sequence[str]) -> list[int]:
    """Returns the incomplete cases among which the missing rate is shared equally.

    Args:
        missing_type: The name of a modality, to hide only that one; "both", for every incomplete
            case; or "one", to hide each modality alone. With two modalities these agree.
        modalities: The names of the modalities, in the order of their bits.

    Returns:
        The cases. There are none if there is only one modality, since that cannot be hidden.

    Raises:
        UserError: If the missing type is none of these.
    """
    if missing_type == "both":
        return list(range(1, case_count(modalities)))
    if missing_type in modalities:
        bits = [modalities.index(missing_type)]
    elif missing_type == "one":
        bits = list(range(len(modalities)))
    else:
        hint = suggest(missing_type, [*modalities, "both"])
        raise UserError(f"{missing_type!r} is not a missing type for this data. {hint}")
    return [1 << bit for bit in bits] if len(modalities) > 1 else []


def resample(
    cases: Int[np.ndarray, "N"],
    index: Index,
    modalities: Sequence[str],
    *,
    seed: int,
    epoch: int,
    leave_one_out: bool = False,
) -> Int[np.ndarray, "N"]:
    """Gives each complete item a new case for one epoch, all being equally likely (Figure 5c).

    Args:
        cases: The case of each example before resampling.
        index: The split's examples, with the item of each.
        modalities: The names of the modalities, in the order of their bits.
        seed: The run's seed.
        epoch: The epoch to draw for.
        leave_one_out: Whether instead to hide each of the M modalities with the chance 1 / M.
            That leaves about a third of the items complete, where equal chances among the cases
            of many modalities would leave hardly any.

    Returns:
        The case of each example. One that was already incomplete keeps its case.
    """
    if leave_one_out:
        drawn = np.zeros(len(cases), int)
        for bit, name in enumerate(modalities):
            random_numbers = seeding.draw(index.item_keys, "resample", seed, epoch, name)
            is_hidden = random_numbers % len(modalities) == 0
            drawn |= is_hidden << bit
        drawn[drawn == case_count(modalities)] = COMPLETE  # No item may lose everything.
    else:
        drawn = seeding.draw(index.item_keys, "resample", seed, epoch) % case_count(modalities)
    return np.where(cases == COMPLETE, drawn.astype(cases.dtype), cases)


# Applying a mask


def hide(example: Example, case: int, modalities: Sequence[str]) -> Example:
    """Returns an example without the modalities that a case hides.

    This is the plain form of masking, for examples in memory. The tf.data pipeline does the same
    to prepared data, before it is decoded.

    Args:
        example: An array for each input, by name.
        case: The bits of the modalities to hide.
        modalities: The names of the modalities, in the order of their bits.
    """
    shown = dict(example)
    for name in absent_in(case, modalities):
        shown.pop(name, None)
    return shown


def case_with_only(bit: int, modalities: Sequence[str]) -> int:
    """Returns the missing case in which all modalities are absent but number `bit`."""
    return 2 ** len(modalities) - 1 - (1 << bit)


def absent_in(case: int, modalities: Sequence[str]) -> list[str]:
    """Returns the names of the modalities that a case lacks."""
    return [name for bit, name in enumerate(modalities) if (case >> bit) & 1]


def present(cases: Int[np.ndarray, "..."], modalities: Sequence[str]) -> Bool[np.ndarray, "... M"]:
    """Returns which modalities each of these cases has."""
    return (cases[..., None] >> np.arange(len(modalities))) & 1 == 0


# Naming and listing the cases


def case_count(modalities: Sequence[str]) -> int:
    """Returns the number of cases: 2^M - 1 for M modalities, so 3 for a text and an image."""
    return 2 ** len(modalities) - 1


def case_names(modalities: Sequence[str]) -> list[str]:
    """Returns the name of every case in order: "complete", "missing_text", "missing_image"."""
    names = ["complete"]
    for case in range(1, case_count(modalities)):
        names.append("_".join(["missing", *absent_in(case, modalities)]))
    return names


def simulated_cases(modalities: Sequence[str], leave_one_out: bool) -> list[int]:
    """Returns the cases in which a complete example is scored.

    Args:
        modalities: The names of the modalities, in the order of their bits.
        leave_one_out: Whether to hide only one modality at a time, and not every combination.
    """
    return [COMPLETE, *cases_of_type("one" if leave_one_out else "both", modalities)]


def examples_by_case(
    cases: Int[np.ndarray, "N"], modalities: Sequence[str]
) -> dict[str, Bool[np.ndarray, "N"]]:
    """Groups examples by their case, for reporting.

    Args:
        cases: The case of each example.
        modalities: The names of the modalities, in the order of their bits.

    Returns:
        For the name of each case, flags for its examples. Many modalities have too many cases to
        list, so only those that occur or hide one modality are, and "without_NAME" flags all the
        examples that lack a modality.
    """
    names = case_names(modalities)
    if len(modalities) <= FEW_MODALITIES:
        return {name: cases == case for case, name in enumerate(names)}
    listed = np.union1d(cases, simulated_cases(modalities, leave_one_out=True))
    groups = {names[case]: cases == case for case in listed}
    for bit, name in enumerate(modalities):
        groups[f"without_{name}"] = (cases >> bit) & 1 == 1
    return groups
