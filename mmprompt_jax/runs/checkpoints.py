"""Orbax checkpoints of the trainable state: the latest, the best, and one spare of each."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree
from orbax.checkpoint import checkpoint_managers as policies

from data_pipelines.errors import UserError
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs.folder import CHECKPOINTS, RunFolder
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

# The spare is what a run falls back on when a checkpoint turns out to be damaged.
KEPT = 2


@dataclasses.dataclass
class Progress:
    """What a run has done so far. It is saved with the state, so the two always agree."""

    step: int = 0
    best_step: int = 0
    best_merit: float | None = None
    seconds: float = 0.0
    losses: list[float] = dataclasses.field(default_factory=list)
    validations: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Checkpoints:
    def __init__(self, folder: RunFolder, writable: bool):
        self._path = folder.path / CHECKPOINTS
        # Only checkpoints that improved on the best so far have metrics.
        best = policies.BestN(get_metric_fn=_merit, n=KEPT, keep_checkpoints_without_metrics=False)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(KEPT), best]),
            best_fn=_merit,
            create=writable,
            read_only=not writable,
            cleanup_tmp_directories=writable,
        )
        self._manager = ocp.CheckpointManager(self._path, options=options)

    def save(self, params: Params, optimizer: PyTree | None, progress: Progress) -> None:
        """Returns once the arrays are copied; they are written in the background."""
        items: dict[str, Any] = {
            "params": ocp.args.StandardSave(params),
            "progress": ocp.args.JsonSave(dataclasses.asdict(progress)),
        }
        if optimizer is not None:
            items["optimizer"] = ocp.args.StandardSave(_by_path(optimizer))
        metrics = {"merit": progress.best_merit} if progress.best_step == progress.step else None
        with self._writing():
            self._manager.save(
                progress.step, args=ocp.args.Composite(**items), metrics=metrics, force=True
            )

    def close(self) -> None:
        """Waits for the last save."""
        with self._writing():
            self._manager.close()

    def resume(self, params: Params, optimizer: PyTree) -> tuple[Params, PyTree, Progress]:
        """Returns the newest sound checkpoint, placed like the arguments, or else those."""
        steps = sorted(self._manager.all_steps(), reverse=True)
        damaged = []
        for step in steps:
            try:
                progress = self._progress(step)
                restored = self._restore(step, params=params, optimizer=_by_path(optimizer))
                if progress.best_step not in (0, step):
                    self._restore(progress.best_step, params=params)
            except UserError as error:
                logger.warning("%s", error)
                damaged.append(step)
                continue
            if damaged:
                logger.warning("Going back to the checkpoint of step %d.", step)
                processes.on_leader(lambda: self._set_aside(damaged))
                self._manager.reload()
            leaves = [restored["optimizer"][path] for path in _by_path(optimizer)]
            return restored["params"], jax.tree.structure(optimizer).unflatten(leaves), progress
        if steps:
            raise UserError(f"No checkpoint can be read. Move {self._path} away to start afresh.")
        return params, optimizer, Progress()

    def best_step(self) -> int:
        """Before the first validation, that is the latest."""
        latest = self._manager.latest_step()
        if latest is None:
            raise UserError(f"{self._path.parent} has no checkpoint yet.")
        return self._progress(latest).best_step or latest

    def params(self, step: int, like: Params) -> Params:
        return self._restore(step, params=like)["params"]

    def _progress(self, step: int) -> Progress:
        with self._reading(step):
            args = ocp.args.Composite(progress=ocp.args.JsonRestore())
            return Progress(**self._manager.restore(step, args=args)["progress"])

    def _restore(self, step: int, **like: PyTree) -> Any:
        items = {name: ocp.args.StandardRestore(tree) for name, tree in like.items()}
        with self._reading(step):
            return self._manager.restore(step, args=ocp.args.Composite(**items))

    def _set_aside(self, steps: list[int]) -> None:
        for step in steps:
            name = f"damaged-checkpoint-{step}-{uuid.uuid4().hex[:6]}"
            (self._path / str(step)).rename(self._path.parent / name)

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, plain ones too.
            path = self._path / str(step)
            raise UserError(f"The checkpoint {path} is damaged ({_cause(error)}).") from error

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's file errors are ValueErrors.
            raise UserError(
                f"Could not write a checkpoint to {self._path} ({_cause(error)}). Earlier ones "
                "are intact: make room if the disk is full, and run the same command to resume."
            ) from error


def _merit(metrics: dict[str, float]) -> float:
    return metrics["merit"]


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    """Leaves by name, so that what is stored does not depend on Optax's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in leaves}


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error) or repr(error)).splitlines()[0].partition(" [source locations")[0][:300]
