"""Caches a digest of each example's inputs, so that finding its activations decodes nothing."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from data_pipelines import missing
from data_pipelines.dataset import Dataset, Example, Index
from mmprompt_jax.engine import cache_filling
from mmprompt_jax.engine.cache_store import CacheStore, Entry, digest_of, key_of

# A table's row or a text is kept whole, since that is quicker to read than a prepared record.
MAX_SMALL_BYTES = 4096
_DIGESTS = "digests"  # In an entry: uint8 [modalities, KEY_BYTES].
_SMALL_PREFIX = "small/"  # In an entry: begins the name of each of the example's small arrays.


def store_key(dataset: Dataset, split_name: str) -> bytes:
    """Returns the key of the store for one split's digests."""
    # The fingerprint alone would be the same however the examples were sized and tokenized.
    prepared_name = getattr(getattr(dataset, "folder", None), "name", "")
    return key_of(dataset.fingerprint, prepared_name, split_name, MAX_SMALL_BYTES)


@dataclasses.dataclass(frozen=True)
class ExampleDigests:
    """Holds a hash of each modality of some examples, by which their cache entries are found.

    It also has copies of the examples' small arrays, so that the split often need not be read.
    """

    store: CacheStore
    keys: Mapping[int, bytes]  # By position in the split.
    modalities: tuple[str, ...]
    index: Index

    @classmethod
    def load(
        cls, store: CacheStore, dataset: Dataset, split_name: str, positions: Sequence[int]
    ) -> "ExampleDigests":
        """Returns the digests at these positions, reading only the examples that are new."""
        split = dataset.splits[split_name]
        keys = [key_of(position) for position in positions]

        def read_entries(indices: Sequence[int]) -> Iterator[Entry]:
            requests = [(positions[i], int(split.index.cases[positions[i]])) for i in indices]
            return (_entry_of(example, dataset.modalities) for example in split.read(requests))

        def compute(lacking: Sequence[int]) -> cache_filling.Computed:
            return cache_filling.shared_among_hosts(lacking, read_entries)

        cache_filling.fill(store, keys, compute, title=f"Hashing {split_name}")
        return cls(store, dict(zip(positions, keys, strict=True)), dataset.modalities, split.index)

    def digest(self, position: int, bit: int | None) -> bytes:
        """Returns the digest of an example's modality number `bit`, or for None of all of them."""
        digests = self.store.array(self.keys[position], _DIGESTS)
        return (digests if bit is None else digests[bit]).tobytes()

    def can_replace_split(self, unread: int) -> bool:
        """Returns whether the copies of small arrays have all that the model will read.

        Args:
            unread: The bits of the modalities that will never be read.
        """
        needed = self.index.sizes.keys() - set(missing.absent_in(unread, self.modalities))
        for position in self.keys if needed else ():
            present = {name for name in needed if self.index.sizes[name][position, 0]}
            if not present <= self._small_arrays(position).keys():
                return False
        return True

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields each (position, case) as `Split.read` does, but with only its small arrays."""
        for position, case in requests:
            yield missing.hide(self._small_arrays(position), case, self.modalities)

    def _small_arrays(self, position: int) -> Example:
        """Returns those arrays of an example that were small enough to be kept whole."""
        entry = self.store[self.keys[position]]
        return {
            name.removeprefix(_SMALL_PREFIX): array
            for name, array in entry.items()
            if name != _DIGESTS
        }


def _entry_of(example: Example, modalities: Sequence[str]) -> Entry:
    """Returns an example's entry: its digests, and copies of its small arrays."""
    digests = [digest_of([example[name]] if name in example else []) for name in modalities]
    entry = {_DIGESTS: np.stack(digests)}
    for name, array in example.items():
        if array.nbytes <= MAX_SMALL_BYTES:
            entry[_SMALL_PREFIX + name] = array.copy()
    return entry
