"""Fits a stack: chooses the learners for each input, cross-validates them, and weighs them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines import progress, target_values
from data_pipelines.dataset import MIN_ROWS, Task
from mmprompt_jax.methods.stack import counts, kernel_ridge, model, network, trees, weighing
from mmprompt_jax.methods.stack.folds import draw_folds
from mmprompt_jax.methods.stack.learner import (
    NO_TERM,
    Arrays,
    Fit,
    HeldOutScores,
    Labels,
    Learner,
    Presence,
    Reading,
    in_chunks,
)
from mmprompt_jax.methods.stack.model import ALL_INPUTS, LearnerName
from mmprompt_jax.methods.stack.regression_scale import RegressionScale
from mmprompt_jax.tasks import metrics

MAX_FLAGS = 128  # A table's rarer categories are read only by the learner on its categories.
MAX_FEATURES_FOR_TREES = 64  # Wider ones are taken for an embedding, where no channel stands out.
PREDICTABLE_RANK = 0.9  # See `_are_predictable`.


@dataclasses.dataclass(frozen=True)
class Examples:
    """Holds the training rows of a stack.

    Attributes:
        task: The kind of task, and its classes.
        kinds: Each input's kind, such as "text".
        readings: What the learners read of each input.
        present: Which inputs each row shows. What training's missing rule hides is absent.
        labels: Class numbers, flags of shape [N, C], or a regression's values.
        groups: A number that is equal for the rows that are held out together.
        weights: Each row's positive weight, or None if all are 1.
        times: Each row's time, if the data has times.
    """

    task: Task
    kinds: Sequence[str]
    readings: Sequence[Reading]
    present: Presence
    labels: Shaped[np.ndarray, "N ..."]
    groups: Int[np.ndarray, "N"]
    weights: Float[np.ndarray, "N"] | None = None
    times: Float[np.ndarray, "N"] | None = None


@dataclasses.dataclass(frozen=True)
class FittedStack:
    """Holds a fitted stack, and what cross-validation has shown of it.

    Attributes:
        arrays: The model, as `model.py` describes it. It holds nothing of a single row.
        held_out_scores: By learner, what gives the held-out scores of the rows fitted on.
        is_absurd: Which of the examples were left out for their labels.
        unlearned_classes: The classes that have too few rows to be learned.
    """

    arrays: dict[str, Any]
    held_out_scores: Mapping[str, HeldOutScores]
    is_absurd: Bool[np.ndarray, "N"]
    unlearned_classes: list[str]

    def held_out_logits(self, present: Presence) -> Float[np.ndarray, "n C"]:
        """Returns the out-of-fold logits of the rows that were fitted on, with these inputs."""
        present = present & self.arrays["is_known"]
        scores = {key: held_out(present) for key, held_out in self.held_out_scores.items()}
        return model.mixed(self.arrays, scores, present)


def fit(
    examples: Examples, seed: int, earlier: Mapping[LearnerName, Arrays] | None = None
) -> FittedStack:
    """Fits a stack on the examples.

    Args:
        examples: The training rows.
        seed: Decides the folds and each learner's own draws.
        earlier: Learners that were fitted on other rows, to be weighed beside the new ones.
    """
    rng = np.random.default_rng(seed)
    task = examples.task
    flags = table_flags(examples)
    readings = model.with_flags(examples.readings, flags)
    present = examples.present
    labels = _labels_of(examples, rng)

    is_absurd = np.zeros(len(labels), bool)
    if task.kind == "regression":
        is_far = target_values.are_absurd(examples.labels)
        if is_far.any() and not _are_predictable(is_far, examples.kinds, readings, present, labels):
            is_absurd = is_far
            readings = [reading.take(~is_absurd) for reading in readings]
            present = present[~is_absurd]
            labels = labels.take(~is_absurd)
        scale = RegressionScale(examples.labels[~is_absurd].astype(float))
        labels = dataclasses.replace(labels, values=scale.standardized[:, None].astype(np.float32))

    # The weights of a class with one row would be that row's vector, so no learner may see it.
    is_unlearned = (labels.values.sum(0) < 2) & (task.kind != "regression")
    if task.kind == "multi_label":  # The row still teaches its other labels.
        labels = dataclasses.replace(labels, values=labels.values * ~is_unlearned)
    present = present & ~labels.values[:, is_unlearned].any(1, keepdims=True)
    is_known = present.sum(0) >= MIN_ROWS
    present = present & is_known

    learners = dict(_fit_learners(examples.kinds, readings, present, labels, rng))
    for name, learner_arrays in (earlier or {}).items():
        learners[name] = _taken_over(name, learner_arrays, readings)
    arrays = weighing.weigh(learners, present, labels, rng)
    arrays |= {"prior": labels.prior.astype(np.float32), "is_known": is_known, "flags": flags}
    kept = arrays.get("learners", {})
    held_out_scores = {key: learners[LearnerName.parse(key)].held_out for key in kept}
    if task.kind == "regression":
        scores = {key: held_out(present) for key, held_out in held_out_scores.items()}
        predictions = model.mixed(arrays, scores, present)[:, 0]
        arrays["scale"] = scale.inverse(task, predictions, labels.weights)
    unlearned_classes = np.array(task.classes)[is_unlearned].tolist()
    return FittedStack(arrays, held_out_scores, is_absurd, unlearned_classes)


def _labels_of(examples: Examples, rng: np.random.Generator) -> Labels:
    """Returns the examples' labels in the learners' form, with newly drawn folds."""
    task = examples.task
    values = examples.labels.reshape(len(examples.labels), -1)
    strata = np.zeros(len(values), int)
    if task.kind == "single_label":
        values = metrics.flags(task, examples.labels)
        strata = examples.labels
    weights = np.ones(len(values)) if examples.weights is None else examples.weights
    folds = draw_folds(examples.groups, strata, examples.times, rng)
    return Labels(task, values.astype(np.float32), weights, folds)


def table_flags(examples: Examples) -> dict[str, Arrays]:
    """Returns, by the number of each table input that has any, its categories that get a flag."""
    flags = {}
    for number, (kind, reading) in enumerate(zip(examples.kinds, examples.readings, strict=True)):
        if kind == "table":
            assert reading.terms is not None
            if categories := _common_categories(reading.terms[examples.present[:, number]]):
                flags[str(number)] = categories
    return flags


def _common_categories(cells: Int[np.ndarray, "N columns"]) -> Arrays:
    """Returns the "codes" and "columns" of a table's commonest categories, or nothing."""
    codes, first_cells, row_counts = np.unique(cells, return_index=True, return_counts=True)
    row_counts[codes == NO_TERM] = 0
    commonest = np.argsort(-row_counts, kind="stable")[:MAX_FLAGS]
    commonest = commonest[row_counts[commonest] >= MIN_ROWS]
    if not len(commonest):
        return {}
    columns = first_cells[commonest] % cells.shape[1]
    return {"codes": codes[commonest].astype(np.int32), "columns": columns.astype(np.int32)}


def _fit_learners(
    kinds: Sequence[str],
    readings: Sequence[Reading],
    present: Presence,
    labels: Labels,
    rng: np.random.Generator,
) -> Iterator[tuple[LearnerName, Learner]]:
    """Yields every learner that suits these inputs, fitted on the rows that have its input."""
    names = []
    for number, (kind, has_input) in enumerate(zip(kinds, present.T, strict=True)):
        # With a single fold, nothing could show how good a learner is.
        if len(np.unique(labels.folds[has_input])) > 1:
            suitable = _learners_for(kind, readings[number], labels.task)
            names += [LearnerName(learner_kind, number) for learner_kind in suitable]
    if np.count_nonzero(present.sum(1) > 1) >= MIN_ROWS:
        names.append(LearnerName("network", ALL_INPUTS))

    with progress.Bar("Fitting the head", names, unit="learners") as bar:
        for name in bar:
            if name.input == ALL_INPUTS:
                yield name, Learner(*network.fit(readings, present, labels, rng))
                continue
            has_input = present[:, name.input]
            reading = readings[name.input].take(has_input)
            if fitted := _fit_on_one_input(name.kind, reading, labels.take(has_input), rng):
                yield name, _for_all_rows(fitted, has_input)


def _learners_for(kind: str, reading: Reading, task: Task) -> list[str]:
    """Returns the kinds of learner that suit an input of this kind."""
    learners = ["kernel"]
    if kind == "text":
        learners.append("words")
    if kind == "table":
        learners.append("categories")
    is_narrow = reading.vectors.shape[1] <= MAX_FEATURES_FOR_TREES
    has_columns = kind == "table" or (kind == "features" and is_narrow)
    if has_columns and len(task.classes) <= trees.MAX_CLASSES:
        learners.append("trees")
    return learners


def _fit_on_one_input(
    learner_kind: str, reading: Reading, labels: Labels, rng: np.random.Generator
) -> Fit | None:
    """Fits one of the learners that `_learners_for` names. Returns None if it learns nothing."""
    if learner_kind == "kernel":
        return kernel_ridge.fit(reading, labels, rng)
    if learner_kind == "trees":
        return trees.fit(reading, labels, rng)
    return counts.fit(reading, labels, is_text=learner_kind == "words")


def _for_all_rows(fitted: Fit, has_input: Bool[np.ndarray, "N"]) -> Learner:
    """Returns a learner of one input, whose held-out scores are 0 in the rows that lack it."""
    scores = np.zeros((len(has_input), fitted.held_out.shape[1]), np.float32)
    scores[has_input] = fitted.held_out
    return Learner(fitted.arrays, lambda present: scores)


def _taken_over(name: LearnerName, arrays: Arrays, readings: Sequence[Reading]) -> Learner:
    """Returns a learner that another run fitted, for which all of these rows are held out."""

    def held_out(present: Presence) -> Float[np.ndarray, "N C"]:
        def scores_of(rows: slice) -> Float[np.ndarray, "n C"]:
            some_readings = [reading.take(rows) for reading in readings]
            return model.learner_scores(name, arrays, some_readings, present[rows])

        return in_chunks(scores_of, len(present))

    if name.input == ALL_INPUTS:
        return Learner(arrays, held_out)
    every_row = np.ones((len(readings[0].vectors), len(readings)), bool)
    scores = held_out(every_row)  # A learner of one input gives the same in every case.
    return Learner(arrays, lambda present: scores)


def _are_predictable(
    is_far: Bool[np.ndarray, "N"],
    kinds: Sequence[str],
    readings: Sequence[Reading],
    present: Presence,
    labels: Labels,
) -> bool:
    """Returns whether the inputs tell the rows with far labels from the rest.

    Those labels are then real, as the prices of a few luxury goods are. It is so if some learner's
    held-out scores rank them, on average, above `PREDICTABLE_RANK` of all rows.
    """
    if is_far.sum() < MIN_ROWS:
        return False
    task = Task("multi_label", ("far",), "auroc")
    flags = dataclasses.replace(labels, task=task, values=is_far[:, None].astype(np.float32))
    for _, learner in _fit_learners(kinds, readings, present, flags, np.random.default_rng(0)):
        ranks = scipy.stats.rankdata(learner.held_out(present)[:, 0]) / len(labels)
        if ranks[is_far].mean() > PREDICTABLE_RANK:
            return True
    return False
