"""Sweeps whose runs are made up and not trained, so that reports on them are quick to test."""

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import IMAGE_TEXT, Index, Task
from mmprompt_jax.experiments import grid, sweep_file
from mmprompt_jax.experiments.runner import Sweep
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RESULTS, Manifest
from mmprompt_jax.tasks import scoring

TASKS = {
    "mmimdb": Task("multi_label", ("Drama", "Comedy", "War"), "macro_f1"),
    "food101": Task("single_label", ("pie", "tacos", "soup"), "accuracy"),
    "hateful_memes": Task("single_label", ("fine", "hateful"), "auroc"),
    "mosei": Task("regression", ("value",), "mae", centre=1.0, spread=2.0),
}


def case_logits(task, rng, modalities=IMAGE_TEXT, skill=1.0, size=60):
    """Pairs of examples share an item, and the first three pairs really lack a modality."""
    classes, cases = len(task.classes), missing.case_count(modalities)
    numbers, fixed = np.arange(size), np.random.default_rng(0)
    labels = (
        fixed.random((size, classes)) < 0.4 if task.kind == "multi_label" else numbers % classes
    )
    if task.kind == "regression":
        labels = fixed.normal(size=size)
    own = np.where((numbers < 6) & (cases > 1), 1 + numbers // 2 % 2, 0)
    ids, items = numbers.astype(str), (numbers // 2).astype(str)
    index = Index(ids, items, own, labels)
    signs = 2.0 * (labels if labels.ndim > 1 else labels[:, None] == range(classes)) - 1
    clarity = skill * np.array([1.0] + [0.5] * (cases - 1))
    logits = signs[:, None] * clarity[:, None] + rng.normal(size=(size, cases, classes))
    logits[(own[:, None] > 0) & (own[:, None] != np.arange(logits.shape[1]))] = np.nan
    return CaseLogits(index, logits.astype(np.float32), "made up")


def held_out(stored, data):
    """Returns the examples of one fold. The items take the folds in turn."""
    (rows,) = np.nonzero(stored.index.items.astype(int) % data.folds == data.fold)
    return CaseLogits(stored.index.take(rows), stored.logits[rows], stored.origin)


def finish(run, modalities=IMAGE_TEXT, task=None, data="data"):
    settings, folder = run.settings, run.folder
    task = task or TASKS.get(settings.data.name, TASKS["food101"])
    prompts = 144 * settings.prompt.length * (settings.prompt.kind != "none")
    rng = np.random.default_rng(list(run.name.encode()))
    stored = case_logits(task, rng, modalities, skill=1.0 if prompts else 0.4)
    if settings.data.folds:
        stored = held_out(stored, settings.data)
    stored.save(folder, "test")
    folder.write_manifest(manifest := Manifest(settings, task, modalities, "backbone", data, None))
    task = manifest.task
    results = {"metric": task.metric, "best_step": 1, "train_seconds": 90.0}
    results["parameters"] = {"trainable": 2000 + prompts, "head": 2000, "frozen": 10**6}
    for split in ("val", "test")[: 1 + settings.train.test]:
        cases = masks.cases_of(settings, stored.index, modalities, split, settings.seed)
        found = scoring.as_results(split, stored.summarize(task, modalities, cases))
        results |= {key: results.get(key, {}) | value for key, value in found.items()}
    folder.write_json(RESULTS, results)


def sweep(config, workdir, overrides=None, axes=None, finished=None, **details):
    """Returns a sweep of which so many runs, or all, are finished."""
    made = Sweep.create(grid.expand(config, overrides, axes), workdir, "0/1")
    sweep_file.write(made.workdir, made.grid, [run.folder for run in made.runs])
    for run in made.shard_runs[:finished]:
        finish(run, **details)
    return made
