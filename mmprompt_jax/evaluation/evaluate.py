"""`evaluate`: scores a run's best checkpoint on a split, at any missing type and rate."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath

from data_pipelines import missing, prepare
from data_pipelines.dataset import UNKNOWN_ANSWER, Dataset, Index, Task
from data_pipelines.errors import UserError
from mmprompt_jax import masks
from mmprompt_jax.evaluation import robustness, summary
from mmprompt_jax.evaluation.case_logits import CaseLogits
from mmprompt_jax.evaluation.forward import Scorer
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RESULTS, CannotWrite, RunFolder
from mmprompt_jax.runs.trained import TrainedRun
from mmprompt_jax.runtime import processes
from mmprompt_jax.workbench import Workbench

SPLITS = ("train", "val", "test")
Keep = Callable[[CaseLogits, RunFolder, str], None]


def evaluate(
    workdir: epath.PathLike,
    split: str = "test",
    overrides: Mapping[str, Any] | None = None,
    mask_seed: int | None = None,
    workbench: Workbench | None = None,
    curve: bool = False,
) -> dict[str, Any]:
    """Returns one split's results in the form of results.json, which itself stays as it is."""
    if split not in SPLITS:
        raise UserError(f"The split must be one of {', '.join(SPLITS)}, not {split!r}.")
    folder, workbench = RunFolder(workdir), workbench or Workbench()
    manifest = trained.read_manifest(folder, overrides or {})
    settings = manifest.settings
    missing.cases_of_type(masks.rule_of(settings, split).type, manifest.modalities)
    prepare.check(settings.data)
    processes.start(settings.runtime)
    finished = manifest.data_fingerprint is None or folder.has(RESULTS)
    run = trained.open_run(folder, manifest, workbench)
    dataset = workbench.dataset(settings.data, run.preprocessor)
    known, given = ([f"{x.name} ({x.width} wide)" for x in y.features] for y in (manifest, dataset))
    if given != known:
        raise UserError(f"The data has the features {given}, and the run takes {known}.")
    if dataset.splits[split].index.labels is None:
        raise UserError(prepare.unlabelled_help(settings.data, split))
    seed = settings.seed if mask_seed is None else mask_seed

    def keep(logits: CaseLogits, folder: RunFolder, split: str) -> None:
        if finished:  # Until then, only the job that trains the run writes to it.
            with contextlib.suppress(CannotWrite):  # A read-only run is only scored again.
                logits.save(folder, split)

    return results(run, dataset, {split: score(run, dataset, split, seed, keep, curve)})


def score(
    run: TrainedRun,
    dataset: Dataset,
    split: str,
    seed: int,
    keep: Keep = CaseLogits.save,
    curve: bool = False,
) -> dict[str, Any]:
    manifest = run.manifest
    logits = case_logits(run, dataset, split, keep)
    cases = masks.cases_of(manifest.settings, logits.index, manifest.modalities, split, seed)
    found = logits.summarize(manifest.task, manifest.modalities, cases)
    if curve:
        found["curves"] = robustness.summarize(manifest.task, manifest.modalities, logits, split)
    rule = dataclasses.asdict(masks.rule_of(manifest.settings, split))
    return {**found, "missing": {**rule, "seed": seed}}


def case_logits(
    run: TrainedRun, dataset: Dataset, split: str, keep: Keep = CaseLogits.save
) -> CaseLogits:
    """Scores each example once in each case, unless the run has that stored already."""
    origin = f"step {run.step}, {np.dtype(run.engine.dtype)}, data {dataset.fingerprint}"
    stored = CaseLogits.load(run.folder, split)
    if stored is not None and stored.origin == origin:
        return stored
    index = _with_labels_of(run.manifest.task, dataset.task, dataset.splits[split].index)
    # With the shapes that validation has compiled.
    shared = [dataset.splits[name] for name in sorted({"val", "test", split})]
    scorer = Scorer.for_splits(run.engine, shared)
    found = CaseLogits(index, scorer.run_every_case(run.params, dataset.splits[split]), origin)
    # Scores on other data must not replace those that the run's report rests on.
    if run.manifest.data_fingerprint in (None, dataset.fingerprint):
        processes.on_leader(lambda: keep(found, run.folder, split))
    return found


def results(
    run: TrainedRun, dataset: Dataset, summaries: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    found: dict[str, Any] = {"metric": run.manifest.task.metric}
    for split, split_summary in summaries.items():
        for key, value in summary.as_results(split, split_summary).items():
            found[key] = found.get(key, {}) | value
    return found | {
        "untrained_cases": run.manifest.untrained_cases,
        "best_step": run.step,
        "sources": dict(dataset.sources),
    }


def _with_labels_of(task: Task, data_task: Task, index: Index) -> Index:
    """Numbers the labels as the model does, which other data or an imported run may not."""
    assert index.labels is not None
    if data_task == task or data_task.kind == task.kind == "regression":
        return index
    if {task.kind, data_task.kind} & {"regression", "multiple_choice"}:
        raise UserError(f"The run's task is {task.kind}, and this data's differs from it.")
    unknown = [name for name in data_task.classes if name not in task.classes]
    if unknown or (data_task.kind != task.kind and task.kind != "multi_label"):
        cause = f"the class {unknown[0]!r}" if unknown else "several labels to an example"
        raise UserError(
            f"The data has {cause}, which this run does not know. "
            "If the run was imported, give its class names with --classes."
        )
    numbers = np.array([task.classes.index(name) for name in data_task.classes])
    if task.kind != "multi_label":
        labels = np.where(index.labels == UNKNOWN_ANSWER, UNKNOWN_ANSWER, numbers[index.labels])
        return dataclasses.replace(index, labels=labels)
    flags = np.zeros((len(index), len(task.classes)), bool)
    one_each = index.labels.ndim == 1
    flags[:, numbers] = np.eye(len(numbers))[index.labels] if one_each else index.labels
    return dataclasses.replace(index, labels=flags)
