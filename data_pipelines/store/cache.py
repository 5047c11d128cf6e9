"""Where prepared datasets are kept, and how one is found again.

A dataset's folder is named after a hash of its content and settings. Hashing means reading every
image, so a receipt remembers the result for as long as no file's size or times have changed.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from data_pipelines import parallel
from data_pipelines.formats import files
from data_pipelines.store.stored import MANIFEST


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@dataclasses.dataclass(frozen=True)
class Cache:
    root: epath.Path

    def find(self, name: str) -> epath.Path | None:
        if files.is_local(self.root):
            return self.root / name if (self.root / name).exists() else None
        return next(self.folders(f"{name}-"), None)

    def folders(self, prefix: str) -> Iterator[epath.Path]:
        """A folder counts once it has its manifest."""
        with contextlib.suppress(FileNotFoundError):
            for folder in sorted(self.root.iterdir()):
                if folder.name.startswith(prefix) and (folder / MANIFEST).exists():
                    yield folder

    def recall(self, request: str) -> tuple[epath.Path, dict[str, Any]] | None:
        """Returns the folder, and what else was remembered about the request."""
        try:
            receipt = json.loads(self._receipt(request).read_bytes())
            unchanged = key_of(*_stamps(receipt["files"])) == receipt["stamps"]
            folder = self.find(receipt["name"]) if unchanged else None
            return (folder, receipt.get("found", {})) if folder else None
        except (FileNotFoundError, ValueError):  # A half-written receipt only costs a new hash.
            return None

    def remember(
        self, request: str, name: str, stamps: Mapping[str, str], found: Mapping[str, Any]
    ) -> None:
        receipt = {"name": name, "files": list(stamps), "stamps": key_of(*stamps.values())}
        with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
            self._receipt(request).parent.mkdir(parents=True, exist_ok=True)
            self._receipt(request).write_text(json.dumps({**receipt, "found": found}))

    def create(self, name: str, build: Callable[[epath.Path], epath.Path]) -> epath.Path:
        """`build` gets an empty local folder, and returns the folder within it to publish."""
        if not files.is_local(self.root):
            with (
                _unwinding_on_sigterm(),
                tempfile.TemporaryDirectory(prefix="mmprompt-") as scratch,
            ):
                return self._upload(name, build(epath.Path(scratch)))
        self.root.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned_builds()
        with self._lock(name), _unwinding_on_sigterm():
            if not self.find(name):  # Another process may have built it meanwhile.
                scratch_folder = self.root / f".{name}.partial"
                shutil.rmtree(scratch_folder, ignore_errors=True)
                scratch_folder.mkdir()
                try:
                    os.rename(build(scratch_folder), self.root / name)
                finally:
                    shutil.rmtree(scratch_folder, ignore_errors=True)
        return self.root / name

    def _upload(self, name: str, built: epath.Path) -> epath.Path:
        # A bucket has neither locks nor an atomic rename, so each builder fills its own folder.
        folder = self.root / f"{name}-{uuid.uuid4().hex[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path in sorted(built.iterdir(), key=lambda path: path.name == MANIFEST):
                with path.open("rb") as local, (folder / path.name).open("wb") as remote:
                    shutil.copyfileobj(local, remote, 2**24)
        except BaseException:
            with contextlib.suppress(OSError):
                folder.rmtree()
            raise
        return folder

    @contextlib.contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        lock = filelock.FileLock(self.root / f".{name}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            logging.getLogger(__name__).info("Waiting for another process to prepare this data.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _remove_abandoned_builds(self) -> None:
        """Those of killed processes, whose locks died with them."""
        for folder in self.root.iterdir():
            if folder.name.startswith(".") and folder.suffix == ".partial":
                lock = filelock.FileLock(folder.with_suffix(".lock"), blocking=False)
                with contextlib.suppress(OSError), lock:  # Timeout is an OSError.
                    shutil.rmtree(folder)

    def _receipt(self, request: str) -> epath.Path:
        return self.root / "receipts" / f"{request}.json"


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends the process without running the clean-up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stamps(paths: list[str]) -> Iterable[str]:
    if all(map(files.is_local, paths)):
        return map(files.stamp, paths)
    return parallel.ordered_map(files.stamp, paths, parallel.NETWORK_THREADS)
