"""Builds a config's model, parameters and data: for `train`, or for a loop of your own."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from data_pipelines import missing
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.collate import with_inputs_nested, with_inputs_on_top
from data_pipelines.batching.sampler import Sampler
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import DataRules, Dataset, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities import templates
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.store import prepare
from mmprompt_jax.config import Settings, sections, to_settings
from mmprompt_jax.config.schema import AnyConfig
from mmprompt_jax.engine import assemble, auxiliary, frozen_towers, inference
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.engine import Engine, make_engine
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.engine.resources import Pretrained, Resources
from mmprompt_jax.methods.experts import kind_of_experts
from mmprompt_jax.methods.stack import method as stack_method
from mmprompt_jax.methods.stack.fitting import FittedStack
from mmprompt_jax.models.context import Batch
from mmprompt_jax.models.method import MEMORY, Method, remembers
from mmprompt_jax.models.network import Network, Output
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs import masks, memories, trained
from mmprompt_jax.runs.folder import (
    MANIFEST,
    MEMORIES,
    RESULTS,
    Manifest,
    RunFolder,
    with_absolute_paths,
)
from mmprompt_jax.runtime import mesh, processes
from mmprompt_jax.tasks import scoring
from mmprompt_jax.tasks.balance import class_weights
from mmprompt_jax.training import mean_tokens, observing
from mmprompt_jax.training.step import weighted_loss
from mmprompt_jax.training.warm_start import WarmStart
from mmprompt_jax.training.warm_up import PausingLoader


def validate(settings: Settings, resources: Resources, folder: RunFolder | None = None) -> None:
    """Raises a `UserError` for impossible settings, without reading any examples.

    A run that is resumed from `folder`, or starts from another, is checked against the backbone
    that it had, since the hub may have another by now. Only finding that one may read weights.
    """
    templates.check_special_tokens(settings.data.template)
    modalities = prepare.check(settings.data)
    for split in ("train", "val", "test"):
        missing.cases_of_type(masks.rule_of(settings, split).type, modalities)
    backbone = _pretrained_for(settings, resources, folder).backbone
    assemble.check(settings, backbone)
    auxiliary.encoder_of(sections.methods(settings), backbone.revisions)


def _pretrained_for(
    settings: Settings, resources: Resources, folder: RunFolder | None
) -> Pretrained:
    """Returns the backbone as the run in `folder` or `train.init_from` had it, or else as new."""
    init_from = RunFolder(settings.train.init_from) if settings.train.init_from else None
    for source in folder, init_from:
        if source and source.has(MANIFEST) and (source.has_checkpoint() or source.has(RESULTS)):
            return trained.pretrained_of(source, source.read_manifest(), settings, resources)
    return resources.pretrained(settings)


class Setup:
    """Gives the parts of training for a config. Each part is made when it is first used.

    A loop of your own needs `trainable`, `frozen`, `batches`, `apply` or `loss`, and `score`: see
    examples/own_loop.py.

    Attributes:
        settings: The checked config.
        resources: Loads the backbone and the data, and keeps them for other runs.
        devices: The device mesh.
        folder: The run's folder, which `train` gives. It keeps the methods' memories.
        earlier: The manifest of the launch that `train` resumes, whose rules for the data hold.
    """

    def __init__(
        self, config: AnyConfig, resources: Resources | None = None, folder: RunFolder | None = None
    ):
        """Checks the config, joins any other hosts, and starts the devices."""
        self.settings = with_absolute_paths(to_settings(config))
        self.resources = resources or Resources()
        processes.start(self.settings.runtime)
        validate(self.settings, self.resources, folder)
        self.devices = mesh.make_mesh(self.settings.runtime.fsdp)
        self.folder = folder
        self.earlier: Manifest | None = None

    @property
    def module(self) -> Network:
        """Returns the Flax module."""
        return self.engine.model.module

    @functools.cached_property
    def trainable(self) -> Params:
        """Returns the starting values of the trainable parameters, on the host."""
        params = self.unprepared
        if self.warm_start:
            return self.warm_start.params(params, self.manifest, self._model_for, self.devices)
        for name, method in self.engine.model.methods.items():
            if name in params:
                params = params | {name: method.prepare(params[name], self)}
        return params

    @functools.cached_property
    def unprepared(self) -> Params:
        """Returns the trainable parameters as initialised, before any method's `prepare`."""
        model = frozen_towers.left_out(self.engine.model)
        return assemble.initial_params(model, self.pretrained.weights, self.settings.seed)

    @property
    def frozen(self) -> Params:
        """Returns the parameters that never change, on the devices.

        Pass them to a compiled function as an argument, or JAX embeds them in the program.
        """
        return merge_params(self.resources.frozen(self.engine, self.pretrained), self.memories)

    def apply(self, trainable: Params, frozen: Params, batch: Batch) -> Output:
        """Runs the module at the device's precision, with dropout on training batches."""
        return self.engine.apply(merge_params(frozen, trainable), with_inputs_nested(batch))

    def loss(self, trainable: Params, frozen: Params, batch: Batch) -> Float[Array, ""]:
        """Returns the mean training loss of a batch."""
        batch = with_inputs_nested(batch)
        return weighted_loss(trainable, frozen, batch, self.engine, self.manifest.class_weights)

    def batches(self, epochs: int = 1) -> Iterator[Batch]:
        """Yields the training batches that `train` would, each whole and on the devices.

        A batch has "label", "weight" and each input's arrays by name. An input that is itself
        called "label", "weight" or the like is in `batch["inputs"]`.

        Rows of padding have the `weight` 0. Lengths are rounded up to a power of two. On an
        accelerator, loading pauses around the first batch of each length, so that your step can
        first run undisturbed. Use each batch before you ask for the next.
        """
        plan = functools.partial(self._plan_whole_batches, epochs)
        split = self.dataset.splits["train"]
        every_example = np.arange(len(split.index)), split.index.cases
        self._loader.pause()  # An auxiliary encoder may be about to run for the first time.
        split = self.cache.with_auxiliary_embeddings(self.engine, split, *every_example)
        return (with_inputs_on_top(batch) for batch in self._loader.batches(split, plan))

    def _plan_whole_batches(self, epochs: int, first_step: int) -> Iterator[MicroBatch]:
        """Yields one micro-batch with all of a step's examples, for the steps from `first_step`."""
        sampler = self.sampler
        layout = self.engine.for_training().model.layout
        device_count = self.devices.size
        rows = math.ceil(self.settings.train.batch_size / device_count) * device_count
        for step in range(first_step, epochs * sampler.steps_per_epoch):
            epoch, step_in_epoch = divmod(step, sampler.steps_per_epoch)
            if step_in_epoch == 0 or step == first_step:
                cases = sampler.cases(epoch)
                batches = sampler.batches(epoch)
                lengths = layout.sizes(sampler.index, cases).lengths.clip(min=1)
                longest = int(lengths.max())
            positions = batches[step_in_epoch]
            power_of_two = 2 ** math.ceil(math.log2(lengths[positions].max()))
            yield MicroBatch(
                Shape(missing.COMPLETE, rows, min(power_of_two, longest)),
                positions,
                cases[positions],
                weight=1 / len(positions),
                dropout_stream=(self.settings.seed, step),
            )

    @functools.cached_property
    def _loader(self) -> PausingLoader:
        return PausingLoader(self.engine.for_training())

    def score(self, trainable: Params, split: str = "val") -> dict[str, float | None]:
        """Returns the main metric on all of a split, and on each case, under its missing rule."""
        self._loader.pause()  # This may be the scoring program's first run, in mid-epoch.
        params = merge_params(self.frozen, mesh.place_state(trainable, self.devices))
        cases = self.cases(split, self.settings.seed)
        examples = self.dataset.splits[split]
        logits = inference.infer(self.engine, params, examples, cases, cache=self.cache)
        return self.summarize(split, logits)["scores"]

    def summarize(self, split: str, logits: Float[np.ndarray, "N C"]) -> dict[str, Any]:
        """Returns all the metrics of a split's logits, overall and for each missing case."""
        labels = self.dataset.splits[split].index.labels
        if labels is None:
            raise UserError(prepare.unlabelled_help(self.settings.data, split))
        cases = self.cases(split, self.settings.seed)
        return scoring.summarize(self.manifest.task, self.dataset.modalities, logits, labels, cases)

    def cases(self, split: str, seed: int) -> Int[np.ndarray, "N"]:
        """Returns the missing case of each example of a split, drawn by its rule with a seed."""
        index = self.dataset.splits[split].index
        return masks.cases_of(self.settings, index, self.dataset.modalities, split, seed)

    def observe(
        self, observer: Method, positions: Int[np.ndarray, "n"] | None = None, split: str = "train"
    ) -> PyTree:
        """Runs the pretrained backbone without dropout on a split's rows, each in its own case.

        Args:
            observer: The only method that the backbone runs with. It has no parameters.
            positions: The rows of the split; by default, all.
            split: The name of the split.

        Returns:
            The arrays that the observer's hooks put in `context.shared["seen"]`, with a row for
            each of the positions.
        """
        return self._observe(observer, positions, split)

    def mean_tokens(self, layers: Mapping[str, range]) -> dict[str, Float[np.ndarray, "layers D"]]:
        """Returns, by encoder, the mean token that enters these layers on some training rows."""
        seed = self.settings.seed
        rows = mean_tokens.sample_rows(
            self.cases("train", seed), len(self.dataset.modalities), seed
        )
        recorder = mean_tokens.Recorder(tuple(layers.items()))
        sums = self._observe(recorder, rows, "train", mean_tokens.SumByExample(recorder))
        return mean_tokens.means_of(sums)

    def _observe(
        self,
        observer: Method,
        positions: Int[np.ndarray, "n"] | None,
        split: str,
        output_fn: inference.OutputFunction | None = None,
    ) -> PyTree:
        self._loader.pause()
        cases = self.cases(split, self.settings.seed)
        if positions is None:
            positions = np.arange(len(cases))
        frozen = self.resources.frozen(self.engine, self.pretrained)
        params = merge_params(frozen, mesh.place_state(self.unprepared, self.devices))
        examples = self.dataset.splits[split]
        return observing.observe(
            self.engine,
            params,
            observer,
            examples,
            positions,
            cases[positions],
            self.cache,
            output_fn,
        )

    @functools.cached_property
    def memories(self) -> Params:
        """Returns the arrays that the methods' `remember` hooks make from the training rows.

        They are on the devices. A resumed run reads them from its folder, and does not make them
        again.
        """
        model = self.engine.model
        folder = self.folder
        if not memories.are_kept(model):
            return {}
        if folder is None:
            return mesh.place_state(self._compute_memories(), self.devices)
        if not processes.from_leader(lambda: folder.has_checkpoint() and folder.has(MEMORIES)):
            computed = self._compute_memories()
            processes.on_leader(lambda: memories.save(folder, model, computed))
        # They come from the file in any case, so that all hosts have the leader's rounding.
        stored = processes.on_every_host(lambda: memories.load(folder, model))
        return mesh.place_state(stored, self.devices)

    def _compute_memories(self) -> Params:
        """Calls each method's `remember`, and returns the results as a tree of parameters."""
        methods = self.engine.model.methods
        return {
            name: {MEMORY: method.remember(self)}
            for name, method in methods.items()
            if remembers(method)
        }

    @property
    def is_stacked(self) -> bool:
        """Returns whether the head is the stack, which is fitted directly and takes no steps."""
        return kind_of_experts(self.settings) == "stack"

    @functools.cached_property
    def fitted_stack(self) -> FittedStack:
        """Returns the stacked head, fitted on the training rows, with its out-of-fold scores."""
        return stack_method.fit_on(self)

    @functools.cached_property
    def cache(self) -> ActivationCache:
        """Returns the cache of the frozen encoders' activations on this data."""
        return ActivationCache(self.settings, self.pretrained.fingerprint, self.dataset)

    @functools.cached_property
    def warm_start(self) -> WarmStart | None:
        """Returns the run that `train.init_from` names, or None if this run resumes its own.

        It is also None if that setting is empty.
        """
        if not self.settings.train.init_from:
            return None
        if self.folder and processes.from_leader(self.folder.has_checkpoint):
            return None
        return processes.on_every_host(lambda: WarmStart(self.settings))

    @property
    def _source_manifest(self) -> Manifest | None:
        """Returns the manifest of the run that the parameters come from: another, or this one."""
        return self.warm_start.manifest if self.warm_start else self.earlier

    @functools.cached_property
    def pretrained(self) -> Pretrained:
        """Returns the pretrained backbone, with its weights and its tokenizer."""
        pretrained = _pretrained_for(self.settings, self.resources, self.folder)
        if self.warm_start:
            self.warm_start.check_backbone(pretrained)
        return pretrained

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        """Returns what turns raw rows into examples, by a resumed run's rules if there is one."""
        preprocessor = self.pretrained.preprocessor(self.pretrained.tokenizer)
        rules = self.earlier.data_rules if self.earlier else self.resources.data_rules
        return dataclasses.replace(preprocessor, rules=rules)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """Returns the prepared splits, which are prepared now if the cache lacks them."""
        return self.resources.dataset(self.settings.data, self.preprocessor)

    @property
    def _data_rules(self) -> DataRules:
        """Returns the data's rules, changed to suit the run that this one starts from, if any.

        If that run scaled each row's features to a mean square of 1, this one must do so too.
        """
        rules = self.dataset.rules
        source = self._source_manifest
        if source is None or not self.dataset.features or not rules.keeps_feature_magnitude:
            return rules
        inherits = not source.data_rules.keeps_feature_magnitude
        return dataclasses.replace(rules, inherits_unit_features=inherits)

    @functools.cached_property
    def manifest(self) -> Manifest:
        """Returns the description of this run that config.json holds."""
        dataset = self.dataset
        index = dataset.splits["train"].index
        labels = index.labels
        assert labels is not None
        case_names = np.array(missing.case_names(dataset.modalities))
        is_trained = self._trained_cases()
        source = self._source_manifest
        if self.settings.train.init_from and source:
            # A run that lists no cases, as an imported one does, counts as trained on all of them.
            is_trained = is_trained | np.isin(case_names, source.trained_cases or case_names)
        return Manifest(
            settings=self.settings,
            task=dataset.task,
            modalities=dataset.modalities,
            backbone_fingerprint=self.pretrained.fingerprint,
            data_fingerprint=dataset.fingerprint,
            trained_cases=tuple(case_names[is_trained].tolist()),
            features=dataset.features,
            class_weights=class_weights(
                dataset.task, labels, self.settings.loss.balance, index.weights
            ),
            data_rules=self._data_rules,
            backbone_rules=self.pretrained.backbone.revisions.rules_version,
            hub_commits=self._hub_commits(),
        )

    def _trained_cases(self) -> Bool[np.ndarray, "cases"]:
        """Returns which missing cases training will see."""
        if not self.is_stacked:
            return np.any(self.sampler.seen(self.steps), axis=0)
        # The stack has learners for each input alone, and so suits any case of the inputs it sees.
        modalities = self.dataset.modalities
        is_seen = missing.present(self.cases("train", self.settings.seed), modalities).any(axis=0)
        every_case = np.arange(missing.case_count(modalities))
        return np.any(missing.present(every_case, modalities) & is_seen, axis=1)

    def _hub_commits(self) -> dict[str, str]:
        """Returns the commit of each hub model that this run reads, by its name."""
        backbone = self.pretrained.backbone
        sources = [*backbone.sources, backbone.tokenizer_files]
        if encoder := auxiliary.encoder_of(sections.methods(self.settings), backbone.revisions):
            sources.append(encoder.source)
        return {source.name: source.commit for source in sources if source and source.commit}

    @functools.cached_property
    def engine(self) -> Engine:
        """Returns the model, fitted to the devices."""
        model = self._model_for(self.dataset.task)
        model = dataclasses.replace(model, class_weights=self.manifest.class_weights)
        return make_engine(model, self.settings.runtime, self.devices)

    def _model_for(self, task: Task) -> Model:
        """Returns the model of these settings and inputs, with a head for the given task."""
        return assemble.assemble(
            self.settings,
            self.pretrained.backbone,
            self.pretrained.tokenizer,
            task,
            self.dataset.modalities,
            self.dataset.features,
            self._data_rules,
        )

    @functools.cached_property
    def sampler(self) -> Sampler:
        """Returns what decides the examples of each step, and their missing cases."""
        return Sampler(
            index=self.dataset.splits["train"].index,
            modalities=self.dataset.modalities,
            masks=functools.cache(functools.partial(self.cases, "train")),
            resample=self.settings.missing.resample,
            batch_size=self.settings.train.batch_size,
            seed=self.settings.seed,
            leave_one_out=self.settings.data.has_many_inputs,
        )

    @property
    def steps(self) -> int:
        """Returns the run's number of steps: all its epochs, or `train.max_steps` if fewer."""
        if self.is_stacked:
            return 0
        steps = self.settings.train.epochs * self.sampler.steps_per_epoch
        return min(steps, self.settings.train.max_steps or steps)
