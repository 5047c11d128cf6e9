"""Keeps the memory of one micro-batch for the next, on a CPU.

glibc hands every large block back to the system when it is freed. A backward pass frees gigabytes,
and faulting them in again takes about a seventh of the next one's time.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From <malloc.h>.
_KEEP = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 64 * 2**20, _MMAP_MAX: 2**16}


@contextlib.contextmanager
def keeping_freed_memory(device_platform: str) -> Iterator[None]:
    """Affects large blocks of the main thread only, and gives them all back at the end."""
    if device_platform != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in _KEEP.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
