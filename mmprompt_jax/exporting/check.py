"""Checks an export against its run, on made-up rows.

The run is no exact reference, since it too computes in float32. Where a head sums thousands of
large terms that mostly cancel, the run's own result depends on their order by more than
`TOLERANCE`, and the export's is no further from the exact one. So a larger difference is accepted
only if the model is measured to be that sensitive to rounding.
"""

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from data_pipelines import missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Shape
from data_pipelines.errors import UserError
from mmprompt_jax.prediction import encoding, from_logits, samples
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.pretrained.parts import Params

logger = logging.getLogger(__name__)

TOLERANCE = 1e-5  # Of a probability, or of a regression's value in units of its labels' spread.
ONNX_TOLERANCE = 1e-4  # Another runtime approximates functions such as erf in other ways.
ROUNDING_MARGIN = 8  # `_rounding_error` is the largest of only a few trials.
MAX_TOLERANCE = 1e-3  # However sensitive the model is.
NUDGED_TRIALS = 3
OTHER_BATCH_SIZE = 4
CHECK_SIZES = (2, 100)  # Of the made-up rows; see `samples.random_row`.

# Some of the made-up rows by their numbers, and the logits that were computed for them.
_Trial = tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n C"]]


def checked_difference(
    run: RunPredictor,
    exported: Predictor,
    tolerance: float = TOLERANCE,
    in_one_batch: Callable[[MemorySplit], Float[np.ndarray, "N C"]] | None = None,
) -> float:
    """Returns how far an export's predictions are from its run's.

    The shapes of both predictors are changed on the way.

    Args:
        run: The run's predictor.
        exported: The export's.
        tolerance: The difference that is accepted without further measuring.
        in_one_batch: Gives the export's logits for all rows side by side, to be compared as well.

    Raises:
        UserError: If that is beyond the tolerance, and further than rounding explains.
    """
    logger.info("Checking the export against the run.")
    run_split = _made_up_rows(run.description)
    cases = run_split.index.cases
    _, lengths = run.description.layout.sizes(run_split.index, cases)
    # The run takes the plainest way: one shape of the complete case, in which it skips nothing.
    run.shapes = [next(shape for shape in run.shapes if shape.length >= lengths.max())]
    expected = _comparable(run.description, _logits(run, run_split), cases)

    trials = list(_trials(exported))
    if in_one_batch:
        trials.append((np.arange(len(cases)), in_one_batch(_made_up_rows(exported.description))))
    differences = []
    for rows, logits in trials:
        found = _comparable(exported.description, logits, cases[rows])
        differences.append(np.abs(found - expected[rows]).max())
    difference = float(np.max(differences))
    if difference <= tolerance:
        return difference
    rounding_error = _rounding_error(run, run_split, expected)
    tolerance = np.clip(ROUNDING_MARGIN * rounding_error, tolerance, MAX_TOLERANCE)
    if not difference <= tolerance:  # Written so that NaN fails too.
        raise UserError(
            f"The export's predictions differ from the run's by {difference:.2g}, more than "
            f"{tolerance:.2g}, so it has been removed. `serve` takes the run itself."
        )
    return difference


def _rounding_error(
    run: RunPredictor, split: MemorySplit, expected: Float[np.ndarray, "N C"]
) -> float:
    """Returns how far the run's own predictions move by rounding alone.

    In some trials each weight's last bit changes at random. That misses the small terms that a long
    sum always loses, so another trial has a larger batch, whose sums are compiled in another order.
    """
    rng = np.random.default_rng(0)

    def nudged(weight: Array) -> Array:
        if weight.dtype != np.float32:
            return weight
        values = np.asarray(weight)
        directions = rng.choice(np.array([-np.inf, np.inf], np.float32), weight.shape)
        neighbours = np.where(values == 0, values, np.nextafter(values, directions))
        return jax.device_put(neighbours, weight.sharding)

    def error_of(params: Params, rows: int) -> float:
        trial = copy.copy(run)
        trial.run = dataclasses.replace(run.run, params=params)
        trial.shapes = [Shape(shape.group, rows, shape.length) for shape in run.shapes]
        found = _comparable(run.description, _logits(trial, split), split.index.cases)
        return np.abs(found - expected).max()

    errors = [error_of(jax.tree.map(nudged, run.run.params), rows=1) for _ in range(NUDGED_TRIALS)]
    errors.append(error_of(run.run.params, OTHER_BATCH_SIZE))
    return float(np.nan_to_num(np.max(errors)))


def _trials(exported: Predictor) -> Iterator[_Trial]:
    """Yields an export's logits for all rows as a user would get them, and then by each program."""
    description = exported.description
    split = _made_up_rows(description)
    cases = split.index.cases
    logits, reused = exported.first_pass(split)
    yield np.arange(len(cases)), logits

    if exported.towers:
        yield from _trials_of_towers(exported, split)
    else:
        yield from _trials_of_whole_model(exported, split)

    if reuse := exported.tower_reuse:
        # Each row is made from the complete row that leads its size, as explaining would make it.
        leading_rows = np.flatnonzero(cases == missing.COMPLETE)
        sources = np.repeat(leading_rows, len(cases) // len(leading_rows))
        groups, lengths = reuse.sizes(description.layout, split.index)
        for group, length in reuse.lengths:
            fitting = np.flatnonzero((lengths <= length) & (groups == group))
            if len(fitting) and exported.is_worth_trying(group, length):
                exported.reuse_shapes = [Shape(group, 1, length)]
                logits = exported.logits_in_cases(split, sources[fitting], cases[fitting], reused)
                yield fitting, logits


def _trials_of_whole_model(exported: Predictor, split: MemorySplit) -> Iterator[_Trial]:
    """Tries each program on the longest row that it holds, among those of its own group if any."""
    groups, lengths = exported.description.layout.sizes(split.index, split.index.cases)
    for group, length in exported.description.lengths:
        in_group = groups == group
        fitting = np.flatnonzero((lengths <= length) & (in_group | (group == missing.COMPLETE)))
        if len(fitting) and exported.is_worth_trying(group, length):
            chosen = fitting[np.lexsort((lengths[fitting], in_group[fitting]))[-1]]
            exported.shapes = [Shape(group, 1, length)]
            alone = MemorySplit.of([split.examples[chosen]], split.modalities)
            yield np.array([chosen]), _logits(exported, alone)


def _trials_of_towers(exported: Predictor, split: MemorySplit) -> Iterator[_Trial]:
    """Tries each tower's programs on the longest row that they hold and that has only its input."""
    towers = exported.towers
    assert towers and exported.tower_reuse
    _, lengths = exported.description.layout.sizes(split.index, split.index.cases)
    for group, length in exported.tower_reuse.tower_lengths:
        fitting = np.flatnonzero((lengths <= length) & (split.index.cases == group))
        if len(fitting) and exported.is_worth_trying(group, length):
            chosen = fitting[np.argmax(lengths[fitting])]
            shapes = [Shape(group, 1, length)]
            exported.towers = dataclasses.replace(towers, shapes=shapes, shapes_on_demand=shapes)
            alone = MemorySplit.of([split.examples[chosen]], split.modalities)
            logits, _ = exported.first_pass(alone)
            yield np.array([chosen]), logits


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
