"""Checks an export against its run, on made-up rows that come from no training row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.prediction import encoding, from_logits, samples
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.predictor import Predictor

CHECK_SIZES = (2, 100)  # Of the made-up rows; see `samples.random_row`.

# Some of the made-up rows by their numbers, and the logits that were computed for them.
_Trial = tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n C"]]


def largest_difference(run: Predictor, exported: Predictor) -> float:
    """Returns how far an export's predictions are from its run's.

    The shapes of both predictors are changed on the way.
    """
    run_split = _made_up_rows(run.description)
    cases = run_split.index.cases
    _, lengths = run.description.layout.sizes(run_split.index, cases)
    # The run takes the plainest way: one shape of the complete case, in which it skips nothing.
    run.shapes = [next(shape for shape in run.shapes if shape.length >= lengths.max())]
    expected = _comparable(run.description, _logits(run, run_split), cases)

    differences = []
    for rows, logits in _trials(exported):
        found = _comparable(exported.description, logits, cases[rows])
        differences.append(np.abs(found - expected[rows]).max())
    return float(np.max(differences))


def _trials(exported: Predictor) -> Iterator[_Trial]:
    """Yields an export's logits for all rows as a user would get them, and then by each program."""
    description = exported.description
    split = _made_up_rows(description)
    cases = split.index.cases
    logits, reused = exported.first_pass(split)
    yield np.arange(len(cases)), logits

    # A program is tried on the longest row that it holds, among those of its own group if any.
    groups, lengths = description.layout.sizes(split.index, cases)
    for group, length in description.lengths:
        in_group = groups == group
        fitting = np.flatnonzero((lengths <= length) & (in_group | (group == missing.COMPLETE)))
        if len(fitting):
            chosen = fitting[np.lexsort((lengths[fitting], in_group[fitting]))[-1]]
            exported.shapes = [Shape(group, 1, length)]
            alone = MemorySplit.of([split.examples[chosen]], split.modalities)
            yield np.array([chosen]), _logits(exported, alone)

    if reuse := exported.tower_reuse:
        # Each row is made from the complete row that leads its size, as explaining would make it.
        leading_rows = np.flatnonzero(cases == missing.COMPLETE)
        sources = np.repeat(leading_rows, len(cases) // len(leading_rows))
        groups, lengths = reuse.sizes(description.layout, split.index)
        for group, length in reuse.lengths:
            fitting = np.flatnonzero((lengths <= length) & (groups == group))
            if len(fitting):
                exported.reuse_shapes = [Shape(group, 1, length)]
                logits = exported.logits_in_cases(split, sources[fitting], cases[fitting], reused)
                yield fitting, logits


def _made_up_rows(description: ModelDescription) -> MemorySplit:
    """Returns short and long made-up rows: complete, without each input, and with each alone."""
    names = frozenset(description.preprocessor.names)
    absences: set[frozenset[str]] = {frozenset()}
    for name in names:
        absences |= {frozenset([name]), names - {name}}
    absences.discard(names)  # A row needs at least one input.
    rows: list[dict[str, Any]] = []
    for size in CHECK_SIZES:
        complete_row = samples.random_row(description, size)
        for absent in sorted(absences, key=sorted):
            rows.append({key: value for key, value in complete_row.items() if key not in absent})
    examples = [encoding.encode_made_up(description, row) for row in rows]
    return MemorySplit.of(examples, description.preprocessor.names)


def _logits(model: Predictor, split: MemorySplit) -> Float[np.ndarray, "N C"]:
    """Returns the logits of the whole model."""
    return model.outputs(split, ["logits"])["logits"]


def _comparable(
    description: ModelDescription, logits: Float[np.ndarray, "N C"], cases: Int[np.ndarray, "N"]
) -> Float[np.ndarray, "N C"]:
    """Returns the probabilities, or a regression's values in units of its labels' spread."""
    return from_logits.explained_values(description, logits, cases) / description.task.spread
