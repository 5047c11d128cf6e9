"""Follows training: the progress bar, TensorBoard's events, history.json and `on_metrics`."""

import collections
import contextlib
import dataclasses
import io
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from data_pipelines.errors import UserError
from data_pipelines.progress import Bar
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.runs.checkpoints import Progress
from mmprompt_jax.runs.folder import EVENTS, HISTORY, RunFolder
from mmprompt_jax.runtime import devices, processes
from mmprompt_jax.training.step import StepMetrics

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 60
# The weight of the latest step in the running means of the loss and of the time of a step.
LOSS_SMOOTHING = 0.1
TIME_SMOOTHING = 0.3

OnMetrics = Callable[[dict[str, float], int], object]  # Takes the metrics and the step.


def tagged(split: str, metric: str, scores: dict[str, float | None]) -> dict[str, float]:
    """Returns each case's score, if it has one, under a tag such as "val/accuracy/complete"."""
    return {
        f"{split}/{metric}/{case}": score for case, score in scores.items() if score is not None
    }


def peak_flops(engine: Engine) -> float | None:
    """Returns the peak FLOP/s of all the devices at the engine's precision, if that is known."""
    spec = devices.spec_of(engine.mesh.abstract_mesh.abstract_device.device_kind)
    if spec is None:
        return None
    device_flops = spec.float32_flops if engine.dtype == jnp.float32 else spec.peak_flops
    return engine.mesh.size * device_flops


@dataclasses.dataclass
class HostMetrics:
    """Counts what went into a step, as far as the host knows that without asking the devices."""

    examples: int = 0
    data_wait_seconds: float = 0.0
    # How long its matrix products would take at the devices' peak; 0 if that is unknown.
    seconds_at_peak: float = 0.0


class _UnreadStep(NamedTuple):
    metrics: StepMetrics
    load: HostMetrics


class Monitor:
    """Records each finished step in a run's `Progress`. On the leader, it also reports them."""

    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        steps: int,
        check_lock: Callable[[], None],
        on_metrics: OnMetrics,
    ):
        self._folder = folder
        self._progress = progress
        self._steps = steps
        self._check_lock = check_lock
        self._on_metrics = on_metrics
        self._is_leader = processes.is_leader()
        self._unread: collections.deque[_UnreadStep] = collections.deque()
        self._unwritten_events: list[event_pb2.Event] = []
        self._last_flush_time = time.monotonic()
        self._last_step_time = time.monotonic()
        self._mean_loss: float | None = None
        self._mean_step_seconds = 0.0
        self._bar: Bar = Bar("Training", is_shown=False)  # Until the clock starts.

    def start_clock(self) -> None:
        """Starts timing the steps, so that the compiling before them does not count."""
        self._last_flush_time = time.monotonic()
        self._last_step_time = time.monotonic()
        done = self._progress.step
        self._bar = Bar(
            "Training", total=self._steps, unit="steps", done=done, is_shown=self._is_leader
        )

    def add_step(self, metrics: StepMetrics, load: HostMetrics) -> None:
        """Takes the step that the devices have just been given, and records the one before it.

        Reading metrics one step late means that the devices have work while the host waits.
        """
        self.catch_up()
        self._unread.append(_UnreadStep(metrics, load))

    def catch_up(self) -> None:
        """Waits for the steps that are not recorded yet, and records them.

        Raises:
            UserError: If one of them has made the loss or a parameter infinite or NaN.
        """
        progress = self._progress
        while self._unread:
            metrics, load = self._unread.popleft()
            metrics = jax.device_get(metrics)
            if not metrics.finite:
                raise UserError(
                    f"Training diverged at step {progress.step + 1}: the loss or a parameter is "
                    "not finite. Earlier checkpoints are intact. "
                    "Try a lower optimizer.*.learning_rate."
                )
            progress.step += 1
            progress.losses.append(float(metrics.loss))
            self.step(progress.step, metrics, load)

    def step(self, step: int, metrics: StepMetrics, load: HostMetrics) -> None:
        """Times and reports a finished step, whose metrics are on the host."""
        now = time.monotonic()
        seconds = now - self._last_step_time
        self._last_step_time = now
        self._progress.seconds += seconds

        loss = float(metrics.loss)
        if self._mean_loss is None:
            self._mean_loss = loss
            self._mean_step_seconds = seconds
        self._mean_loss += LOSS_SMOOTHING * (loss - self._mean_loss)
        self._mean_step_seconds += TIME_SMOOTHING * (seconds - self._mean_step_seconds)
        self._report(step, _step_scalars(metrics, load, self._mean_step_seconds))

        rate = load.examples / self._mean_step_seconds
        status = f"loss {self._mean_loss:.4f}, {rate:.1f} examples/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._is_leader and now - self._last_flush_time > FLUSH_SECONDS:
            self._last_flush_time = now
            # A lasting fault stops the next checkpoint, where all hosts hear of it.
            with contextlib.suppress(UserError):
                self._check_lock()
                self.flush()

    def validation(
        self, metric: str, scores: dict[str, float | None], selection_metric: str
    ) -> None:
        """Reports the latest step's validation: its score in `metric`, overall and by case."""
        step = self._progress.step
        self._report(step, tagged("val", metric, scores))
        shown = "undefined" if scores["all"] is None else f"{scores['all']:.4f}"
        if self._progress.best_step == step:
            best = "best" if selection_metric == metric else f"best {selection_metric}"
            shown += f" ({best} so far)"
        logger.info("Step %d/%d: validation %s %s", step, self._steps, metric, shown)
        self._last_step_time = time.monotonic()  # Validating is no part of the next step's time.

    def flush(self) -> None:
        """Writes history.json, and the new events to a new file, since buckets cannot append."""
        self._last_flush_time = time.monotonic()
        events = self._unwritten_events
        if not events:
            return
        content = io.BytesIO()
        writer = RecordWriter(content)
        header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
        for event in (header, *events):
            writer.write(event.SerializeToString())
        name = f"{EVENTS}/events.out.tfevents.{int(time.time())}.{events[-1].step:09d}"
        self._folder.write_bytes(name, content.getvalue())
        self._folder.write_json(HISTORY, dataclasses.asdict(self._progress))
        self._unwritten_events = []

    def close(self) -> None:
        self._bar.close()

    def _report(self, step: int, scalars: dict[str, float]) -> None:
        """On the leader, gives tagged numbers to `on_metrics` and keeps them for TensorBoard."""
        if not self._is_leader:
            return
        summary = summary_pb2.Summary()
        for tag, value in scalars.items():
            summary.value.add(tag=tag, simple_value=value)
        self._on_metrics(scalars, step)
        event = event_pb2.Event(wall_time=time.time(), step=step, summary=summary)
        self._unwritten_events.append(event)


def _step_scalars(metrics: StepMetrics, load: HostMetrics, step_seconds: float) -> dict[str, float]:
    """Returns the numbers that are logged for a training step, by their tags."""
    scalars = {
        "train/loss": float(metrics.loss),
        "train/gradient_norm": float(metrics.gradient_norm),
        "train/examples_per_second": load.examples / step_seconds,
        "train/data_wait_seconds": load.data_wait_seconds,
    }
    if load.seconds_at_peak:
        scalars["train/share_of_peak"] = load.seconds_at_peak / step_seconds
    for group, rate in metrics.learning_rates.items():
        scalars[f"train/learning_rate/{group}"] = float(rate)
    for micro_batch_losses in metrics.method_losses:
        for method, loss in micro_batch_losses.items():
            tag = f"train/method_loss/{method}"
            scalars[tag] = scalars.get(tag, 0.0) + float(loss)
    return scalars
