"""Scores a run's best checkpoint on a split, at any missing type and rate."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath

from data_pipelines import missing
from data_pipelines.dataset import Dataset, FeatureSpec
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.store import overview, prepare
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.evaluation import relabelling, robustness
from mmprompt_jax.evaluation.every_case import logits_in_combinations, logits_in_every_case
from mmprompt_jax.runs import calibration, masks, trained
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RESULTS, CannotWrite, RunFolder
from mmprompt_jax.runs.trained import TrainedRun
from mmprompt_jax.runs.training_rows import TrainingRows, prior_logits
from mmprompt_jax.runtime import processes
from mmprompt_jax.tasks import scoring

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
SaveLogits = Callable[[CaseLogits, RunFolder, str], None]  # Its last argument names the split.


def evaluate(
    workdir: epath.PathLike,
    split: str = "test",
    overrides: Mapping[str, Any] | None = None,
    mask_seed: int | None = None,
    resources: Resources | None = None,
    curve: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Scores the best checkpoint of a run on one split. The run's results.json stays as it is.

    Args:
        workdir: The run's folder.
        split: "train", "val" or "test".
        overrides: Settings to change, such as the missing rule or `data.path`.
        mask_seed: Decides which examples lose a modality. By default it is the run's seed.
        resources: A backbone and a dataset that are already loaded, to share between calls.
        curve: Whether to add the scores at every missing type and rate.
        trust_code: Whether to import the user's code that the run names.

    Returns:
        That split's results, in the form of results.json.
    """
    if split not in SPLITS:
        raise UserError(f"The split must be one of {', '.join(SPLITS)}, not {split!r}.")
    folder = RunFolder(workdir)
    resources = resources or Resources()
    manifest = trained.read_manifest(folder, overrides or {}, trust_code)
    settings = manifest.settings
    # These two calls refuse a bad missing type or data path before any weights are read.
    missing.cases_of_type(masks.rule_of(settings, split).type, manifest.modalities)
    prepare.open_source(settings.data)
    processes.start(settings.runtime)
    is_imported = manifest.data_fingerprint is None
    is_finished = is_imported or bool(folder.read_current(RESULTS))
    run = trained.open_run(folder, manifest, resources)
    dataset = dataset_to_score(run, split, resources)
    data_features = _describe_features(dataset.features)
    run_features = _describe_features(manifest.features)
    if data_features != run_features:
        raise UserError(
            f"The data has the features {data_features}, and the run takes {run_features}."
        )
    if dataset.splits[split].index.labels is None:
        raise UserError(prepare.unlabelled_help(settings.data, split))
    if not is_data_of(run, dataset):
        logger.info("This is not the data that the run was trained on.")

    def save_if_finished(logits: CaseLogits, folder: RunFolder, split: str) -> None:
        if is_finished:  # Until then, only the job that trains the run writes to it.
            with contextlib.suppress(CannotWrite):  # A read-only run is only scored again.
                logits.save(folder, split)

    seed = settings.seed if mask_seed is None else mask_seed
    summary = score(run, dataset, split, seed, save_if_finished, curve)
    return results(run, dataset, {split: summary})


def score(
    run: TrainedRun,
    dataset: Dataset,
    split: str,
    seed: int,
    save_logits: SaveLogits = CaseLogits.save,
    curve: bool = False,
) -> dict[str, Any]:
    """Returns the summary of a run's scores on a split, under the missing rule of its settings.

    Args:
        run: The trained model.
        dataset: The data to score.
        split: The name of one of its splits.
        seed: Decides which examples lose a modality.
        save_logits: Stores newly computed logits with the run.
        curve: Whether to add the scores at every missing type and rate.
    """
    manifest = run.manifest
    task = manifest.task
    logits = case_logits(run, dataset, split, save_logits)
    cases = masks.cases_of(manifest.settings, logits.index, manifest.modalities, split, seed)
    summary = logits.summarize(task, manifest.modalities, cases)
    if run.calibration:
        summary["calibrated"] = run.calibration.scores(task, manifest.modalities, logits, cases)
    if curve:
        summary["curves"] = robustness.summarize(task, manifest.modalities, logits, split)
    rule = dataclasses.asdict(masks.rule_of(manifest.settings, split))
    return {**summary, "missing": {**rule, "seed": seed}}


def calibrate(run: TrainedRun, dataset: Dataset) -> TrainedRun:
    """Fits what `calibration.*` asks for on the validation split, and returns the run with it.

    The calibration is also stored in the run's folder.
    """
    manifest = run.manifest
    settings = manifest.settings
    logits = case_logits(run, dataset, "val")
    cases = masks.cases_of(settings, logits.index, dataset.modalities, "val", settings.seed)
    priors = prior_logits(run.folder)
    fitted = calibration.fit(
        settings.calibration, manifest.task, logits, cases, manifest.class_weights, priors
    )
    processes.on_leader(lambda: fitted.save(run.folder))
    return dataclasses.replace(run, calibration=fitted)


def case_logits(
    run: TrainedRun, dataset: Dataset, split: str, save_logits: SaveLogits = CaseLogits.save
) -> CaseLogits:
    """Returns the logits of each example in each missing case, from the run's folder if it can."""
    manifest = run.manifest
    # Stored logits are used only if all this is the same. Runs store the text, so it must stay.
    origin = (
        f"step {run.step}, {np.dtype(run.engine.dtype)}, data {dataset.fingerprint}, "
        f"{manifest.settings.backbone.absent_image} for an absent image"
    )
    leave_one_out = run.engine.model.leave_one_out
    needs_combinations = leave_one_out and split == "val"
    stored = CaseLogits.load(run.folder, split)
    is_whole = stored and (stored.combinations is not None or not needs_combinations)
    if stored and is_whole and (stored.origin, stored.checkpoint) == (origin, run.checkpoint):
        return stored

    # Validation chose its shapes for "test" and "val", so these reuse its compiled programs.
    names = sorted(dataset.splits.keys() & {"test", "val", split})
    shapes_from = [dataset.splits[name] for name in names]
    cache = ActivationCache(manifest.settings, manifest.backbone_fingerprint, dataset)
    arguments = run.engine, run.params, dataset.splits[split], cache, shapes_from
    table = logits_in_every_case(*arguments)
    combinations = logits_in_combinations(*arguments) if needs_combinations else None
    index = relabelling.index_for_run(manifest, dataset, split)
    logits = CaseLogits(index, table, origin, run.checkpoint, leave_one_out, combinations)
    # Scores on other data must not replace those that the run's report rests on.
    if is_data_of(run, dataset):
        processes.on_leader(lambda: save_logits(logits, run.folder, split))
    return logits


def results(
    run: TrainedRun, dataset: Dataset, summaries: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """Joins the splits' summaries in the form of results.json, and adds the caveats on them.

    The caveats are those of `TrainingRows.compare`, and the "absent_classes" of a split.
    """
    manifest = run.manifest
    is_training_data = manifest.data_fingerprint == dataset.fingerprint
    training_rows = TrainingRows.load(run.folder)
    if training_rows is None and is_training_data:
        training_rows = TrainingRows.of(dataset)

    joined: dict[str, Any] = {"metric": manifest.task.metric}
    for split, summary in summaries.items():
        caveats: dict[str, Any] = {"seen_in_training": None}
        index = relabelling.index_for_run(manifest, dataset, split)
        if training_rows:
            is_run_val = is_training_data and split == "val"
            content_keys = dataset.content_keys(split)
            caveats = training_rows.compare(manifest.task, index, content_keys, is_run_val)
        if absent := overview.absent_classes(manifest.task, index):
            caveats["absent_classes"] = absent
        for section, values in scoring.as_results(split, summary | caveats).items():
            joined[section] = joined.get(section, {}) | values
    scored_cases = {case for summary in summaries.values() for case in summary["scores"]}
    return joined | {
        "cut_texts": dict(dataset.cut_texts),
        "untrained_cases": [case for case in manifest.untrained_cases if case in scored_cases],
        "best_step": run.step,
        "checkpoint": run.checkpoint,
        "sources": dict(dataset.sources),
        "notes": list(dataset.notes),
    }


def dataset_to_score(run: TrainedRun, split: str, resources: Resources) -> Dataset:
    """Returns the dataset that the settings name. Another table without splits is scored whole.

    Raises:
        UserError: If the split would have to be drawn from other data than the run's, since it
            could then hold rows that training saw.
    """
    data = run.manifest.settings.data
    training_path = files.resolve(run.folder.read_manifest().settings.data.path)
    path = files.resolve(data.path)
    has_other_path = bool(data.path) and path != training_path

    def all_rows_as_split() -> Dataset:
        scored = split, run.manifest.task
        return processes.on_every_host(lambda: prepare.prepare(data, run.preprocessor, scored))

    # A table with one of these names could be the run's own after a move. Only preparing it tells.
    if has_other_path and not path.is_dir() and path.stem not in (training_path.stem, "train"):
        return all_rows_as_split()
    try:
        dataset = resources.dataset(data, run.preprocessor)
    except UserError:
        if not has_other_path:
            raise
        return all_rows_as_split()  # It need not be fit to train on.
    if is_data_of(run, dataset) or split not in dataset.drawn:
        return dataset
    if has_other_path and {"val", "test"} <= set(dataset.drawn):
        logger.info("A drawn %s split would be arbitrary here, so every row is scored.", split)
        return all_rows_as_split()
    raise UserError(
        f"This is not the data that the run was trained on, and it has no {split} split of its "
        "own. One drawn from it now could hold rows that training saw. Put the rows to score in "
        "a table of their own, and give that as data.path."
    )


def is_data_of(run: TrainedRun, dataset: Dataset) -> bool:
    """Returns whether the run was trained on this data. For an imported run, any data counts."""
    return run.manifest.data_fingerprint in (None, dataset.fingerprint)


def _describe_features(features: Iterable[FeatureSpec]) -> list[str]:
    return [f"{spec.name} ({spec.width} wide)" for spec in features]
