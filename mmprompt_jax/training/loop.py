"""The one training loop: steps, validations, checkpoints and orderly stops."""

import collections
import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from data_pipelines.curriculum import Curriculum
from data_pipelines.dataset import Split
from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings
from mmprompt_jax.errors import Stopped
from mmprompt_jax.evaluation import metrics
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs.checkpoints import Checkpoints, Progress
from mmprompt_jax.runtime import processes
from mmprompt_jax.training.monitor import Monitor
from mmprompt_jax.training.step import Report, Stepper


@dataclasses.dataclass
class Loop:
    settings: Settings
    stepper: Stepper
    curriculum: Curriculum
    split: Split
    validate: Callable[[Params], dict[str, Any]]  # Returns a `summary.summarize`.
    checkpoints: Checkpoints
    progress: Progress
    monitor: Monitor
    check_lock: Callable[[], None]
    # Steps that the devices may still be working on.
    _running: collections.deque[Report] = dataclasses.field(default_factory=collections.deque)

    def run(self) -> None:
        runtime, engine = self.settings.runtime, self.stepper.engine
        layout, budget = engine.model.layout, engine.budget
        shapes = self.curriculum.choose_shapes(layout, budget, runtime.max_shapes)
        steps = range(self.progress.step, self.stepper.steps)
        loaded = engine.load(
            self.split, lambda: self.curriculum.micro_batches(steps, layout, shapes, budget)
        )
        poll, timer = processes.Poll(engine.mesh), _Timer(runtime.checkpoint_seconds)

        with contextlib.closing(loaded), _stop_requests() as stop_requested:
            for done in range(steps.start + 1, steps.stop + 1):
                self._running.append(self.stepper.step(loaded))
                self._settle(leave=1)  # The devices stay one step ahead of the host.
                stop, save = poll(stop_requested.is_set(), processes.is_leader() and timer.rings())
                if self._validates(done):
                    save |= self._validate()
                save |= runtime.checkpoint_steps > 0 and done % runtime.checkpoint_steps == 0
                if save or stop or done == steps.stop:
                    self._save()
                if stop:
                    raise Stopped(f"Stopped after step {done}. The same command resumes the run.")

    def _settle(self, leave: int = 0) -> None:
        while len(self._running) > leave:
            report, step = self._running.popleft(), self.progress.step
            if not report.finite:
                raise UserError(
                    f"Training diverged at step {step + 1}: the loss or a parameter is not finite. "
                    "Earlier checkpoints are intact. Try a lower optimizer.*.learning_rate."
                )
            self.progress.step += 1
            self.progress.losses.append(float(report.loss))
            self.monitor.step(step + 1, float(report.loss), self.curriculum.examples_in(step))

    def _validates(self, done: int) -> bool:
        times, epoch = self.settings.train.validations_per_epoch, self.curriculum.steps_per_epoch
        return done == self.stepper.steps or done * times // epoch > (done - 1) * times // epoch

    def _validate(self) -> bool:
        """Returns whether this is the best model so far."""
        self._settle()
        progress, task = self.progress, self.stepper.engine.model.task
        summary = self.validate(self.stepper.state.params)
        progress.validations.append({"step": progress.step, **summary})
        merit = metrics.merit(task, summary["metrics"]["all"])
        improved = progress.best_merit is None or merit > progress.best_merit
        if improved:
            progress.best_step, progress.best_merit = progress.step, merit
        self.monitor.validation(progress.step, task.metric, summary["scores"])
        return improved

    def _save(self) -> None:
        self._settle()  # Nothing is saved before it is known to be finite.
        self.check_lock()
        self.checkpoints.save(*self.stepper.state, self.progress)
        self.monitor.flush()


class _Timer:
    def __init__(self, seconds: float):
        self._seconds, self._started = seconds, time.monotonic()

    def rings(self) -> bool:
        due = 0 < self._seconds <= time.monotonic() - self._started
        if due:
            self._started = time.monotonic()
        return due


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM, which announces a preemption, and a first Ctrl-C ask for a checkpoint and a stop."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield requested
