"""The progress bar, TensorBoard's events and history.json. Only the leader writes them."""

import contextlib
import dataclasses
import io
import logging
import time
from collections.abc import Callable

import tqdm
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from data_pipelines.errors import UserError
from mmprompt_jax.runs.checkpoints import Progress
from mmprompt_jax.runs.folder import EVENTS, HISTORY, RunFolder

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 60

OnMetrics = Callable[[dict[str, float], int], object]  # Takes the metrics and the step.


def tagged(split: str, metric: str, scores: dict[str, float | None]) -> dict[str, float]:
    return {f"{split}/{metric}/{case}": x for case, x in scores.items() if x is not None}


class Monitor:
    def __init__(
        self,
        folder: RunFolder,
        progress: Progress,
        steps: int,
        writes: bool,
        check_lock: Callable[[], None] = lambda: None,
        on_metrics: OnMetrics = lambda *_: None,
    ):
        self._folder, self._progress, self._writes = folder, progress, writes
        self._check_lock, self._on_metrics = check_lock, on_metrics
        self._events: list[event_pb2.Event] = []
        self._flushed = self._stepped = time.monotonic()
        self._recent_loss: float | None = None
        self._step_seconds = 0.0
        self._bar = tqdm.tqdm(
            total=steps,
            initial=progress.step,
            disable=None if writes else True,  # None shows it on a terminal only.
            bar_format="{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left",
            leave=False,
            delay=0.1,  # Hidden until the first step, while compiling reports its own progress.
        )

    def start_clock(self) -> None:
        """After compiling, which says nothing about the time left."""
        self._flushed = self._stepped = time.monotonic()
        self._bar.unpause()

    def step(self, step: int, loss: float, examples: int) -> None:
        now = time.monotonic()
        seconds, self._stepped = now - self._stepped, now
        self._progress.seconds += seconds
        if self._recent_loss is None:
            self._recent_loss, self._step_seconds = loss, seconds
        self._recent_loss += 0.1 * (loss - self._recent_loss)
        self._step_seconds += 0.3 * (seconds - self._step_seconds)
        rate = examples / self._step_seconds
        status = f"loss {self._recent_loss:.4f}, {rate:.1f} examples/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        self._record(step, {"train/loss": loss, "train/examples_per_second": rate})
        if self._writes and now - self._flushed > FLUSH_SECONDS:
            # A lasting fault stops the next checkpoint, where all hosts hear of it.
            with contextlib.suppress(UserError):
                self._flushed = now
                self._check_lock()
                self.flush()
            if self._bar.disable:  # A log file gets a line a minute in place of the bar.
                left = tqdm.tqdm.format_interval((self._bar.total - step) * self._step_seconds)
                logger.info("Step %d/%d: %s, %s left", step, self._bar.total, status, left)

    def validation(self, step: int, metric: str, scores: dict[str, float | None], by: str) -> None:
        self._record(step, tagged("val", metric, scores))
        shown = "undefined" if scores["all"] is None else f"{scores['all']:.4f}"
        best = " (best so far)" if by == metric else f" (best {by} so far)"
        best *= self._progress.best_step == step
        self._bar.clear()
        logger.info("Step %d/%d: validation %s %s%s", step, self._bar.total, metric, shown, best)
        self._stepped = time.monotonic()

    def flush(self) -> None:
        """Each flush is a new events file, since object stores cannot append."""
        self._flushed = time.monotonic()
        if not (self._writes and self._events):
            return
        events, data = self._events, io.BytesIO()
        writer = RecordWriter(data)
        for event in [
            event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"),
            *events,
        ]:
            writer.write(event.SerializeToString())
        name = f"{EVENTS}/events.out.tfevents.{int(time.time())}.{events[-1].step:09d}"
        self._folder.write_bytes(name, data.getvalue())
        self._folder.write_json(HISTORY, dataclasses.asdict(self._progress))
        self._events = []

    def close(self) -> None:
        self._bar.close()

    def _record(self, step: int, scalars: dict[str, float]) -> None:
        if self._writes:
            summary = summary_pb2.Summary()
            for tag, value in scalars.items():
                summary.value.add(tag=tag, simple_value=value)
            self._on_metrics(scalars, step)
            self._events.append(event_pb2.Event(wall_time=time.time(), step=step, summary=summary))
