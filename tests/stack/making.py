"""Makes a stack's examples from plain arrays, as the encoders would give them."""

import numpy as np

from data_pipelines.dataset import Task
from mmprompt_jax.methods.stack import fitting, model
from mmprompt_jax.methods.stack.learner import NO_TERM, Labels, Reading


def task_of(labels):
    if labels.dtype.kind == "f":
        return Task("regression", ("value",), "mae", labels.mean(), labels.std())
    if labels.ndim == 2:
        return Task("multi_label", tuple("abcdef"[: labels.shape[1]]), "macro_f1")
    return Task("single_label", tuple(map(str, range(labels.max() + 1))), "accuracy")


def table(numbers):
    return Reading(numbers.astype(np.float32), np.full(numbers.shape, NO_TERM, np.int32))


def examples(kinds, readings, labels, **more):
    defaults = {
        "present": np.ones((len(labels), len(kinds)), bool),
        "groups": np.arange(len(labels)),
    }
    return fitting.Examples(task_of(labels), kinds, readings, labels=labels, **defaults | more)


def labels_of(labels, weights=None):
    """Returns a learner's `Labels`, in which row n has the fold n mod 3."""
    task = task_of(labels)
    values = np.eye(len(task.classes))[labels] if task.kind == "single_label" else labels
    weights = np.ones(len(labels)) if weights is None else weights
    values = values.reshape(len(labels), -1).astype(np.float32)
    return Labels(task, values, weights, np.arange(len(labels)) % 3)


def fit_and_test(kinds, readings, labels, train_size):
    """Fits on the first rows, and returns the fit and its predictions for the others."""
    train = [reading.take(slice(train_size)) for reading in readings]
    test = [reading.take(slice(train_size, None)) for reading in readings]
    training = examples(kinds, train, labels[:train_size])
    fitted = fitting.fit(training, seed=0)
    present = np.ones((len(labels) - train_size, len(kinds)), bool)
    logits = model.logits(fitted.arrays, test, present)
    if training.task.kind == "regression":
        return fitted, training.task.centre + training.task.spread * logits[:, 0].astype(float)
    return fitted, logits.argmax(1)
