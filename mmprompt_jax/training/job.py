"""Takes a config to a finished run: `train` starts or resumes it, and then tests it."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.modalities import data_frames
from data_pipelines.store import prepare
from mmprompt_jax.config import schema, to_settings
from mmprompt_jax.engine import assemble
from mmprompt_jax.engine.cost import multiply_accumulates
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.engine.parameter_counts import trainable_by_part
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.evaluation import evaluate
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs import calibration, lock, stored_frames
from mmprompt_jax.runs.checkpoints import Checkpoints, Progress
from mmprompt_jax.runs.folder import (
    CALIBRATION,
    DERIVED,
    HISTORY,
    MANIFEST,
    RESULTS,
    TOKENIZER,
    TRAINING_ROWS,
    Manifest,
    RunFolder,
    may_differ_by_host,
    with_absolute_paths,
)
from mmprompt_jax.runs.trained import TrainedRun, check_backbone, read_tokenizer
from mmprompt_jax.runs.training_rows import TrainingRows
from mmprompt_jax.runtime import mesh, processes
from mmprompt_jax.training import direct_fit, loop, score_warnings, step
from mmprompt_jax.training.monitor import OnMetrics, tagged
from mmprompt_jax.training.setup import Setup

logger = logging.getLogger(__name__)


def train(
    config: schema.AnyConfig,
    workdir: epath.PathLike,
    resources: Resources | None = None,
    on_metrics: OnMetrics | None = None,
    *,
    data: Any = None,
) -> dict[str, Any]:
    """Trains or resumes a run, tests its best checkpoint and returns what results.json holds.

    Notes that bear on the score, such as on unread columns, are raised as Python warnings.

    Args:
        config: The run's settings.
        workdir: The run's folder, local or `gs://`. If it holds this run already, that is resumed.
        resources: Backbones and data that earlier runs of this process have loaded.
        on_metrics: Is called on the first host as `on_metrics(metrics, step)`, with each step's
            numbers, such as "train/loss", and with every score.
        data: A frame, or a dict with one for each split: see docs/python.md.

    Raises:
        UserError: If the settings, the data or the workdir cannot be used, or training diverges.
        Stopped: If a signal asked for a stop. The same call then resumes the run.
    """
    if isinstance(resources, dict) or data_frames.is_frame(resources):
        raise UserError("Give frames by name, as in train(config, workdir, data=frame).")
    settings = with_absolute_paths(to_settings(config))
    folder = RunFolder(workdir)
    processes.start(settings.runtime)
    folder.check_usable(settings)
    if on_metrics is None or not processes.is_leader():
        on_metrics = _ignore_metrics

    # `Setup` checks the settings. Made before the lock, it lets bad ones leave no folder behind,
    # but frames can only be checked once they are stored in the folder.
    setup = Setup(settings, resources, folder) if data is None else None
    with contextlib.ExitStack() as stack:
        check_lock = stack.enter_context(_lock_on_leader(folder))
        frame_notes: list[str] = []
        if setup is None:
            stored = stored_frames.stored(data, settings, folder)
            stored_settings, frame_notes = stack.enter_context(stored)
            setup = Setup(stored_settings, resources, folder)
        setup.earlier = folder.check_usable(settings)  # Again, now that no other job can write.
        # With files, a command or a program that logs progress has shown the notes already.
        is_unsaid = data is not None or not logger.isEnabledFor(logging.INFO)
        warns = is_unsaid and processes.is_leader()
        if warns:
            score_warnings.warn([*frame_notes, *score_warnings.about_data(setup.dataset)])
        results = _train_and_test(setup, folder, check_lock, on_metrics)
        if warns:
            score_warnings.warn(score_warnings.about_results(results))
            score_warnings.warn(direct_fit.caveats(folder))
        return results


def _ignore_metrics(metrics: dict[str, float], step: int) -> None:
    """Takes the place of `on_metrics` where there is none."""


@contextlib.contextmanager
def _lock_on_leader(folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Has the leader hold the folder's lock, and yields a function that raises if it is lost.

    If the lock cannot be had, all hosts raise. On the other hosts the function does nothing.
    """
    with contextlib.ExitStack() as stack:
        checks: list[Callable[[], None]] = []
        processes.on_leader(lambda: checks.append(stack.enter_context(lock.hold(folder))))
        yield checks[0] if checks else lambda: None


def _train_and_test(
    setup: Setup, folder: RunFolder, check_lock: Callable[[], None], on_metrics: OnMetrics
) -> dict[str, Any]:
    """Does whatever the run in a locked folder still needs, and returns its results."""
    settings = setup.settings
    calibration.check(settings.calibration, setup.dataset.task)
    _check_same_inputs(setup, folder)
    _record_launch(setup, folder, check_lock)
    _check_hosts_agree(setup, folder)
    if (metric := setup.manifest.task.metric) != setup.dataset.task.metric:
        logger.info("This run is scored by %s instead, as train.metric says.", metric)
    results = _stored_results(folder)
    if results and ("test" in results or not _will_test(setup)):
        logger.info("This run is already finished.")
        return results

    forward_cost = _forward_cost(setup)
    with contextlib.closing(Checkpoints(folder, writable=True)) as checkpoints:
        if setup.is_stacked:
            trained = _fit_stack(setup, folder, checkpoints, check_lock)
        else:
            trained = _take_steps(setup, folder, checkpoints, check_lock, on_metrics, forward_cost)
    progress = trained.progress
    best_params = checkpoints.params(progress.best_step, like=trained.params)

    results = _score_best(setup, folder, merge_params(trained.frozen, best_params), progress) | {
        "devices": setup.devices.size,
        "attention": setup.engine.attention,
        "precision": np.dtype(setup.engine.dtype).name,
        "resumed_from_step": trained.resumed_from_step,
        "steps": setup.steps,
        "train_seconds": round(progress.seconds, 1),
        "parameters": trained.parameter_counts,
        "trained_on_hidden_inputs": setup.engine.model.reads_unmasked,
        **forward_cost,
    }
    processes.on_every_host(check_lock)
    processes.on_leader(lambda: folder.write_json(RESULTS, results))
    if setup.is_stacked:  # Otherwise the loop has reported its validations.
        on_metrics(tagged("val", results["metric"], results["val"]), setup.steps)
    if _will_test(setup):
        on_metrics(tagged("test", results["metric"], results["test"]), setup.steps)
    return _stored_results(folder)


class _Trained(NamedTuple):
    """Holds what scoring needs of a run whose training has ended."""

    params: Params  # The latest values of the trainable parameters, on the devices.
    frozen: Params
    progress: Progress
    resumed_from_step: int
    parameter_counts: dict[str, int]


def _take_steps(
    setup: Setup,
    folder: RunFolder,
    checkpoints: Checkpoints,
    check_lock: Callable[[], None],
    on_metrics: OnMetrics,
    forward_cost: dict[str, int],
) -> _Trained:
    """Trains from the latest checkpoint, if there is one, to the last step."""
    settings = setup.settings
    frozen = setup.frozen
    constants, state, total = step.prepare(
        setup.engine,
        settings.optimizer,
        setup.steps,
        setup.trainable,
        frozen,
        settings.train.batch_size,
    )
    parameter_counts = _parameter_counts(setup.engine.model, state.params, frozen)
    params, optimizer_state, progress = checkpoints.resume(state.params, state.optimizer)
    state = step.State(params, optimizer_state)
    resumed_from_step = progress.step
    _log_start(setup, parameter_counts, forward_cost, resumed_from_step)
    is_trained = progress.validations and progress.validations[-1]["step"] == setup.steps
    if not is_trained:
        processes.on_leader(folder.remove_derived)
        state = loop.fit(
            setup,
            constants,
            state,
            total,
            progress,
            folder=folder,
            checkpoints=checkpoints,
            check_lock=check_lock,
            on_metrics=on_metrics,
        )
    return _Trained(state.params, frozen, progress, resumed_from_step, parameter_counts)


def _fit_stack(
    setup: Setup, folder: RunFolder, checkpoints: Checkpoints, check_lock: Callable[[], None]
) -> _Trained:
    """Fits the stacked head, unless an earlier launch has."""
    logger.info("%s", setup.engine)
    started = time.monotonic()
    frozen = setup.frozen  # It includes the stack, which is fitted or read here.
    params = mesh.place_state(setup.unprepared, setup.devices)
    progress = checkpoints.progress()
    resumed_from_step = progress.step
    if not resumed_from_step:
        seconds = time.monotonic() - started
        progress = direct_fit.record(setup, params, seconds, folder, checkpoints, check_lock)
    fitted = assemble.count_params(setup.memories)
    counts = {"trainable": fitted, "head": fitted, "frozen": assemble.count_params(frozen) - fitted}
    return _Trained(params, frozen, progress, resumed_from_step, counts)


def _stored_results(folder: RunFolder) -> dict[str, Any]:
    """Returns results.json as the leader reads it, or nothing if it is absent or out of date."""
    return processes.from_leader(lambda: folder.read_current(RESULTS)) or {}


def _will_test(setup: Setup) -> bool:
    """Returns whether the run ends with a test: if that is asked for and the split has labels."""
    return setup.settings.train.test and setup.dataset.splits["test"].index.labels is not None


def _check_same_inputs(setup: Setup, folder: RunFolder) -> None:
    """Raises if the run's earlier launch had another backbone, tokenizer or data."""
    if setup.earlier is None:
        return
    check_backbone(setup.earlier, setup.pretrained, folder)
    if read_tokenizer(folder).to_str() != setup.pretrained.tokenizer.to_str():
        raise UserError(f"The run in {folder.path} began with another tokenizer.")
    if setup.earlier.data_fingerprint != setup.dataset.fingerprint:
        raise UserError(
            f"The data has changed since the run in {folder.path} began. "
            "Choose another workdir to train on it as it is now."
        )


def _record_launch(setup: Setup, folder: RunFolder, check_lock: Callable[[], None]) -> None:
    """Writes the manifest, the training rows and the tokenizer, and removes what they outdate."""
    # What may yet be refused is tried first, so that a refusal leaves the folder as it was.
    for split in ("val", "test"):
        setup.cases(split, setup.settings.seed)  # Reads any stored tables of masks.
    inherited_rows = None
    if setup.warm_start:
        _ = setup.trainable  # Fits the parameters of `train.init_from` to this model.
        inherited_rows = setup.warm_start.training_rows()
    earlier = setup.earlier
    manifest = setup.manifest

    def write() -> None:
        """Deletes the files that this launch makes stale, and writes those that describe it."""
        check_lock()
        if folder.has(MANIFEST) and not earlier:  # The run starts afresh.
            folder.remove_derived((*DERIVED, HISTORY))
            folder.remove_events()
        elif earlier and folder.has_checkpoint() and _calibration_changed(earlier, manifest):
            folder.remove_derived((RESULTS, CALIBRATION))
        folder.write_manifest(manifest)
        if not (earlier and folder.has(TRAINING_ROWS)):
            rows = TrainingRows.of(setup.dataset)
            if inherited_rows:
                rows = rows.after(inherited_rows)
            rows.save(folder)
        folder.write_bytes(TOKENIZER, setup.pretrained.tokenizer.to_str().encode())

    processes.on_leader(write)


def _calibration_changed(earlier: Manifest, current: Manifest) -> bool:
    """Returns whether the calibration of a run's earlier launch has to be fitted again."""
    if earlier.settings.calibration != current.settings.calibration:
        return True
    # The oldest runs did not record their class weights, and so were calibrated without them.
    return bool(earlier.class_weights) != bool(current.class_weights)


def _check_hosts_agree(setup: Setup, folder: RunFolder) -> None:
    """Raises unless all hosts see the workdir and have the same settings, data and devices.

    Hosts that disagree would hang, or train on a mixture, without saying why.
    """
    sees_workdir = TOKENIZER in folder.names_in()
    if not all(processes.gather(sees_workdir)):
        raise UserError(
            f"Not every host sees {folder.path}. Choose a gs:// path, or a folder that "
            "all of them mount."
        )
    values = schema.values_of(setup.settings)
    must_agree = {key: value for key, value in values.items() if not may_differ_by_host(key)}
    must_agree["the data"] = setup.manifest.data_fingerprint
    must_agree["the backbone"] = setup.manifest.backbone_fingerprint
    must_agree["the kind of device"] = str(setup.engine)
    leader, *others = processes.gather(must_agree)
    for number, other in enumerate(others, 1):
        if differing := [key for key in leader if leader[key] != other.get(key)]:
            raise UserError(f"Processes 0 and {number} differ in {', '.join(differing)}.")


def _parameter_counts(model: Model, trainable: Params, frozen: Params) -> dict[str, int]:
    """Returns the numbers of "trainable" and "frozen" parameters.

    The trainable ones are also counted by the part that they belong to, such as "head".
    """
    return {
        "trainable": assemble.count_params(trainable),
        **trainable_by_part(model, trainable),
        "frozen": assemble.count_params(frozen),
    }


def _forward_cost(setup: Setup) -> dict[str, int]:
    """Returns a training text's mean length, and the multiply-accumulates of a pass over it.

    Querying as Prompt sets out to save these, so only its runs, which have a template, spend the
    time to count them. For other runs the result is empty.
    """
    if not setup.settings.data.template:
        return {}
    model = setup.engine.model
    index = setup.dataset.splits["train"].index
    # A sound has a length too, so all but the text are hidden.
    only_text = sum(1 << bit for bit, name in enumerate(model.modalities) if name != "text")
    lengths = model.layout.sizes(index, index.cases | only_text).lengths
    length = max(round(lengths.mean()), 2)
    return {"mean_tokens": length, "multiply_accumulates": multiply_accumulates(model, length)}


def _log_start(
    setup: Setup, counts: dict[str, int], forward_cost: dict[str, int], resumed_from_step: int
) -> None:
    """Logs what is about to be trained, on what devices, and from which step."""
    parts = sorted(counts.keys() - {"trainable", "frozen"})
    logger.info(
        "Training %s parameters (%s); %s are frozen.",
        f"{counts['trainable']:,}",
        ", ".join(f"{name} {counts[name]:,}" for name in parts),
        f"{counts['frozen']:,}",
    )
    logger.info("%s", setup.engine)
    if resumed_from_step:
        logger.info("Resuming after step %d of %d.", resumed_from_step, setup.steps)
    if forward_cost:
        logger.info(
            "A forward pass over a text of the mean %d tokens takes %s multiply-accumulates.",
            forward_cost["mean_tokens"],
            f"{forward_cost['multiply_accumulates']:,}",
        )


def _score_best(
    setup: Setup, folder: RunFolder, best_params: Params, progress: Progress
) -> dict[str, Any]:
    """Calibrates and tests the best step's parameters, and returns the scores of results.json."""
    settings = setup.settings
    manifest = setup.manifest
    preprocessor = dataclasses.replace(setup.preprocessor, rules=manifest.data_rules)
    run = TrainedRun(folder, manifest, setup.engine, best_params, progress.best_step, preprocessor)

    if calibration.applies(settings.calibration, manifest.task):
        run = evaluate.calibrate(run, setup.dataset)
    summaries = {"val": evaluate.score(run, setup.dataset, "val", settings.seed)}
    if _will_test(setup):
        summaries["test"] = evaluate.score(run, setup.dataset, "test", settings.seed)
    elif settings.train.test:
        logger.info("%s", prepare.unlabelled_help(settings.data, "test"))
    return evaluate.results(run, setup.dataset, summaries)
