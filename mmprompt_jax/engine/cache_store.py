"""Stores arrays by key in a folder of safetensors files, which any number of processes may share.

An entry is a few named arrays. A file holds many entries as these tensors:

    keys          uint8 [entries, 16]
    NAME/values   the entries' arrays of this name, flattened and laid end to end
    NAME/shapes   int64 [entries, rank]
    NAME/present  bool [entries], false for an entry that has no such array

A file is named by a checksum of its content and its folder's name. One that fails the checksum
counts as absent. Files never change once they have their names, so no reader takes a lock.
"""

import contextlib
import hashlib
import logging
import math
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import UInt8

from data_pipelines import atomic
from data_pipelines.formats import files, safetensors_file

logger = logging.getLogger(__name__)

# Raise it when the files get another form. Version 1 had `.entries` files of our own format.
FORMAT_VERSION = 2
# These patterns match every version's names, so that `mmprompt cache` can prune them all.
FOLDER_NAME = re.compile(r"(output|layers|contents|weights)-v\d+-[0-9a-f]{32}")
FILE_NAME = re.compile(r"\.?[0-9a-f]{32}\.(safetensors|entries|partial)|lock|about\.txt")
LOCK_FILE = "lock"
DESCRIPTION_FILE = "about.txt"

KEY_BYTES = 16
MIN_MAPPED_BYTES = 2**24  # A smaller file is copied into memory, and holds no descriptor open.

Entry = Mapping[str, np.ndarray]
Tensors = dict[str, np.ndarray]  # Of one file.


def key_of(*parts: object) -> bytes:
    """Returns a key for some values, each of which must have a `repr` that shows all of it."""
    return hashlib.sha256(repr(parts).encode()).digest()[:KEY_BYTES]


def digest_of(arrays: Iterable[Any]) -> UInt8[np.ndarray, "16"]:
    """Returns a digest of the arrays' dtypes, shapes and values."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest()[:KEY_BYTES], np.uint8)


class CacheStore:
    """Holds the entries of one folder that have been loaded or added.

    They stay readable if the folder is pruned meanwhile.

    Args:
        root: The folder of all stores, local or in a bucket. With None, nothing is written.
        kind: "output", "layers", "contents" or "weights", which begins the folder's name.
        key: Covers all that decides the entries, apart from their own keys.
        description: What `mmprompt cache` says that the folder holds.
    """

    def __init__(self, root: epath.Path | None, kind: str, key: bytes, description: str):
        self.name = f"{kind}-v{FORMAT_VERSION}-{key.hex()}"
        self.folder = None if root is None else root / self.name
        self._description = description
        self._is_local = root is not None and files.is_local(root)
        self._locations: dict[bytes, tuple[dict[str, _Column], int]] = {}
        # By a file's name, so that loading a few keys at a time does not read every file each time.
        self._keys_read: dict[str, set[bytes]] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._locations

    def __getitem__(self, key: bytes) -> Entry:
        columns, row = self._locations[key]
        return {name: column[row] for name, column in columns.items() if column.present[row]}

    def array(self, key: bytes, name: str) -> np.ndarray:
        """Returns one of an entry's arrays, without reading the others."""
        columns, row = self._locations[key]
        return columns[name][row]

    def load(self, keys: Collection[bytes]) -> None:
        """Makes readable those of the keys that an undamaged file holds."""
        if self.folder is None:
            return
        lacking = {key for key in keys if key not in self}
        with contextlib.suppress(OSError):
            for path in sorted(self.folder.iterdir()) if lacking else ():
                if lacking and path.suffix == ".safetensors":
                    with contextlib.suppress(
                        OSError, TypeError, ValueError, safetensors.SafetensorError
                    ):
                        lacking.difference_update(self._load_file(path, lacking))
            if self._is_local:
                os.utime(self.folder)  # Pruning goes by the time of the last use.

    def add(self, entries: Mapping[bytes, Entry]) -> bool:
        """Writes entries as one file. Returns False if that failed, and they are only in memory."""
        tensors = _to_tensors(entries)
        is_written = True
        if self.folder is not None:
            content = safetensors.numpy.save(tensors)
            # Hosts that share a folder write the same entries, and so the same file.
            path = self.folder / self._file_name(content)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                if not (self.folder / DESCRIPTION_FILE).exists():
                    (self.folder / DESCRIPTION_FILE).write_text(self._description)
                atomic.write_bytes(path, content, durable=False)
                if self._is_local and len(content) >= MIN_MAPPED_BYTES:
                    tensors = safetensors_file.map_file(path)
            except (OSError, safetensors.SafetensorError) as error:
                logger.debug("Cannot write to %s: %s", self.folder, error)
                is_written = False
        self._register(tensors)
        return is_written

    @contextlib.contextmanager
    def filling_lock(self) -> Iterator[None]:
        """Waits while another process fills this store.

        The lock only saves work, so the block also runs where it cannot be taken.
        """
        with contextlib.ExitStack() as stack:
            if self.folder is not None and self._is_local:
                with contextlib.suppress(OSError, NotImplementedError):
                    self.folder.mkdir(parents=True, exist_ok=True)
                    message = "Waiting for another process to run this encoder."
                    stack.enter_context(atomic.lock(self.folder / LOCK_FILE, message))
            yield

    def _load_file(self, path: epath.Path, lacking: set[bytes]) -> list[bytes]:
        """Loads a file unless it is damaged or has no lacking key, and returns the loaded keys."""
        if path.name in self._keys_read and lacking.isdisjoint(self._keys_read[path.name]):
            return []
        is_large = self._is_local and os.path.getsize(path) >= MIN_MAPPED_BYTES
        if is_large:
            keys = safetensors.safe_open(path, "numpy").get_tensor("keys")
            if lacking.isdisjoint(_split_keys(keys)):
                return []
        content: Any = np.memmap(path, mode="r") if is_large else path.read_bytes()
        if path.name != self._file_name(content):
            return []
        tensors = safetensors_file.map_file(path) if is_large else safetensors.numpy.load(content)
        self._keys_read[path.name] = set(_split_keys(tensors["keys"]))
        if lacking.isdisjoint(self._keys_read[path.name]):
            return []
        return self._register(tensors)

    def _register(self, tensors: Tensors) -> list[bytes]:
        """Makes the entries in a file's tensors readable, and returns their keys."""
        names = [name.removesuffix("/values") for name in tensors if name.endswith("/values")]
        columns = {name: _Column(name, tensors) for name in names}
        keys = _split_keys(tensors["keys"])
        for row, key in enumerate(keys):
            self._locations.setdefault(key, (columns, row))
        return keys

    def _file_name(self, content: Any) -> str:
        """Returns the only name under which this store trusts a file with these bytes."""
        return f"{key_of(self.name, len(content), zlib.crc32(content)).hex()}.safetensors"


class _Column:
    """Gives the array of one name for each entry of a file."""

    def __init__(self, name: str, tensors: Tensors):
        self.present = tensors[f"{name}/present"]
        self._values = tensors[f"{name}/values"]
        self._shapes = tensors[f"{name}/shapes"]
        sizes = self._shapes.prod(axis=1) * self.present
        self._starts = sizes.cumsum() - sizes

    def __getitem__(self, row: int) -> np.ndarray:
        shape = self._shapes[row].tolist()
        start = int(self._starts[row])
        return self._values[start : start + math.prod(shape)].reshape(shape)


def _to_tensors(entries: Mapping[bytes, Entry]) -> Tensors:
    """Lays entries out as a file's tensors. Arrays of one name must agree in dtype and rank."""
    keys = np.frombuffer(b"".join(entries), np.uint8).reshape(-1, KEY_BYTES)
    tensors: Tensors = {"keys": keys}
    for name in sorted({name for entry in entries.values() for name in entry}):
        present = np.array([name in entry for entry in entries.values()])
        arrays = [entry[name] for entry in entries.values() if name in entry]
        shapes = np.zeros((len(entries), arrays[0].ndim), np.int64)
        shapes[present] = [array.shape for array in arrays]
        tensors[f"{name}/values"] = np.concatenate(arrays, axis=None, casting="no")
        tensors[f"{name}/shapes"] = shapes
        tensors[f"{name}/present"] = present
    return tensors


def _split_keys(keys: np.ndarray) -> list[bytes]:
    """Returns the rows of the tensor `keys` as byte strings."""
    return np.frombuffer(keys, f"V{KEY_BYTES}").tolist()
