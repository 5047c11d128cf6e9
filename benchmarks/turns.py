"""Lets measurements take turns, so that a machine whose speed drifts treats them all alike."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor

# Yields the share that is done wherever it can pause, and returns its findings.
Measurement = Generator[float, None, dict]

SETTLE_SECONDS = 0.25  # Thread pools spin for a while after their work.

_running: list[Measurement] = []


def take_turns(starts: Mapping[str, Callable[[], Measurement]]) -> dict[str, dict]:
    """Runs each in a process of its own, and always the one that is furthest behind.

    One that never pauses has ended, and freed its accelerator, before the next one starts.
    """
    spawn, progress, found = multiprocessing.get_context("spawn"), dict.fromkeys(starts, -1.0), {}
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in starts}
        while progress:
            name = min(progress, key=progress.__getitem__)
            answer = pools[name].submit(_advance, starts[name]).result()
            if isinstance(answer, dict):
                found[name] = answer
                del progress[name]
                pools[name].shutdown()
            else:
                progress[name] = answer
            time.sleep(SETTLE_SECONDS)
    return found


def _advance(start: Callable[[], Measurement]) -> float | dict:
    if not _running:
        _running.append(start())
    try:
        return next(_running[0])
    except StopIteration as end:
        return end.value
