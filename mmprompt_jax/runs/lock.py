"""Keeps two live jobs out of one workdir, without keeping a killed job from restarting."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from data_pipelines.errors import UserError
from mmprompt_jax.runs.folder import RunFolder, root_cause

LOCK = ".lock"
# Cloud Storage allows one write a second to an object.
BEAT_SECONDS = 2.0
SILENT_BEATS = 3


class Busy(UserError):
    """Another live job has the workdir."""


@contextlib.contextmanager
def hold(folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Yields a function to call before writing, which raises if the workdir has been lost."""
    busy = Busy(f"Another job is running in {folder.path}. Stop it, or choose another workdir.")
    if not folder.is_local:
        with contextlib.closing(_Lease(str(folder.path / LOCK), busy)) as lease:
            yield lease.check
        return
    folder.path.mkdir(parents=True, exist_ok=True)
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
    """For buckets, which have no locks: an object that its holder keeps rewriting.

    Each write names the generation that it replaces, so of two jobs that race only one succeeds.
    """

    def __init__(self, url: str, busy: Busy):
        import tensorstore

        self._url, self._busy, self._holder = url, busy, uuid.uuid4().hex.encode()
        bucket, _, path = url.removeprefix("gs://").partition("/")
        self._store = tensorstore.KvStore.open(
            {"driver": "gcs", "bucket": bucket, "path": path}
        ).result()
        found = self._read()
        for _ in range(SILENT_BEATS if found.value else 0):
            time.sleep(BEAT_SECONDS)
            earlier, found = found, self._read()
            if not found.value:
                break
            if found.stamp.generation != earlier.stamp.generation:
                raise busy
        self._replace(found, self._holder)
        self.check()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def check(self) -> None:
        self._read_own()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        with contextlib.suppress(UserError):
            self._replace(self._read_own(), None)

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_SECONDS):
            # A job that was taken over while it stalled finds that out before its next write.
            with contextlib.suppress(UserError):
                self._replace(self._read_own(), self._holder)

    def _read_own(self) -> Any:
        found = self._read()
        if found.value != self._holder:
            raise self._busy
        return found

    def _read(self) -> Any:
        return self._await(self._store.read(""))

    def _replace(self, found: Any, content: bytes | None) -> None:
        """Does nothing if the object has changed since it was `found`. None deletes it."""
        self._await(self._store.write("", content, if_equal=found.stamp.generation))

    def _await(self, request: Any) -> Any:
        try:
            return request.result()
        except ValueError as error:
            raise UserError(f"Could not use {self._url}: {root_cause(error)}") from error
