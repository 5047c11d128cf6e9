"""Lists what a run has the devices do: fill the cache, train, validate and test.

It follows `training/job.py` and `training/loop.py`, with the same sampler, bin packer and rule for
caching. Only the sizes of the examples and of the weights are used.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines import missing
from data_pipelines.batching.bin_packing import BinPacker
from data_pipelines.batching.example_sizes import sizes_of_examples
from data_pipelines.batching.shaping import ExampleSizes
from data_pipelines.formats import files
from mmprompt_jax.engine import activation_cache, cache_rule, inference
from mmprompt_jax.engine.cache_rule import Activation
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.inference import LOGITS
from mmprompt_jax.evaluation.every_case import every_case, sample_combinations
from mmprompt_jax.experiments import cell_runs
from mmprompt_jax.planning import loading, programs
from mmprompt_jax.planning.planned_setup import PlannedSetup
from mmprompt_jax.planning.programs import MicroBatchWork, Parameters
from mmprompt_jax.runs import memories

CACHING = "caching"
TRAINING = "training"
VALIDATION = "validation"
TEST = "test"

Result = TypeVar("Result")


class Examples(NamedTuple):
    """Lists examples of a split as pairs of a position and a missing case. Positions may repeat."""

    split: str
    positions: Int[np.ndarray, "n"]
    cases: Int[np.ndarray, "n"]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Describes one part of a run: some micro-batches, and how many times they are run."""

    name: str  # CACHING, TRAINING, VALIDATION or TEST.
    work: MicroBatchWork
    repeats: int
    core_seconds: float  # That a host's core takes to load one example.
    architecture: Hashable  # Is equal for stages whose programs differ only in their sizes.


class Scheduler:
    """Lists the stages of runs that are trained one after another and share an activation cache.

    Nothing is computed or cached here. It only notes which activations earlier stages would have
    cached, so that later ones do not count them again.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        # By activation and split, a table [examples, cases] of what earlier stages would cache.
        self._is_scheduled: dict[Hashable, Bool[np.ndarray, "N K"]] = {}

    def stages(self, run: PlannedSetup) -> list[Stage]:
        """Returns a run's stages. Frozen encoders' outputs from earlier runs count as cached."""
        settings = run.settings
        splits = run.dataset.splits
        stages = []
        if memories.are_kept(run.engine.model):  # `Method.remember` reads the training split once.
            stages += self._scoring_stages(run, CACHING, self._as_masked(run, "train"))
        if run.steps:
            stages += self._training_stages(run)
            stages += self._scoring_stages(
                run, VALIDATION, self._as_masked(run, "val"), run.validations
            )
        stages += self._scoring_stages(run, VALIDATION, self._in_every_case(run, "val"))
        if run.engine.model.leave_one_out:
            positions, cases = sample_combinations(splits["val"].index, run.dataset.modalities)
            if len(cases):
                stages += self._scoring_stages(run, VALIDATION, Examples("val", positions, cases))
        if settings.train.test and splits["test"].index.labels is not None:
            stages += self._scoring_stages(run, TEST, self._in_every_case(run, "test"))
        return stages

    def _memoized(self, key: Hashable, make: Callable[[], Result]) -> Result:
        """Returns the result of `make`, which is called only the first time that a key is given."""
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]

    def _as_masked(self, run: PlannedSetup, split: str) -> Examples:
        """Returns each example of a split once, in the missing case that the run draws for it."""
        cases = run.cases(split, run.settings.seed)
        return Examples(split, np.arange(len(cases)), cases)

    def _in_every_case(self, run: PlannedSetup, split: str) -> Examples:
        """Returns each example of a split once for every missing case that a test scores it in."""
        cases, is_filled = every_case(run.engine, run.dataset.splits[split].index)
        return Examples(split, np.nonzero(is_filled)[0], cases[is_filled])

    def _training_stages(self, run: PlannedSetup) -> list[Stage]:
        """Returns any stages that cache activations for training, and then the training stage."""
        settings = run.settings
        examples = self._as_masked(run, "train")
        if self._activations(run, training=True):
            # The cache needs each example in every missing case that some epoch gives it.
            positions, cases = run.engine.model.training_examples(run.sampler, run.steps)
            examples = Examples("train", positions, cases)
        engine, caching_stages = self._with_cache(run, examples, training=True)
        engine = engine.for_training()

        # The seed changes which examples meet in a batch, but not the shapes or their mean counts.
        schedule = settings.missing, settings.train.batch_size, run.steps
        max_shapes = settings.runtime.max_shapes
        launches = self._memoized(
            (TRAINING, self._packing_key(run, engine), schedule, max_shapes),
            lambda: programs.training_launches(engine, run.sampler, run.steps, max_shapes),
        )
        parameters = Parameters.of(run.engine)
        work = programs.training_work(engine, parameters, run.sampler, run.steps, launches)
        return [*caching_stages, self._stage(run, TRAINING, work, examples, run.steps)]

    def _scoring_stages(
        self, run: PlannedSetup, name: str, examples: Examples, repeats: int = 1
    ) -> list[Stage]:
        """Returns any stages that cache these examples' activations, and then one that scores them.

        The last has the given `name`, and is run `repeats` times.
        """
        engine, caching_stages = self._with_cache(run, examples, training=False)
        splits = run.dataset.splits
        index = splits[examples.split].index
        packing_key = self._packing_key(run, engine)
        shapes_from = sorted({"test", "val", examples.split})
        packer = self._memoized(
            ("scoring shapes", packing_key, *shapes_from),
            lambda: inference.shapes_for_splits(engine, [splits[name] for name in shapes_from]),
        )
        # The seed changes which examples have each case, but hardly how many.
        rule = getattr(run.settings.missing, examples.split) if name != TEST else None
        launches = self._memoized(
            (name, packing_key, rule, len(examples.cases)),
            lambda: programs.scoring_launches(
                engine, packer, index, examples.positions, examples.cases
            ),
        )
        parameters = Parameters.of(run.engine)
        work = MicroBatchWork(engine, parameters, index, launches, len(examples.cases), LOGITS)
        return [*caching_stages, self._stage(run, name, work, examples, repeats)]

    def _stage(
        self, run: PlannedSetup, name: str, work: MicroBatchWork, examples: Examples, repeats: int
    ) -> Stage:
        """Returns a stage that repeats some work, with the cost of loading its examples."""
        cached = getattr(work.engine.model.layout, "activations", ())
        architecture = run.architecture, work.output_fn, *(activation.name for activation in cached)
        core_seconds = loading.core_seconds(work, examples.positions, examples.cases)
        return Stage(name, work, repeats, core_seconds, architecture)

    def _packing_key(self, run: PlannedSetup, engine: Engine) -> Hashable:
        """Returns a key that is equal for engines that pack the same data in the same way."""
        cost_model = engine.cost_model
        return run.settings.data, engine.model.layout, cost_model.tokens, cost_model.encoders

    def _activations(self, run: PlannedSetup, training: bool) -> list[Activation]:
        """Returns the frozen activations that the run would cache, given enough disk space."""
        settings = run.settings
        engine = run.engine
        if not settings.runtime.cache_outputs:
            return []
        is_local = files.is_local(settings.data.cache_dir or ".")
        allow_layers = is_local and settings.runtime.layer_cache_gb > 0 and not engine.model.dropout
        return self._memoized(
            ("activations", run.architecture, training, allow_layers),
            lambda: cache_rule.cacheable_activations(
                engine, Parameters.of(engine).merged, training, allow_layers
            ),
        )

    def _with_cache(
        self, run: PlannedSetup, examples: Examples, training: bool
    ) -> tuple[Engine, list[Stage]]:
        """Returns an engine that reads cached activations, and the stages that would cache them.

        If nothing can be cached for these examples, it returns the run's own engine and no stages.
        """
        engine = run.engine
        activations = self._activations(run, training)
        if (
            self._layer_bytes(run, activations, examples)
            > run.settings.runtime.layer_cache_gb * 1e9
        ):
            activations = [activation for activation in activations if activation.layer is None]
        if not activations:
            return engine, []
        layout = self._memoized(
            ("cached layout", run.architecture, engine.model.layout, *activations, training),
            lambda: activation_cache.cached_layout(
                engine, Parameters.of(engine).merged, tuple(activations), LOGITS, training
            ),
        )
        caching_stages = [
            self._caching_stage(run, activation, examples) for activation in activations
        ]
        return activation_cache.with_layout(engine, layout), list(filter(None, caching_stages))

    def _layer_bytes(
        self, run: PlannedSetup, activations: list[Activation], examples: Examples
    ) -> int:
        """Returns the disk space that the cached inputs of layers take for these examples."""
        split = run.dataset.splits[examples.split]
        total = 0
        for activation in activations:
            if activation.layer is not None:
                backbone = cache_rule.backbone_alone(run.engine, activation.bit)
                _, positions, cases = _examples_to_encode(activation, run, examples)
                total += activation_cache.bytes_needed(
                    backbone, activation, split, positions, cases
                )
        return total

    def _caching_stage(
        self, run: PlannedSetup, activation: Activation, examples: Examples
    ) -> Stage | None:
        """Returns the stage that computes and caches one activation for these examples.

        It leaves out the examples that an earlier stage covers, and notes the others as covered
        from now on. If none is left, it returns None.
        """
        split, positions, cases = _examples_to_encode(activation, run, examples)
        index = run.dataset.splits[split].index
        store_key = cell_runs.data_and_backbone(run.settings), activation.name, activation.program
        is_scheduled, rows = self._scheduled_table(run, activation, split)
        is_new = ~is_scheduled[rows[positions], cases]
        if not is_new.any():
            return None
        is_scheduled[rows[positions], cases] = True
        new = Examples(split, positions[is_new], cases[is_new])

        engine = cache_rule.backbone_alone(run.engine, activation.bit)
        packer = self._memoized(
            ("caching shapes", store_key), lambda: _caching_packer(run, engine, activation)
        )
        launches = programs.scoring_launches(engine, packer, index, new.positions, new.cases)
        weights = Parameters.of(run.engine).merged["backbone"]
        backbone = Parameters(trainable={}, frozen={"backbone": weights})
        output_fn = cache_rule.ReadActivation(activation.name)
        work = MicroBatchWork(engine, backbone, index, launches, len(new.cases), output_fn)
        return self._stage(run, CACHING, work, new, repeats=1)

    def _scheduled_table(
        self, run: PlannedSetup, activation: Activation, split: str
    ) -> tuple[Bool[np.ndarray, "R K"], Int[np.ndarray, "N"]]:
        """Returns the table of what earlier stages would cache, and the split's rows within it.

        The folds of a cross-validation have the same examples in other splits, and share one table.
        """
        settings = run.settings
        splits = run.dataset.splits
        index = splits[split].index
        rows = np.arange(len(index))
        row_count = len(index)
        if settings.data.folds:
            all_keys = np.concatenate([part.index.example_keys for part in splits.values()])
            rows = np.searchsorted(np.sort(all_keys), index.example_keys)
            row_count = len(all_keys)
            split = "every split"
            settings = dataclasses.replace(
                settings, data=dataclasses.replace(settings.data, fold=0)
            )
        inputs = cell_runs.data_and_backbone(settings)
        key = inputs, activation.name, activation.program, split, row_count
        empty = np.zeros((row_count, missing.case_count(run.dataset.modalities)), bool)
        return self._is_scheduled.setdefault(key, empty), rows


def _examples_to_encode(activation: Activation, run: PlannedSetup, examples: Examples) -> Examples:
    """Returns the examples and cases that the backbone must run on to cache an activation.

    A joint encoder runs on all of them. A tower, whose modality is number `activation.bit`, runs
    once on each example that has this modality, with the other modalities hidden.
    """
    if activation.bit is None:
        return examples
    natural_cases = run.dataset.splits[examples.split].index.cases
    positions = np.unique(examples.positions)
    positions = positions[natural_cases[positions] >> activation.bit & 1 == 0]
    case = missing.case_with_only(activation.bit, run.dataset.modalities)
    return Examples(examples.split, positions, np.full(len(positions), case))


def _caching_packer(run: PlannedSetup, engine: Engine, activation: Activation) -> BinPacker:
    """Returns the bin packer for computing an activation, with shapes that suit all the splits."""
    splits = dict(sorted(run.dataset.splits.items()))
    if activation.bit is None:
        return inference.shapes_for_splits(engine, splits.values())
    sizes = []
    for name, split in splits.items():
        whole_split = Examples(name, np.arange(len(split.index)), split.index.cases)
        _, positions, cases = _examples_to_encode(activation, run, whole_split)
        index = split.index.take(positions)
        sizes.append(sizes_of_examples(engine.model.layout, index, cases, engine.cost_model))
    return inference.shapes_for_sizes(engine, ExampleSizes.join(sizes))
