"""Puts cached values into micro-batches, in place of the inputs that they were computed from."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipelines.batching.collate import Batch, Collator, Inputs, LayoutWrapper
from data_pipelines.batching.shaping import Shape, Sizes
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.modalities.modality import Sequences
from data_pipelines.modalities.text import Text
from mmprompt_jax.engine.cache_rule import Activation
from mmprompt_jax.engine.cache_store import CacheStore, Entry
from mmprompt_jax.models.tokens import Tokens

_SHORTEST_LENGTH = 3  # A text's two special tokens, and one more.


def entry_of(states: Float[np.ndarray, "parts S D"], mask: Bool[np.ndarray, "parts S"]) -> Entry:
    """Returns one example's activation as a cache entry, without the padding at each axis' end.

    A part is a frame of a video or a window of a sound. Any other input has one.
    """
    parts = np.flatnonzero(mask.any(axis=1)).max(initial=-1) + 1
    length = np.flatnonzero(mask.any(axis=0)).max(initial=-1) + 1
    # The states are stored as their bits, since safetensors cannot give NumPy a bfloat16.
    bits = states[:parts, :length].view(f"uint{8 * states.itemsize}")
    return {"states": bits.copy(), "mask": mask[:parts, :length].copy()}


def row_key(activation: Activation) -> str:
    """Returns the key under which an example carries its entry for an activation."""
    return f"cached {activation.name}"


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Finds the entry that a store has for an example of a split."""

    store: CacheStore
    bit: int | None  # The number of the one modality that entries depend on, or None for all.
    # By position. If the entries depend on all the modalities, by (position, case).
    keys: Mapping[Any, bytes]

    def find(self, position: int, case: int) -> Entry | None:
        """Returns the example's entry, or None if the case hides its modality."""
        if self.bit is None:
            return self.store[self.keys[position, case]]
        is_hidden = case >> self.bit & 1
        return None if is_hidden else self.store[self.keys[position]]


@dataclasses.dataclass(frozen=True)
class CachedSplit:
    """Wraps a `Split`, so that each example comes with its cached activations.

    The modalities that the model then no longer reads, called unread, are not decoded.
    """

    uncached: Split
    read_inputs: Callable[[Iterable[tuple[int, int]]], Iterator[Example]]  # Like `Split.read`.
    lookups: Mapping[str, Lookup]  # By the key that the entry gets in the example.
    unread: int = 0  # The bits of the modalities whose arrays nothing needs.

    @property
    def index(self) -> Index:
        return self.uncached.index

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields each (position, case) with its entries, without decoding the unread modalities."""
        requests = list(requests)  # A prepared split serves a list with a single pipeline.
        examples = self.read_inputs([(position, case | self.unread) for position, case in requests])
        for (position, case), example in zip(requests, examples, strict=True):
            with_entries: dict[str, Any] = dict(example)
            for key, lookup in self.lookups.items():
                if (entry := lookup.find(position, case)) is not None:
                    with_entries[key] = entry
            yield with_entries

    def text(self, position: int, modality: str = "text") -> str:
        return self.uncached.text(position, modality)


@dataclasses.dataclass(frozen=True)
class CachedLayout(LayoutWrapper):
    """A `Collator` for the examples of a `CachedSplit`, which collates their cached activations.

    An unread modality whose encoder's output is cached has no effect on a micro-batch's shape. If
    that holds for all of them, every example counts as one token. A text whose tokens are still
    read, as the stacked head reads them, has a length, but costs nothing if its encoder is skipped.
    """

    uncached: Collator
    activations: tuple[Activation, ...]
    unread: int  # The bits of the modalities whose arrays nothing needs.
    # Gives the parts and tokens of a cached layer's input, in a micro-batch of some length.
    layer_size: Callable[[Activation, int], tuple[int, int]] = dataclasses.field(compare=False)
    skips_encoders: bool = False  # Whether an encoder whose output is cached is not even traced.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "uncached"), name)

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        """Returns each example's group and length, without the modalities that are cached."""
        if self._has_one_size:
            return Sizes(np.zeros_like(cases), np.zeros_like(cases))
        groups, lengths = self._skipping_layout.sizes(index, cases | self._skipped)
        return Sizes(groups & ~self.unencoded_texts, lengths)

    def sequences(self, index: Index, cases: Int[np.ndarray, "N"]) -> dict[str, Sequences]:
        """Returns the sequences that each example gives to the encoders that still run."""
        if self._has_one_size:
            return {}
        return self._skipping_layout.sequences(index, cases | self._skipped)

    def row_tokens(self, group: int, length: int) -> int:
        """Returns the tokens that one row computes in the encoders that still run."""
        if self._has_one_size:
            return 1
        return self._skipping_layout.row_tokens(
            group | self._skipped | self.unencoded_texts, length
        )

    @functools.cached_property
    def unencoded_texts(self) -> int:
        """The bits of the texts whose tokens are still read, though no encoder runs on them."""
        bits = 0
        for activation in self.activations if self.skips_encoders else ():
            if activation.layer is None and activation.bit is not None:
                is_text = isinstance(self.uncached.modalities[activation.bit], Text)
                bits |= is_text << activation.bit
        return bits & ~self.unread

    def collate_batch(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        """Returns the inputs that are still read, and two more keys for `Network.context`.

        "cached_activations" has those by name. "unread" has the shapes of the other inputs, since
        the model is still traced on them.
        """
        inputs: Inputs = {}
        if self._has_one_size:
            unread_inputs = self._smallest_inputs
        else:
            shape = shape._replace(group=shape.group | self._skipped)
            inputs = self._skipping_layout.collate(rows, sizes, shape)
            unread_inputs = {}
            for bit, modality in enumerate(self.uncached.modalities):
                if self._skipped >> bit & 1:
                    inputs.pop(modality.name, None)
                    unread_inputs[modality.name] = self._smallest_inputs[modality.name]
                elif self.unread >> bit & 1 and modality.name in inputs:
                    unread_inputs[modality.name] = inputs.pop(modality.name)

        def shape_only(array: np.ndarray) -> np.ndarray:
            # With a last axis of length 0, an array tells its shape and takes no memory.
            return np.zeros((len(rows), *array.shape[1:], 0), array.dtype)

        cached = {}
        for activation in self.activations:
            is_left_out = activation.bit is not None and shape.group >> activation.bit & 1
            if activation.layer is None or not is_left_out:
                cached[activation.name] = self._stack(activation, rows, shape.length)
        unread = jax.tree.map(shape_only, unread_inputs)
        return {"inputs": inputs, "unread": unread, "cached_activations": cached}

    def _stack(
        self, activation: Activation, rows: Sequence[Any], length: int
    ) -> Float[np.ndarray, "B parts D"] | Tokens:
        """Returns the rows' cached values of an activation, padded to arrays [B, parts, ...]."""
        parts, tokens, width = activation.shape
        if activation.layer is not None:
            parts, tokens = self.layer_size(activation, length)
        states: Any = np.zeros((len(rows), parts, tokens, width), activation.dtype)
        mask: Any = np.zeros(states.shape[:-1], bool)
        if activation.layer is not None:
            mask[..., 0] = True  # Attention needs a token, even on a row of padding.
        key = row_key(activation)
        for number, row in enumerate(rows):
            if (entry := row.get(key)) is not None:
                row_mask = entry["mask"][:parts, :tokens]
                filled = np.s_[number, : row_mask.shape[0], : row_mask.shape[1]]
                states[filled] = entry["states"][:parts, :tokens].view(activation.dtype)
                mask[filled] = row_mask
        return states[:, :, 0] if activation.is_pooled else Tokens(states, mask)

    @functools.cached_property
    def _skipped(self) -> int:
        """The bits of the unread modalities whose encoder's output is cached."""
        outputs = [activation for activation in self.activations if activation.layer is None]
        return self.unread & modality_bits(outputs, len(self.uncached.modalities))

    @property
    def _has_one_size(self) -> bool:
        """Whether no modality is left that could make one example larger than another."""
        return self._skipped == 2 ** len(self.uncached.modalities) - 1

    @functools.cached_property
    def _skipping_layout(self) -> Collator:
        """The uncached layout, allowed to leave out the modalities of `_skipped`."""
        return dataclasses.replace(self.uncached, skipped=self.uncached.skipped | self._skipped)

    @functools.cached_property
    def _smallest_inputs(self) -> Inputs:
        """One row of padding with every modality, at the least length that the model takes."""
        return self.uncached.collate([{}], {}, Shape(0, 1, _SHORTEST_LENGTH))


def modality_bits(activations: Iterable[Activation], modality_count: int) -> int:
    """Returns the bits of the modalities that these activations are computed from."""
    bits = 0
    for activation in activations:
        bits |= 2**modality_count - 1 if activation.bit is None else 1 << activation.bit
    return bits
