"""Saves and restores the trainable state with Orbax: the latest, the best, and a spare of each.

A checkpoint is the folder `checkpoints/STEP`, with these Orbax items:

- `params`: the trainable parameters.
- `optimizer`: the optimiser's arrays by name. An imported run has none.
- `progress`: a JSON record of the run so far, with checksums of the arrays.
- `metrics`: a JSON object by which Orbax's own `CheckpointManager.best_step()` finds the best step.
"""

import contextlib
import copy
import dataclasses
import json
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree, UInt32

from data_pipelines.errors import UserError
from mmprompt_jax.engine import compiling
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs.folder import CHECKPOINTS, RECORD, RESULTS, RunFolder, root_cause
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

# Of the latest checkpoints, and of the best. The second is the spare that a run falls back on when
# the first turns out to be damaged.
KEPT = 2

# The one metric for Orbax: the step's number if it was the best so far, and otherwise 0. Scores
# would not do, since Orbax prefers the later of two equal ones, and since a run may resume with
# another rule of selection.
BEST_SO_FAR = "best_so_far"
_METRICS = "metrics"  # Orbax's name both for that item and for the file in it.


class OtherModel(UserError):
    """Says that a checkpoint is undamaged, but has the parameters of another model."""


@dataclasses.dataclass
class Progress:
    """Holds what a run has done so far. It is saved with the state, so the two always agree.

    The fields are the keys of history.json.

    Attributes:
        step: The number of finished steps.
        best_step: The step with the best validation, or 0 before the first validation.
        best_merit: That validation's `metrics.selection_score`.
        seconds: The time spent on training, in all launches together.
        losses: The loss of each step.
        validations: The "step" and the scores of each validation.
    """

    step: int = 0
    best_step: int = 0
    best_merit: float | None = None
    seconds: float = 0.0
    losses: list[float] = dataclasses.field(default_factory=list)
    validations: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Record:
    """Holds the `progress` item of a checkpoint."""

    progress: Progress
    checksums: dict[str, int]  # By item. Orbax would not notice changed bytes within an array.
    bests: list[int]  # The steps of the best checkpoint and its spare.


class Checkpoints:
    """Reads and writes a run's checkpoints. All hosts make the same calls, with the same result."""

    def __init__(self, folder: RunFolder, writable: bool):
        self._folder = folder
        self._path = folder.path / CHECKPOINTS
        self._writable = writable
        self._latest: _Record | None = None
        # Only for writing. A restore through it would hang on damage that one host alone sees.
        self._manager: ocp.CheckpointManager | None = None

    def save(self, params: Params, optimizer: PyTree | None, progress: Progress) -> None:
        """Saves the state after `progress.step`, and returns once its arrays are copied.

        They are written in the background. Saving the latest step again, as after a validation
        that came late, replaces its progress and not its arrays.
        """
        assert self._writable
        trees = {"params": params}
        if optimizer:
            trees["optimizer"] = _leaves_by_name(optimizer)
        previous = self._latest
        best_steps = {progress.best_step, *(previous.bests if previous else ())}
        self._latest = _Record(
            copy.deepcopy(progress), _checksums(trees), bests=sorted(best_steps)[-KEPT:]
        )
        record = dataclasses.asdict(self._latest)
        step = progress.step

        if previous and previous.progress.step == step:
            self.wait()
            # In this order, a kill between the two only has the validation done again.
            self._mark_best(progress.best_step)
            self._replace_json(step, RECORD, record)
            return
        is_first_since_resuming = self._manager is None
        if previous and is_first_since_resuming:
            self._mark_best(previous.progress.best_step)  # Releases before 0.3.0 did not.
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        args = ocp.args.Composite(progress=ocp.args.JsonSave(record), **items)
        metrics = {BEST_SO_FAR: step if step == progress.best_step else 0}
        with self._writing():
            self._writer().save(step, args=args, metrics=metrics, force=True)

    def wait(self) -> None:
        """Returns when the last save is complete."""
        if self._manager:
            with self._writing():
                self._manager.wait_until_finished()

    def close(self) -> None:
        """Finishes the last save, and ends Orbax's threads. Reading remains possible."""
        if self._manager:
            with self._writing():
                self._manager.close()

    def resume(self, params: Params, optimizer: PyTree) -> tuple[Params, PyTree, Progress]:
        """Restores the newest sound checkpoint, and moves any damaged newer ones out of the way.

        Args:
            params: Starting values. What is restored gets their shapes and their devices.
            optimizer: The optimiser's starting state, which is used likewise.

        Returns:
            The parameters, the optimiser's state and the progress. Without a checkpoint, these are
            the arguments and an empty progress.

        Raises:
            UserError: If all checkpoints are damaged, or they are of another model.
        """
        steps = self._steps()
        if not steps:
            return params, optimizer, Progress()
        optimizer_leaves = _leaves_by_name(optimizer)
        faults: list[str] = []
        for step in steps:
            try:
                record = self._record(step)
                restored = self._restore(step, params=params, optimizer=optimizer_leaves)
                # A run that lost its best checkpoint has to go back, and earn it again.
                if record.progress.best_step not in (0, step):
                    self._restore(record.progress.best_step, params=params)
                break
            except OtherModel:
                raise
            except UserError as error:
                faults.append(str(error))

        explanation = "\n".join(dict.fromkeys(faults))  # Several can lack the same best one.
        if len(faults) == len(steps):
            raise UserError(
                f"{explanation}\n"
                f"There is none to go back to. Move {self._path} away to start afresh."
            )
        if faults:
            logger.warning("%s\nGoing back to step %d.", explanation, step)
            processes.on_leader(lambda: self._set_aside(steps[: len(faults)]))
        self._latest = copy.deepcopy(record)
        leaves = [restored["optimizer"][name] for name in optimizer_leaves]
        optimizer = jax.tree.unflatten(jax.tree.structure(optimizer), leaves)
        return restored["params"], optimizer, record.progress

    def progress(self) -> Progress:
        """Returns the progress of the latest checkpoint, or an empty one if there is none."""
        steps = self._steps()
        return self._record(steps[0]).progress if steps else Progress()

    def best(self, like: Params) -> tuple[int, Params]:
        """Returns the best step and its parameters, with the shapes and devices of `like`.

        If a live run replaces that checkpoint meanwhile, this tries again with the new one.
        """
        while True:
            steps = self._steps()
            try:
                step = self.best_step()
                return step, self.params(step, like)
            except UserError as error:
                if not steps or isinstance(error, OtherModel):
                    raise
                if steps == self._steps():
                    raise UserError(
                        f"{error} To go back to an earlier one, delete the run's {RESULTS}, if it "
                        "has one, and repeat its train command."
                    ) from error

    def best_step(self) -> int:
        """Returns the step with the best validation, or the latest if there has been none."""
        steps = self._steps()
        if not steps:
            raise UserError(f"{self._folder.path} has no checkpoint yet.")

        def read_from_results() -> int | None:
            results = self._folder.read_current(RESULTS) or {}
            return results.get("best_step")

        # A finished run so stays readable even if its latest checkpoint is damaged.
        if tested_step := processes.from_leader(read_from_results):
            return tested_step
        latest = steps[0]
        return self._record(latest).progress.best_step or latest

    def params(self, step: int, like: Params) -> Params:
        """Returns one step's parameters, with the shapes and devices of `like`."""
        return self._restore(step, params=like)["params"]

    def shapes(self, step: int) -> Params:
        """Returns the shapes and types of a step's parameters, for a reader without the model."""
        return processes.on_every_host(lambda: self._read_shapes(step))

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Tells Orbax which checkpoints to keep: the two latest and the two best.

        Orbax asks during a save, and deletes the others only once that has succeeded.
        """
        assert self._latest
        latest_steps = [checkpoint.step for checkpoint in checkpoints[-KEPT:]]
        kept_steps = latest_steps + self._latest.bests
        return [checkpoint.step in kept_steps for checkpoint in checkpoints]

    def _writer(self) -> ocp.CheckpointManager:
        """Returns Orbax's manager, which is made when it is first needed."""
        if self._manager is None:
            options = ocp.CheckpointManagerOptions(
                preservation_policy=self,
                best_fn=lambda metrics: metrics[BEST_SO_FAR],  # Without it, none are written.
                lightweight_initialize=True,  # Or damaged metadata of any step would be fatal.
                cleanup_tmp_directories=True,
            )
            handlers = ocp.DefaultCheckpointHandlerRegistry()
            handlers.add(None, ocp.args.PyTreeSave, _ArrayHandler())
            handlers.add("progress", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
            self._manager = ocp.CheckpointManager(
                self._path, options=options, handler_registry=handlers
            )
        return self._manager

    def _mark_best(self, step: int) -> None:
        """Makes Orbax's `best_step()` name a step that is saved already. 0 means that none is."""
        if step:
            self._replace_json(step, f"{_METRICS}/{_METRICS}", {BEST_SO_FAR: step})

    def _replace_json(self, step: int, name: str, content: dict[str, Any]) -> None:
        """Has the leader write one JSON file within a complete checkpoint."""
        data = json.dumps(content).encode()
        processes.on_leader(lambda: self._folder.write_bytes(f"{CHECKPOINTS}/{step}/{name}", data))

    def _steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints as the leader sees them, newest first."""

        def list_complete() -> list[int]:
            steps = self._folder.checkpoint_steps()
            if self._folder.is_local:  # On a disk, a checkpoint gets its name only when complete.
                return steps
            return [step for step in steps if ocp.step.is_path_finalized(self._path / str(step))]

        return processes.from_leader(list_complete)

    def _record(self, step: int) -> _Record:
        """Returns a checkpoint's record, or raises on all hosts if any finds it damaged."""

        def read() -> _Record:
            with self._reading(step):
                stored = json.loads((self._path / str(step) / RECORD).read_bytes())
                record = _Record(Progress(**stored.pop("progress")), **stored)
                if record.progress.step != step:
                    raise ValueError(f"it holds step {record.progress.step}")
                return record

        return processes.on_every_host(read)

    def _read_shapes(self, step: int) -> Params:
        """Returns a `ShapeDtypeStruct` for each stored parameter, as this host reads them."""
        with contextlib.closing(_ArrayHandler()) as handler, self._reading(step):
            stored = handler.metadata(self._path / str(step) / "params").tree
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), stored)

    def _restore(self, step: int, **like: PyTree) -> dict[str, PyTree]:
        """Restores the named items of a checkpoint, each placed like its argument, and checks them.

        Raises:
            OtherModel: If the parameters have other names or shapes.
            UserError: If anything cannot be read, or does not match its checksum.
        """
        path = self._path / str(step)

        def read() -> dict[str, PyTree]:
            """Checks the stored parameters' shapes, and restores each item on this host."""
            _check_same_shapes(path, self._read_shapes(step), like["params"])
            trees = {}
            with contextlib.closing(_ArrayHandler()) as handler:
                for name, tree in like.items():
                    placement = ocp.checkpoint_utils.construct_restore_args(tree)
                    args = ocp.args.PyTreeRestore(tree, restore_args=placement)
                    with self._reading(step):
                        trees[name] = handler.restore(path / name, args=args)
            return trees

        saved_checksums = self._record(step).checksums
        trees = processes.on_every_host(read)
        checksums = _checksums(trees)
        with self._reading(step):
            if any(checksums[name] != saved_checksums[name] for name in trees):
                raise ValueError("its values have changed since it was saved")
        return trees

    def _set_aside(self, steps: list[int]) -> None:
        """Moves checkpoints up into the run's folder, where they are no longer looked at."""
        for step in steps:
            name = f"abandoned-checkpoint-{step}-{uuid.uuid4().hex[:6]}"
            (self._path / str(step)).rename(self._path.parent / name)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        """Turns any error in the block into a `UserError` that calls this checkpoint damaged."""
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, plain ones too.
            path = self._path / str(step)
            raise UserError(f"The checkpoint {path} is damaged ({root_cause(error)}).") from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Explains a failure to write in the block, which the other hosts cannot hear of."""
        with processes.unshared_errors():
            try:
                yield
            except (OSError, ValueError) as error:  # TensorStore's file errors are ValueErrors.
                raise UserError(
                    f"Could not write a checkpoint to {self._path} ({root_cause(error)}). "
                    "Earlier ones are intact: make room if the disk is full, and run the same "
                    "command to resume."
                ) from error


def checkpoint_id(step: int, params: Params) -> str:
    """Returns "STEP:CHECKSUM", which marks results as coming from exactly these parameters."""
    return f"{step}:{int(_checksum(params))}"


class _ArrayHandler(ocp.PyTreeCheckpointHandler):
    """Stores a tree of arrays without any files that belong to a single process.

    Orbax's search for such files would take a [, * or ? in the workdir's name for a pattern.
    """

    def __init__(self) -> None:
        array_handler = ocp.type_handlers.ArrayHandler(array_metadata_store=None)
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, array_handler))
        super().__init__(use_ocdbt=False, type_handler_registry=registry)

    def finalize(self, directory: object) -> None:
        """Does nothing, since there are no files of single processes to merge."""


def _check_same_shapes(path: object, stored: Params, needed: Params) -> None:
    """Raises `OtherModel` unless a checkpoint has just the parameters that the model needs."""
    stored_shapes = {name: leaf.shape for name, leaf in _leaves_by_name(stored).items()}
    needed_shapes = {name: leaf.shape for name, leaf in _leaves_by_name(needed).items()}
    for name in sorted(stored_shapes | needed_shapes):
        there = stored_shapes.get(name, "absent")
        here = needed_shapes.get(name, "absent")
        if there != here:
            raise OtherModel(
                f"The checkpoint {path} is of another model: {name} is {there} there, and {here} "
                "with this run's settings. Put it back beside the config.json that it was trained "
                "with."
            )


def _checksums(trees: dict[str, PyTree]) -> dict[str, int]:
    return {name: int(_checksum(tree)) for name, tree in trees.items()}


@compiling.jit_briefly()
def _checksum(tree: PyTree) -> UInt32[Array, ""]:
    """Returns the sum of the bit patterns of all a tree's numbers, modulo 2**32.

    Unlike floats, integers add up alike in any order, and so on any number of devices.
    """
    sums = []
    for leaf in jax.tree.leaves(tree):
        word = jnp.dtype(f"uint{8 * min(leaf.dtype.itemsize, 4)}")  # For bfloat16, uint16.
        sums.append(jax.lax.bitcast_convert_type(leaf, word).sum(dtype=jnp.uint32))
    return jnp.stack(sums).sum()


def _leaves_by_name(tree: PyTree) -> dict[str, jax.Array]:
    """Returns a tree's leaves by their joined paths, which do not depend on Optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
