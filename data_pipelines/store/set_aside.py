"""Sets decoded arrays aside in a temporary file, until their rows are written.

Drawing a split needs to know which rows are duplicates, so every image, sound and video is decoded
before the first is written. Reading its array back is much quicker than decoding it again.
"""

import contextlib
import math
import shutil
import tempfile
import threading
import weakref
from typing import IO, NamedTuple

import numpy as np

MAX_BYTES = 2**32
_SHARE_OF_FREE_SPACE = 0.25  # The temporary folder may be in memory, or on the cache's disk.


class ArrayLocation(NamedTuple):
    """Says where an array's bytes are in the file, and how to read them."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class SetAside:
    """Holds arrays in a file without a name, which goes when this does. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._size = 0
        self._limit = MAX_BYTES

    def add(self, array: np.ndarray) -> ArrayLocation | None:
        """Writes an array and returns where it is, or returns None if there is no room for it."""
        with self._lock, contextlib.suppress(OSError):
            file = self._opened()
            if self._size + array.nbytes <= self._limit:
                file.seek(self._size)
                if file.write(array.tobytes()) == array.nbytes:  # A full disk takes only a part.
                    self._size += array.nbytes
                    return ArrayLocation(self._size - array.nbytes, array.shape, array.dtype)
        return None

    def read(self, location: ArrayLocation) -> np.ndarray:
        """Returns the array that `add` wrote at this location."""
        size = math.prod(location.shape) * location.dtype.itemsize
        with self._lock:
            file = self._opened()
            file.seek(location.offset)
            return np.frombuffer(file.read(size), location.dtype).reshape(location.shape)

    def _opened(self) -> IO[bytes]:
        """Returns the file, which is made when it is first needed."""
        if self._file is None:
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self._limit = min(self._limit, int(_SHARE_OF_FREE_SPACE * free_bytes))
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file
