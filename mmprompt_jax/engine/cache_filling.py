"""Computes the entries that a `CacheStore` lacks, and writes them as it goes.

All hosts decide together what is lacking, compute it together and each keep all of it. So it does
not matter whether they share the cache's folder.
"""

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Sequence

import jax
import numpy as np
import safetensors.numpy

from data_pipelines import parallel, progress
from mmprompt_jax.engine.cache_store import CacheStore, Entry
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

# A killed process loses the entries of one file. Files grow with the work done, so they are few.
MIN_FILE_ENTRIES = 64
FILE_FRACTION = 0.1  # Of the entries that are already written.
MAX_FILE_BYTES = 2**27
ENTRIES_PER_EXCHANGE = 512  # That a host computes before it sends them to the others.

# Computed entries in any order, each with the index of its key in the list that `fill` was given.
Computed = Generator[tuple[int, Entry], None, None]


class DoesNotFit(Exception):
    """Says that some entries can be kept neither on disk nor, for their size, in memory."""


def fill(
    store: CacheStore,
    keys: Sequence[bytes],
    compute: Callable[[Sequence[int]], Computed],
    must_write: bool = False,
    title: str = "Encoding",
) -> None:
    """Computes and stores the entries that the store lacks for these keys.

    All hosts must call it together.

    Args:
        store: The store to load from and add to.
        keys: The keys that will be read, which may repeat.
        compute: Given the indices of the keys that any host lacks, yields their entries.
        must_write: Whether it is an error if they cannot be written. Otherwise they stay in memory.
        title: What the progress bar calls the work.

    Raises:
        DoesNotFit: On all hosts, if `must_write` is set and any host could not write.
    """
    if not _lacking_on_any_host(store, keys):
        return
    # Several hosts take no lock, since those that waited for the first would time out.
    with store.filling_lock() if jax.process_count() == 1 else contextlib.nullcontext():
        if not (lacking := _lacking_on_any_host(store, keys)):
            return  # Another process has computed them while this one waited.
        writer = _Writer(store, must_write)
        try:
            with contextlib.closing(compute(lacking)) as computed:
                for index, entry in progress.Bar(title, computed, total=len(lacking)):
                    writer.add(keys[index], entry)
            writer.flush()
        finally:
            # After an interruption the other hosts may not answer, so this does not `flush`.
            if writer.unwritten:
                store.add(writer.unwritten)


def shared_among_hosts(
    indices: Sequence[int], compute_locally: Callable[[Sequence[int]], Iterable[Entry]]
) -> Computed:
    """Yields the entries of all the indices on every host, though each computes only its share.

    `compute_locally` yields the entries of some indices in order, without the other hosts.
    """
    host = jax.process_index()
    hosts = jax.process_count()
    if hosts == 1:
        yield from zip(indices, compute_locally(indices), strict=True)
        return
    for chunk in parallel.batched(indices, ENTRIES_PER_EXCHANGE * hosts):
        with processes.unshared_errors():
            share = chunk[host::hosts]
            messages = [_as_text(entry) for entry in compute_locally(share)] if share else []
        messages_by_host = processes.gather(messages)
        for number, index in enumerate(chunk):
            message = messages_by_host[number % hosts][number // hosts]
            yield index, safetensors.numpy.load(bytes.fromhex(message))


def _as_text(entry: Entry) -> str:
    """Returns an entry as hexadecimal text, since hosts exchange JSON."""
    arrays = {name: np.asarray(array, order="C") for name, array in entry.items()}
    return safetensors.numpy.save(arrays).hex()


def _lacking_on_any_host(store: CacheStore, keys: Sequence[bytes]) -> list[int]:
    """Loads what the store has, and returns the indices of the keys that some host still lacks."""
    store.load(keys)
    lacking_here = {key: index for index, key in enumerate(keys) if key not in store}
    return sorted(set().union(*processes.gather(list(lacking_here.values()))))


class _Writer:
    """Collects computed entries, and adds them to a store one file at a time."""

    def __init__(self, store: CacheStore, must_write: bool):
        self.unwritten: dict[bytes, Entry] = {}
        self._store = store
        self._must_write = must_write
        self._unwritten_bytes = 0
        self._written_count = 0
        self._has_warned = False

    def add(self, key: bytes, entry: Entry) -> None:
        """Takes an entry, and writes a file if there is now enough for one."""
        self.unwritten[key] = entry
        self._unwritten_bytes += sum(array.nbytes for array in entry.values())
        file_entries = max(MIN_FILE_ENTRIES, FILE_FRACTION * self._written_count)
        if self._unwritten_bytes > MAX_FILE_BYTES or len(self.unwritten) >= file_entries:
            self.flush()

    def flush(self) -> None:
        """Writes the collected entries, and agrees with the other hosts on whether that worked."""
        if not self.unwritten:
            return
        is_written = all(processes.gather(self._store.add(self.unwritten)))
        self._written_count += len(self.unwritten)
        self._unwritten_bytes = 0
        self.unwritten = {}
        if is_written:
            return
        if self._must_write:
            raise DoesNotFit(f"{self._store.folder} cannot be written.")
        if not self._has_warned:
            logger.info("%s cannot be written, so the next run starts afresh.", self._store.folder)
            self._has_warned = True
