"""`train`: from a config to a finished run, starting or resuming it."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from data_pipelines import missing
from data_pipelines.batching.sampler import Sampler
from data_pipelines.dataset import Dataset, Split, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities import templates
from data_pipelines.store import prepare
from mmprompt_jax.assembly import assemble
from mmprompt_jax.assembly.cost import multiply_accumulates
from mmprompt_jax.assembly.engine import Engine, make_engine
from mmprompt_jax.assembly.resources import Pretrained, Resources
from mmprompt_jax.config import Settings, schema, to_settings
from mmprompt_jax.evaluation import evaluate
from mmprompt_jax.evaluation.forward import Scorer
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs import calibration, lock, masks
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
    is_of_host,
    with_absolute_paths,
)
from mmprompt_jax.runs.trained import TrainedRun, check_backbone, read_tokenizer
from mmprompt_jax.runs.training_rows import TrainingRows
from mmprompt_jax.runtime import mesh, processes
from mmprompt_jax.tasks import scoring
from mmprompt_jax.tasks.balance import class_weights
from mmprompt_jax.training import frozen_outputs
from mmprompt_jax.training.loop import Loop
from mmprompt_jax.training.monitor import Monitor
from mmprompt_jax.training.step import State, Stepper

logger = logging.getLogger(__name__)


def validate(settings: Settings, resources: Resources) -> None:
    """Refuses impossible settings, having read no weights and no examples."""
    templates.check_special_tokens(settings.data.template)
    modalities = prepare.check(settings.data)
    for split in ("train", "val", "test"):
        missing.cases_of_type(masks.rule_of(settings, split).type, modalities)
    assemble.check(settings, resources.pretrained(settings).backbone)


def train(
    config: ConfigDict | Settings | Mapping[str, Any],
    workdir: epath.PathLike,
    resources: Resources | None = None,
) -> dict[str, Any]:
    """Trains or resumes a run, tests its best checkpoint and returns what results.json holds."""
    settings, folder = with_absolute_paths(to_settings(config)), RunFolder(workdir)
    resources = resources or Resources()
    processes.start(settings.runtime)
    folder.check_usable(settings)
    validate(settings, resources)
    devices = mesh.make_mesh(settings.runtime.fsdp)

    with contextlib.ExitStack() as stack:
        lock_checks: list[Callable[[], None]] = []
        processes.on_leader(lambda: lock_checks.append(stack.enter_context(lock.hold(folder))))
        job = _Job(settings, folder, resources, devices, next(iter(lock_checks), lambda: None))
        return job.run()


@dataclasses.dataclass
class _Job:
    settings: Settings
    folder: RunFolder
    resources: Resources
    devices: jax.sharding.Mesh
    check_lock: Callable[[], None]

    @functools.cached_property
    def pretrained(self) -> Pretrained:
        fingerprint = self.earlier.backbone_fingerprint if self.earlier else None
        return self.resources.pretrained(self.settings, fingerprint)

    @functools.cached_property
    def earlier(self) -> Manifest | None:
        return self.folder.check_usable(self.settings)

    @functools.cached_property
    def dataset(self) -> Dataset:
        preprocessor = self.pretrained.preprocessor(self.pretrained.tokenizer)
        if self.earlier:
            preprocessor = dataclasses.replace(preprocessor, rules=self.earlier.data_rules)
        return self.resources.dataset(self.settings.data, preprocessor)

    @functools.cached_property
    def manifest(self) -> Manifest:
        data, labels = self.dataset, self.dataset.splits["train"].index.labels
        assert labels is not None
        names = np.array(missing.case_names(data.modalities))
        return Manifest(
            settings=self.settings,
            task=data.task,
            modalities=data.modalities,
            backbone_fingerprint=self.pretrained.fingerprint,
            data_fingerprint=data.fingerprint,
            trained_cases=tuple(names[self.sampler.seen(self.steps).any(0)].tolist()),
            features=data.features,
            class_weights=class_weights(data.task, labels, self.settings.loss.balance),
            data_rules=data.rules,
        )

    @functools.cached_property
    def engine(self) -> Engine:
        backbone, tokenizer = self.pretrained.backbone, self.pretrained.tokenizer
        task, modalities = self.dataset.task, self.dataset.modalities
        model = assemble.assemble(
            self.settings, backbone, tokenizer, task, modalities, self.dataset.features
        )
        model = dataclasses.replace(model, class_weights=self.manifest.class_weights)
        return make_engine(model, self.settings.runtime, self.devices)

    @functools.cached_property
    def sampler(self) -> Sampler:
        return Sampler(
            index=self.dataset.splits["train"].index,
            modalities=self.dataset.modalities,
            masks=functools.cache(functools.partial(self.cases, "train")),
            resample=self.settings.missing.resample,
            batch_size=self.settings.train.batch_size,
            seed=self.settings.seed,
        )

    @functools.cached_property
    def cost(self) -> dict[str, int]:
        """What Querying as Prompt sets out to save, so only its runs spend the time to count it."""
        if not self.settings.data.template:
            return {}
        model, index = self.engine.model, self.dataset.splits["train"].index
        length = max(round(model.layout.sizes(index, index.cases).lengths.mean()), 2)
        return {"mean_tokens": length, "multiply_accumulates": multiply_accumulates(model, length)}

    @property
    def steps(self) -> int:
        steps = self.settings.train.epochs * self.sampler.steps_per_epoch
        return min(steps, self.settings.train.max_steps or steps)

    def cases(self, split: str, seed: int) -> np.ndarray:
        index = self.dataset.splits[split].index
        return masks.cases_of(self.settings, index, self.dataset.modalities, split, seed)

    def run(self) -> dict[str, Any]:
        calibration.check(self.settings.calibration, self.dataset.task)
        self._claim_folder()
        manifest = self.manifest
        tests = self.settings.train.test and self.dataset.splits["test"].index.labels is not None
        results = processes.from_leader(self._stored_results)
        if results and ("test" in results or not tests):
            logger.info("This run is already finished.")
            return results

        frozen = self.resources.frozen(self.engine, self.pretrained)
        with contextlib.closing(Checkpoints(self.folder, writable=True)) as checkpoints:
            progress, resumed_from, like = self._fit(checkpoints, frozen)
        best = assemble.merge(frozen, checkpoints.params(progress.best_step, like))
        preprocessor = dataclasses.replace(
            self.pretrained.preprocessor(self.pretrained.tokenizer), rules=manifest.data_rules
        )
        run = TrainedRun(self.folder, manifest, self.engine, best, progress.best_step, preprocessor)

        validation = next(v for v in progress.validations if v["step"] == progress.best_step)
        summaries = {"val": {kind: x for kind, x in validation.items() if kind != "step"}}
        if self.settings.calibration.thresholds or self.settings.calibration.temperatures:
            run = evaluate.calibrate(run, self.dataset)
            summaries["val"] = evaluate.score(run, self.dataset, "val", self.settings.seed)
        if tests:
            summaries["test"] = evaluate.score(run, self.dataset, "test", self.settings.seed)
        elif self.settings.train.test:
            logger.info("%s", prepare.unlabelled_help(self.settings.data, "test"))
        results = evaluate.results(run, self.dataset, summaries) | {
            "devices": self.devices.size,
            "resumed_from_step": resumed_from,
            "steps": self.steps,
            "train_seconds": round(progress.seconds, 1),
            "parameters": _parameter_counts(like, frozen),
            **self.cost,
        }
        processes.on_every_host(self.check_lock)
        processes.on_leader(lambda: self.folder.write_json(RESULTS, results))
        return processes.from_leader(self._stored_results)

    def _stored_results(self) -> dict[str, Any] | None:
        return self.folder.read_current(RESULTS)

    def _claim_folder(self) -> None:
        """Checks that an earlier launch had the same backbone and data, and records this one."""
        if earlier := self.earlier:
            check_backbone(earlier, self.pretrained, self.folder)
            if read_tokenizer(self.folder).to_str() != self.pretrained.tokenizer.to_str():
                raise UserError(f"The run in {self.folder.path} began with another tokenizer.")
            if earlier.data_fingerprint != self.dataset.fingerprint:
                raise UserError(
                    f"The data has changed since the run in {self.folder.path} began. "
                    "Choose another workdir to train on it as it is now."
                )
        for split in ("val", "test"):  # Any stored table that is wanting should fail now.
            self.cases(split, self.settings.seed)

        def write() -> None:
            self.check_lock()
            if self.folder.has(MANIFEST) and not self.folder.has_checkpoint():
                self.folder.remove_derived((*DERIVED, HISTORY))
            elif earlier and _fitted_to(earlier) != _fitted_to(self.manifest):
                self.folder.remove_derived((RESULTS, CALIBRATION))
            self.folder.write_manifest(self.manifest)
            if not (earlier and self.folder.has(TRAINING_ROWS)):
                TrainingRows.of(self.dataset).save(self.folder)
            self.folder.write_bytes(TOKENIZER, self.pretrained.tokenizer.to_str().encode())

        processes.on_leader(write)
        self._check_hosts(self.manifest)

    def _check_hosts(self, manifest: Manifest) -> None:
        """Hosts that disagree would hang, or train on a mixture, without saying why."""
        sees_workdir = TOKENIZER in self.folder.names_in()
        if not all(processes.gather(sees_workdir)):
            raise UserError(
                f"Not every host sees {self.folder.path}. Choose a gs:// path, or a folder that "
                "all of them mount."
            )
        values = schema.values_of(self.settings)
        own = {key: values[key] for key in values if not is_of_host(key)} | {
            "the data": manifest.data_fingerprint,
            "the backbone": manifest.backbone_fingerprint,
            "the kind of device": str(self.engine),
        }
        first, *others = processes.gather(own)
        for number, other in enumerate(others, 1):
            if keys := [key for key in first if first[key] != other.get(key)]:
                raise UserError(f"Processes 0 and {number} differ in {', '.join(keys)}.")

    def _fit(self, checkpoints: Checkpoints, frozen: Params) -> tuple[Progress, int, Params]:
        """Returns the progress, the step that it was resumed from, and the final parameters."""
        settings, engine = self.settings, self.engine
        params = assemble.start_values(engine.model, self.pretrained.weights, settings.seed)
        stepper = Stepper.create(engine, settings.optimizer, self.steps, params, frozen)
        *restored, progress = checkpoints.resume(*stepper.state)
        stepper.state = State(*restored)
        resumed_from = progress.step
        _announce(engine, params, frozen, progress.step, self.steps)
        if self.cost:
            logger.info(
                "A forward pass over a text of the mean %d tokens takes %s multiply-accumulates.",
                self.cost["mean_tokens"],
                f"{self.cost['multiply_accumulates']:,}",
            )
        if progress.validations and progress.validations[-1]["step"] == self.steps:
            return progress, resumed_from, stepper.state.params

        processes.on_leader(self.folder.remove_derived)
        train, val = self.dataset.splits["train"], self.dataset.splits["val"]
        val_cases = self.cases("val", settings.seed)
        scorer = Scorer.for_splits(engine, [val, self.dataset.splits["test"]])
        if frozen_outputs.are_constant(engine, params):
            logger.info("Nothing below the head changes, so the backbone runs only once.")
            once = Scorer.for_splits(engine, self.dataset.splits.values())
            started = time.monotonic()
            train = frozen_outputs.compute(once, frozen, train, self.sampler.seen(self.steps))
            progress.seconds += time.monotonic() - started
            val_wanted = np.eye(missing.case_count(self.dataset.modalities), dtype=bool)[val_cases]
            val = frozen_outputs.compute(once, frozen, val, val_wanted)
            stepper.engine = frozen_outputs.head_engine(engine)
            scorer = Scorer.for_splits(stepper.engine, [val])

        # Now, since the first validation comes while the training loader's threads run.
        scorer.warm_up(assemble.merge(frozen, stepper.state.params), val, val_cases)
        validate = functools.partial(_validate, self.manifest.task, scorer, frozen, val, val_cases)
        monitor = Monitor(self.folder, progress, self.steps, processes.is_leader(), self.check_lock)
        with contextlib.closing(monitor), stepper.reusing_memory():
            Loop(
                settings=settings,
                stepper=stepper,
                sampler=self.sampler,
                split=train,
                validate=validate,
                checkpoints=checkpoints,
                progress=progress,
                monitor=monitor,
                check_lock=self.check_lock,
            ).run()
        return progress, resumed_from, stepper.state.params


def _fitted_to(manifest: Manifest) -> tuple[object, ...]:
    """What calibration depends on. The oldest runs did not record their class weights."""
    return manifest.settings.calibration, bool(manifest.class_weights)


def _validate(
    task: Task,
    scorer: Scorer,
    frozen: Params,
    split: Split,
    cases: np.ndarray,
    params: Params,
    between: Callable[[], None],
) -> dict[str, Any]:
    model, labels = scorer.engine.model, split.index.labels
    assert labels is not None
    logits = scorer.run(assemble.merge(frozen, params), split, cases, between=between)
    return scoring.summarize(task, model.modalities, logits, labels, cases)


def _parameter_counts(trainable: Params, frozen: Params) -> dict[str, int]:
    groups = {name: assemble.count(tree) for name, tree in trainable.items()}
    return {"trainable": assemble.count(trainable), **groups, "frozen": assemble.count(frozen)}


def _announce(engine: Engine, params: Params, frozen: Params, step: int, steps: int) -> None:
    counts = _parameter_counts(params, frozen)
    groups = ", ".join(f"{name} {counts[name]:,}" for name in params)
    logger.info(
        "Training %s parameters (%s); %s are frozen.",
        f"{counts['trainable']:,}",
        groups,
        f"{counts['frozen']:,}",
    )
    logger.info("%s", engine)
    if step:
        logger.info("Resuming after step %d of %d.", step, steps)
