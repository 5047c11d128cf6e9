"""Adds up the steps, the memory and the hours of a run or a sweep on some devices."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from data_pipelines.batching.example_sizes import sizes_of_examples
from data_pipelines.batching.shaping import Shape
from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings
from mmprompt_jax.experiments import cell_runs
from mmprompt_jax.experiments.grid import Cell, describe
from mmprompt_jax.planning import assumed, loading, programs
from mmprompt_jax.planning.arithmetic import Arithmetic
from mmprompt_jax.planning.compiler import Compiler
from mmprompt_jax.planning.memory import Memory, check_fits
from mmprompt_jax.planning.planned_setup import PlannedSetup
from mmprompt_jax.planning.programs import MicroBatchWork
from mmprompt_jax.planning.stages import (
    CACHING,
    TEST,
    TRAINING,
    VALIDATION,
    Scheduler,
    Stage,
)
from mmprompt_jax.planning.target import Target
from mmprompt_jax.runs import memories

FORMAT_VERSION = 1
COMPILING = "compiling"
PARTS = (TRAINING, VALIDATION, TEST, CACHING, COMPILING)

# Programs are compiled side by side, but Python traces one at a time, for this share of the time.
TRACING_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """Holds the estimate for one run. Its times are 0 on a device whose rates are unknown."""

    name: str  # Its cell's axes, or "" outside a sweep.
    settings: Settings
    steps: int
    validations: int
    examples: Mapping[str, int]  # In each split.
    engine: str  # The precision, the kernel and the size of the micro-batches, in words.
    memory: Memory  # On each device, at its peak.
    seconds: Mapping[str, float]  # For each of `PARTS`.
    waiting_seconds: float  # The part of those in which the devices wait for the hosts.
    cores_needed: int  # On each host, for the devices never to wait.
    wasted_share: float  # Of a training step, that goes to padding and to launching micro-batches.
    uncounted: Sequence[str]  # What the run does that the estimate leaves out.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Holds the estimates for the runs that one job trains in turn, each on all the devices."""

    target: Target
    runs: Sequence[RunPlan]
    cells: int  # More than the runs, if some cells share one.
    is_compiled: bool  # Whether it rests on the compiler, and not on arithmetic.

    @property
    def steps(self) -> int:
        """Returns the training steps of all the runs."""
        return sum(run.steps for run in self.runs)

    @property
    def memory(self) -> Memory:
        """Returns the memory on each device in the run that needs most."""
        return max((run.memory for run in self.runs), key=sum)

    @property
    def hours_by_part(self) -> dict[str, float] | None:
        """Returns the hours of each of `PARTS`, or None on a device whose rates are unknown."""
        if self.target.spec is None:
            return None
        return {part: sum(run.seconds[part] for run in self.runs) / 3600 for part in PARTS}

    @property
    def hours(self) -> float | None:
        """Returns the hours of the whole job, or None on a device whose rates are unknown."""
        return sum(self.hours_by_part.values()) if self.hours_by_part else None

    def to_json(self) -> dict[str, Any]:
        """Returns the plan's figures, as `--output` writes them."""
        hours = self.hours
        runs = [
            {
                "name": run.name,
                "steps": run.steps,
                "hours": None if hours is None else sum(run.seconds.values()) / 3600,
                "memory_gb": run.memory.total / 1e9,
            }
            for run in self.runs
        ]
        return {
            "format_version": FORMAT_VERSION,
            "device": self.target.kind,
            "chips": self.target.count,
            "steps": self.steps,
            "hours": hours,
            "chip_hours": None if hours is None else hours * self.target.count,
            "memory_gb": self.memory.total / 1e9,
            "method": "compiler" if self.is_compiled else "arithmetic",
            "hours_by_part": self.hours_by_part,
            "memory_gb_by_part": {name: size / 1e9 for name, size in self.memory._asdict().items()},
            "runs": runs,
        }


def make_plan(cells: Sequence[Cell], target: Target, use_compiler: bool = False) -> Plan:
    """Estimates what it takes to train some cells on the target, starting from empty caches.

    Args:
        cells: A sweep's cells, or for a single run one cell without axes.
        target: The devices.
        use_compiler: Whether to compile each program for the target, in place of arithmetic.

    Raises:
        UserError: If a run could not work there. The message names its cell and the remedy.
    """
    planner = _Planner(target, Compiler(target) if use_compiler else Arithmetic(target))
    runs = []
    for cell in _one_cell_for_each_run(cells):
        try:
            runs.append(planner.plan_run(cell))
        except UserError as error:
            if not cell.axes:
                raise
            raise UserError(f"In the cell {describe(cell.axes)}: {error}") from None
    return Plan(target, runs, len(cells), use_compiler)


def _one_cell_for_each_run(cells: Iterable[Cell]) -> list[Cell]:
    """Returns one cell for each model that a sweep would train, grouped by data and backbone.

    A run that several cells share fits every calibration that any of them asks for.
    """
    groups: dict[Hashable, dict[Hashable, Cell]] = collections.defaultdict(dict)
    for cell in cells:
        group = groups[cell_runs.data_and_backbone(cell.settings)]
        identity = tuple(cell_runs.training_values(cell.settings).items())
        first = group.get(identity, cell)
        turned_on = {name: True for name, is_on in vars(cell.settings.calibration).items() if is_on}
        calibration = dataclasses.replace(first.settings.calibration, **turned_on)
        settings = dataclasses.replace(first.settings, calibration=calibration)
        group[identity] = Cell(first.axes, settings)
    return [cell for group in groups.values() for cell in group.values()]


class _Planner:
    """Plans runs in turn, and does not count again what earlier ones have cached or compiled."""

    def __init__(self, target: Target, estimator: Arithmetic | Compiler):
        self._target = target
        self._estimator = estimator
        self._resources = assumed.AssumedResources()
        self._scheduler = Scheduler()
        self._compiled: set[Hashable] = set()

    def plan_run(self, cell: Cell) -> RunPlan:
        """Returns the estimate for a cell's run, or raises a `UserError` if it could not work."""
        target = self._target
        run = PlannedSetup(cell.settings, self._resources, target)
        stages = self._scheduler.stages(run)
        # A head that is fitted directly has no training step, and its main work is encoding.
        step = next((stage.work for stage in stages if stage.name == TRAINING), stages[0].work)
        update = self._estimator.update_cost(step, run.settings.optimizer)

        seconds = dict.fromkeys(PARTS, 0.0)
        waiting_seconds = 0.0
        cores_needed = 0
        memory_of_stages = []
        compile_seconds = {step.program_key(None): update.compile_seconds} if run.steps else {}
        for stage in stages:
            work = stage.work
            costs = self._estimator.costs(work, stage.architecture)
            memory_of_stages.append(Memory.of(step, work, costs))
            for shape, cost in costs.items():
                compile_seconds[work.program_key(shape)] = cost.compile_seconds
            if target.spec is None:
                continue
            device_seconds = programs.device_seconds(work, costs)
            if work.is_training:
                device_seconds += update.total_seconds
            launches = sum(work.launches.values()) + work.is_training
            device_seconds = max(device_seconds, launches * loading.DISPATCH_SECONDS)
            host_seconds = work.examples / loading.examples_per_second(stage.core_seconds, target)
            seconds[stage.name] += stage.repeats * max(device_seconds, host_seconds)
            waiting_seconds += stage.repeats * max(host_seconds - device_seconds, 0)
            cores_needed = max(cores_needed, self._cores_needed(stage, device_seconds))
        seconds[COMPILING] = self._compiling_seconds(compile_seconds)

        memory = max(memory_of_stages, key=sum)
        check_fits(memory, step, target)
        return RunPlan(
            name=describe(cell.axes),
            settings=run.settings,
            steps=run.steps,
            validations=run.validations,
            examples={name: len(split.index) for name, split in run.dataset.splits.items()},
            engine=_describe_step(step) if run.steps else "none, since the head is fitted directly",
            memory=memory,
            seconds=seconds,
            waiting_seconds=waiting_seconds,
            cores_needed=cores_needed,
            wasted_share=_wasted_share(run, step) if run.steps else 0.0,
            uncounted=_uncounted(run),
        )

    def _cores_needed(self, stage: Stage, device_seconds: float) -> int:
        """Returns how many CPU cores each host needs to load a stage as fast as devices run it."""
        core_seconds = stage.core_seconds * stage.work.examples
        return math.ceil(core_seconds / device_seconds / self._target.hosts)

    def _compiling_seconds(self, seconds_by_program: Mapping[Hashable, float]) -> float:
        """Returns how long a run waits for those of its programs that no earlier run compiled."""
        new = [seconds for key, seconds in seconds_by_program.items() if key not in self._compiled]
        self._compiled.update(seconds_by_program)
        return TRACING_SHARE * sum(new) + (1 - TRACING_SHARE) * max(new, default=0)


def _describe_step(step: MicroBatchWork) -> str:
    """Returns how a training step is carried out, in words."""
    engine = step.engine
    tokens = max(map(engine.cost_model.device_tokens, step.launches))
    return (
        f"{engine.dtype.dtype.name}, {engine.attention} attention, "
        f"{sum(step.launches.values()):.1f} micro-batches of up to {tokens:,} tokens a device"
    )


def _wasted_share(run: PlannedSetup, step: MicroBatchWork) -> float:
    """Returns the share of a step that goes to padding and launches, by the bin packer's costs."""
    cost_model = step.engine.cost_model
    sizes = sizes_of_examples(
        step.engine.model.layout, step.index, run.sampler.cases(epoch=0), cost_model
    )
    useful_work = cost_model.useful_work(sizes) * step.examples / len(step.index)
    without_launches = dataclasses.replace(cost_model, overhead=0, block_overhead=0)

    def in_a_step(of_shape: Callable[[Shape], float]) -> float:
        return sum(count * of_shape(shape) for shape, count in step.launches.items())

    unpadded_share = useful_work / (in_a_step(cost_model.work) * cost_model.devices)
    computing_share = in_a_step(without_launches.cost) / in_a_step(cost_model.cost)
    return 1 - unpadded_share * computing_share


def _uncounted(run: PlannedSetup) -> list[str]:
    """Returns phrases for the work of a run's methods that the estimate has to leave out.

    Its cost cannot be known without the weights or the examples.
    """
    model = run.engine.model
    uncounted = []
    if memories.are_kept(model):
        uncounted.append("fitting, keeping and looking up what a method remembers of the data")
    for method in model.methods.values():
        if method.consults:
            uncounted.append(f"the one pass of {method.consults} over the data")
    return uncounted
