"""Shows how far long work has come, and how much time is left.

Work that lasts over two seconds gets a bar in a terminal or a notebook, which is erased at its end.
A log file or a pipe gets no bar, but a line of the log each minute. TQDM_DISABLE=1 turns both off.
"""

import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, TextIO, TypeVar

import tqdm

logger = logging.getLogger(__name__)

DELAY_SECONDS = 2.0  # Shorter work shows nothing.
LOG_SECONDS = 60.0
MIN_TIMED_SECONDS = 1.0
NOTEBOOK_COLUMNS = 110

Item = TypeVar("Item")

# The open bars, outermost first. A notebook cannot move its cursor up, so they share one line.
_bars_in_notebook: list["Bar"] = []


class Bar(tqdm.tqdm, Generic[Item]):
    """Counts finished work. Use it in a `with` block, and iterate over it or call `update`.

    Args:
        title: What is being done, such as "Encoding".
        items: What iterating yields. Each counts as finished once the next is asked for.
        total: How many items there are; by default the length of `items`, if they have one. A
            function that counts them is called only if the work is long, and may give None.
        unit: What the items are, in the plural.
        done: How many were finished earlier, as when a run resumes.
        is_shown: False shows nothing at all, as on every host but the first.
    """

    monitor_interval = 0  # tqdm's monitor is a thread that never ends.
    _lock = threading.RLock()  # tqdm's own would fix how the caller's `multiprocessing` starts.

    def __init__(
        self,
        title: str,
        items: Iterable[Item] = (),
        *,
        total: int | Callable[[], int | None] | None = None,
        unit: str = "rows",
        done: int = 0,
        is_shown: bool = True,
    ):
        self._screen = _screen()
        self._is_long = False
        self._seconds_to_first_item = 0.0
        self._has_ended = threading.Event()
        self._count_items = total if callable(total) else None
        if total is None and isinstance(items, Sized):
            total = len(items) or None
        has_reader = self._screen is not None or logger.isEnabledFor(logging.INFO)
        in_notebook = _is_notebook(self._screen)
        super().__init__(
            items,
            desc=title,
            position=0 if in_notebook else None,
            ncols=NOTEBOOK_COLUMNS if in_notebook else None,
            dynamic_ncols=self._screen is sys.stderr,
            unit=unit,
            initial=done,
            file=self._screen or io.StringIO(),
            disable=not (is_shown and has_reader) or bool(os.environ.get("TQDM_DISABLE")),
            leave=False,
            miniters=1,
        )
        self.total = None if callable(total) else total
        if not self.disable:
            if in_notebook:
                _bars_in_notebook.append(self)
            threading.Thread(target=self._report_until_the_end, daemon=True).start()

    def __iter__(self) -> Iterator[Item]:
        try:
            for item in self.iterable:
                yield item
                self.update()
        finally:
            self.close()

    def __str__(self) -> str:
        return f"{self.desc}: {self._counts()}"

    def update(self, n: float | None = 1) -> None:
        """Adds `n` finished items."""
        if not self.disable and self.n == self.initial:
            self._seconds_to_first_item = self.format_dict["elapsed"]
        if self._is_long and self._count_items:
            self.total = self._count_items()
            self._count_items = None
        super().update(n)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Draws the bar or a message in its place, once the work is long. tqdm calls this."""
        if not (self._is_long and self._screen):
            return False
        if msg is None:
            long_bars = [bar for bar in _bars_in_notebook if bar._is_long]
            has_inner_bar = len(long_bars) > 1
            msg = long_bars[-1]._picture(f"{long_bars[0]} | ") if has_inner_bar else self._picture()
        return super().display(msg, pos)

    def close(self) -> None:
        """Erases the bar."""
        self._has_ended.set()
        with self._lock:
            # Not `remove`, since tqdm takes bars on the same line for equal.
            _bars_in_notebook[:] = [bar for bar in _bars_in_notebook if bar is not self]
            super().close()

    def _picture(self, prefix: str = "") -> str:
        """Returns the bar as a line that fills the screen's width."""
        meter = " {percentage:3.0f}%|{bar}|" if self.total else ""
        layout = {"prefix": prefix + self.desc, "bar_format": "{desc}:" + meter + " {counts}"}
        return self.format_meter(**self.format_dict | layout, counts=self._counts())

    def _counts(self) -> str:
        """Returns a text such as "120/400 steps, 03:10 left, loss 0.52"."""
        seconds = self.format_dict["elapsed"]
        out_of = f"/{self.total:,}" if self.total else ""
        timing = f"{self.format_interval(seconds)} so far"
        # Items come in bursts, of which the first waits for compiling. So a rate takes a while.
        is_timed = seconds >= self._seconds_to_first_item + MIN_TIMED_SECONDS
        if is_timed and self.total and self.initial < self.n < self.total:
            seconds_left = seconds * (self.total - self.n) / (self.n - self.initial)
            timing = f"{self.format_interval(seconds_left)} left"
        status = f", {self.postfix}" if self.postfix else ""
        return f"{self.n:,}{out_of} {self.unit}, {timing}{status}"

    def _report_until_the_end(self) -> None:
        """Reports at intervals, so that there is news even while one item takes minutes."""
        while not self._has_ended.wait(DELAY_SECONDS if self._screen else LOG_SECONDS):
            self._is_long = True
            with self._lock:
                if self._screen:
                    self.refresh()
                elif not self.disable:
                    logger.info("%s", str(self))


class LogHandler(logging.StreamHandler):
    """Writes the log's messages to standard error, above any bar."""

    def handle(self, record: logging.LogRecord) -> Any:
        with Bar.external_write_mode(self.stream):
            return super().handle(record)


def _screen() -> TextIO | None:
    """Returns the stream on which a person would see a bar, or None for a file or a pipe."""
    if _is_notebook(sys.stdout):  # A notebook would show standard error in red.
        return sys.stdout
    # A program's own stand-in for the stream may have only `write` and `flush`.
    return sys.stderr if hasattr(sys.stderr, "isatty") and sys.stderr.isatty() else None


def _is_notebook(stream: TextIO | None) -> bool:
    """Returns whether a stream leads to a cell's output, as in Jupyter, Colab and VS Code."""
    return type(stream).__module__.startswith("ipykernel.")
