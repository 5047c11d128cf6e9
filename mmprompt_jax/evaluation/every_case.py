"""Scores each example in every missing case that it can be put in."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipelines import missing
from data_pipelines.dataset import Index, Split
from mmprompt_jax.engine import inference
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs.case_logits import Combinations, columns_of

# With many inputs, each case that lacks several is given a sample of the examples.
MOST_SAMPLED = 300  # For one case.
MOST_SAMPLED_IN_ALL = 6000
FEWEST_SAMPLED = 19  # Fewer would not allow a coverage of 95%, and are not worth their time.


def every_case(
    engine: Engine, index: Index
) -> tuple[Int[np.ndarray, "N K"], Bool[np.ndarray, "N K"]]:
    """Lays out a table with a row for each example and a column for each simulated case.

    A complete example fills its whole row. One that lacks a modality in the data itself fills only
    the column of its natural case. With the columns complete, missing text and missing image, an
    example that has no image fills only the third.

    Returns:
        The case of each cell, and whether that cell is filled.
    """
    model = engine.model
    natural_cases = index.cases[:, None]
    cases = np.where(natural_cases == missing.COMPLETE, model.simulated, natural_cases)
    is_filled = columns_of(cases, model.leave_one_out) == np.arange(cases.shape[1])
    return cases, is_filled


def logits_in_every_case(
    engine: Engine,
    params: Params,
    split: Split,
    cache: inference.Cache,
    shapes_from: Sequence[Split],
) -> Float[np.ndarray, "N K C"]:
    """Returns the logits for the table that `every_case` lays out, with NaN in its empty cells."""
    cases, is_filled = every_case(engine, split.index)
    logits = inference.infer(
        engine,
        params,
        split,
        cases[is_filled],
        positions=np.nonzero(is_filled)[0],
        cache=cache,
        shapes_from=shapes_from,
    )
    table = np.full((*is_filled.shape, *logits.shape[1:]), np.nan, np.float32)
    table[is_filled] = logits
    return table


def sample_combinations(
    index: Index, modalities: Sequence[str]
) -> tuple[Int[np.ndarray, "n"], Int[np.ndarray, "n"]]:
    """Chooses the examples to put in each case that lacks two or more of many inputs.

    There are too many such cases to put every example in each. All cases take their examples in one
    random order, so that many examples are seen both with a given input and without it.

    Returns:
        The position and the case of each entry. There are none if the cases are too many even so.
    """
    combinations = [case for case in range(missing.case_count(modalities)) if case.bit_count() > 1]
    size = min(MOST_SAMPLED, MOST_SAMPLED_IN_ALL // len(combinations))
    if size < FEWEST_SAMPLED:
        return np.zeros(0, int), np.zeros(0, int)
    shuffled = np.random.default_rng(0).permutation(len(index))
    natural_cases = index.cases[shuffled]
    samples = [shuffled[natural_cases & case == natural_cases][:size] for case in combinations]
    return np.concatenate(samples), np.repeat(combinations, list(map(len, samples)))


def logits_in_combinations(
    engine: Engine,
    params: Params,
    split: Split,
    cache: inference.Cache,
    shapes_from: Sequence[Split],
) -> Combinations:
    """Returns the logits of the entries that `sample_combinations` chooses."""
    positions, cases = sample_combinations(split.index, engine.model.modalities)
    if not len(cases):
        return Combinations(positions, cases, np.zeros((0, len(engine.model.task.classes))))
    logits = inference.infer(
        engine, params, split, cases, positions=positions, cache=cache, shapes_from=shapes_from
    )
    return Combinations(positions, cases, logits.astype(np.float32))
