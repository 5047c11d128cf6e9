"""Keeps two live jobs out of one workdir, without keeping a killed job from restarting."""

import contextlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from data_pipelines.errors import UserError
from mmprompt_jax.runs.folder import RunFolder

LOCK = ".lock"
# Cloud Storage allows one write a second to an object.
BEAT_SECONDS = 2.0
SILENT_BEATS = 3


class Busy(UserError):
    """Another live job has the workdir."""


@contextlib.contextmanager
def hold(folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Yields a function to call before writing, which raises if the workdir has been lost."""
    folder.path.mkdir(parents=True, exist_ok=True)
    busy = Busy(f"Another job is running in {folder.path}. Stop it, or choose another workdir.")
    if not folder.is_local:
        with contextlib.closing(_Lease(folder.path / LOCK, busy)) as lease:
            yield lease.check
        return
    # The operating system releases this lock when its process dies.
    lock = filelock.FileLock(str(folder.path / LOCK), blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise busy from None
    try:
        yield lambda: None
    finally:
        lock.release()


class _Lease:
    """For object stores, which have no locks: a file that its holder keeps rewriting."""

    def __init__(self, path: epath.Path, busy: Busy):
        self._path, self._busy = path, busy
        self._holder = f"{socket.gethostname()}-{uuid.uuid4().hex}"
        found = self._read()
        for _ in range(SILENT_BEATS if found else 0):
            time.sleep(BEAT_SECONDS)
            if self._read() not in (found, None):
                raise busy
        self._write()
        # Of two jobs that start together, only the later writer finds its own name.
        time.sleep(BEAT_SECONDS)
        self.check()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if (self._read() or {}).get("holder") != self._holder:
            raise self._busy

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with contextlib.suppress(Busy):
            self.check()
            self._path.unlink()

    def _beat(self) -> None:
        while True:
            try:
                self.check()
                self._write()
            except Busy:
                return  # Taken over while this job was stalled; its next write is refused.
            except OSError:
                pass  # The next beat tries again.
            if self._closed.wait(BEAT_SECONDS):
                return

    def _write(self) -> None:
        self._path.write_text(json.dumps({"holder": self._holder, "time": time.time()}))

    def _read(self) -> dict | None:
        try:
            return json.loads(self._path.read_text())
        except FileNotFoundError:
            return None
