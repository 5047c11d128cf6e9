"""Logits of ideal models on generated data, whose true probabilities are known."""

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import IMAGE_TEXT, Index, Task
from mmprompt_jax.evaluation.held_out import HeldOut, MaskedLogits
from mmprompt_jax.runs.case_logits import CaseLogits, columns_of

TASKS = {
    "single_label": Task("single_label", tuple("abcde"), "accuracy"),
    "multiple_choice": Task("multiple_choice", ("a0", "a1", "a2", "a3"), "accuracy"),
    "multi_label": Task("multi_label", tuple("abcdef"), "macro_f1"),
    "regression": Task("regression", ("value",), "mae", centre=10.0, spread=3.0),
}


def logits(task, rng, size, strengths=(1.5, 0.7), natural=0, leave_one_out=False):
    """Each input adds independent evidence of the label. A strength may be one for each class."""
    classes = len(task.classes)
    if task.kind == "regression":
        evidence = [strength * rng.normal(size=(size, 1)) for strength in strengths]
        labels = task.centre + task.spread * (sum(evidence)[:, 0] + 0.5 * rng.normal(size=size))
    else:
        is_multi = task.kind == "multi_label"
        labels = rng.random((size, classes)) < 0.5 if is_multi else rng.integers(classes, size=size)
        truth = labels if is_multi else labels[:, None] == np.arange(classes)
        evidence = [
            strength * (strength * (truth - 0.5) + rng.normal(size=truth.shape))
            for strength in map(np.array, strengths)
        ]
    names = modalities(len(strengths))
    natural = np.broadcast_to(natural, size)
    columns = []
    for column, case in enumerate(missing.simulated_cases(names, leave_one_out)):
        cases = np.where(natural == 0, case, natural)[:, None]
        total = sum(part * (1 - (cases >> bit & 1)) for bit, part in enumerate(evidence))
        columns.append(np.where(columns_of(cases, leave_one_out) == column, total, np.nan))
    ids = np.arange(size).astype(str)
    index = Index(ids, ids, natural.copy(), labels)
    return CaseLogits(index, np.stack(columns, 1), "generated", leave_one_out=leave_one_out)


def modalities(count):
    return IMAGE_TEXT if count == 2 else tuple("pqrstu"[:count])


def held_out(task, stored, cases=None, inputs=2, **details):
    split = MaskedLogits(stored, stored.index.cases if cases is None else cases)
    return HeldOut(task, modalities(inputs), (split,), np.zeros(len(task.classes)), **details)


def rounded_up(value):
    """Returns a positive number rounded up to three significant digits."""
    unit = 10 ** (np.floor(np.log10(value)) - 2)
    return np.ceil(value / unit) * unit
