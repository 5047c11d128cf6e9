"""Keeps the memory of one micro-batch for the next, on a CPU.

glibc hands every large block back to the system when it is freed. A backward pass frees a gigabyte
or more, and faulting that in again takes about a seventh of the next one's time.
"""

import contextlib
import ctypes
import mmap
import pathlib
import platform
from collections.abc import Callable, Iterator

# Aligned blocks fragment the heap, which would grow to several times the largest without a limit.
# The largest micro-batch of a base-sized model, 2.7 GB, fits under it.
MOST_KEPT_BYTES = 3 * 2**30

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From <malloc.h>.
_KEEP = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 64 * 2**20, _MMAP_MAX: 2**16}
_keepers: list[Callable[[], None]] = []


@contextlib.contextmanager
def keeping_freed_memory(device_platform: str) -> Iterator[Callable[[], None]]:
    """Keeps the main thread's large blocks, and gives them all back at the end.

    Call what it yields between micro-batches, to give them back sooner if they are too many.
    """
    if device_platform != "cpu" or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc, floor = ctypes.CDLL(None), resident_bytes()

    def limit() -> None:
        nonlocal floor
        if resident_bytes() > floor + MOST_KEPT_BYTES:
            libc.malloc_trim(0)
            floor = resident_bytes()

    for option, value in _KEEP.items():
        libc.mallopt(option, value)
    _keepers.append(limit)
    try:
        yield limit
    finally:
        _keepers.remove(limit)
        if not _keepers:  # A validation ends within training.
            for option, value in _USUAL.items():
                libc.mallopt(option, value)
            libc.malloc_trim(0)


def resident_bytes() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
