"""Adds the unmasked rows to training batches, for a method that learns from what was hidden.

A row is unmasked when it has every input that its example really has, whatever the missing rule
hides. A batch then holds each example twice, in the same row: masked as usual, and unmasked under
the key `UNMASKED`. Only training uses this file.

To the bin packer, the second forward pass looks like a second set of encoders, each with a pack of
its own. So neither pass computes padding on account of the other, and memory is planned for both.
Likewise, the low bits of a shape's group are for the masked rows and the high bits for the others.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from data_pipelines.batching.batches import PACKS
from data_pipelines.batching.collate import Batch, Collator, LayoutWrapper, collate_batch
from data_pipelines.batching.shaping import EncoderCost, Shape, Sizes
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.modalities.modality import Sequences

# These have a space, which the name of an input or an encoder cannot have.
UNMASKED = "unmasked rows"  # The key of the unmasked inputs, in an example and in a batch.
UNMASKED_CASE = "unmasked case"  # An example's key for the case that it really has.
ENCODER_PREFIX = "unmasked "  # It goes before an encoder's name in the second pass.


@dataclasses.dataclass(frozen=True)
class UnmaskedSplit:
    """Wraps a `Split`, so that each masked example carries its unmasked self."""

    inner: Split

    @property
    def index(self) -> Index:
        return self.inner.index

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields each (position, case) masked, with the entries `UNMASKED` and `UNMASKED_CASE`."""
        requests = list(requests)  # A prepared split serves a list with a single pipeline.
        real_cases = self.index.cases.tolist()
        reads = []
        for position, case in requests:
            reads.append((position, case))
            if case != real_cases[position]:
                reads.append((position, real_cases[position]))

        examples = self.inner.read(reads)
        for position, case in requests:
            masked = next(examples)
            unmasked = masked if case == real_cases[position] else next(examples)
            added: dict[str, Any] = {UNMASKED: unmasked, UNMASKED_CASE: real_cases[position]}
            yield {**masked, **added}

    def text(self, position: int, modality: str = "text") -> str:
        return self.inner.text(position, modality)


@dataclasses.dataclass(frozen=True)
class UnmaskedLayout(LayoutWrapper):
    """Wraps a `Collator`, and collates the examples of an `UnmaskedSplit` masked and unmasked."""

    inner: Collator

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def encoder_costs(self, encoders: Sequence[EncoderCost]) -> tuple[EncoderCost, ...]:
        """Returns the costs of a model's encoders, and then those of their second pass."""
        second_pass = [
            encoder._replace(name=ENCODER_PREFIX + encoder.name, bit=encoder.bit << self._bit_count)
            for encoder in encoders
        ]
        return (*encoders, *second_pass)

    def sizes(self, index: Index, cases: Int[np.ndarray, "N"]) -> Sizes:
        """Returns each example's groups in the two passes as one, and the greater length."""
        masked = self.inner.sizes(index, cases)
        unmasked = self.inner.sizes(index, index.cases)
        groups = masked.groups | (unmasked.groups.astype(int) << self._bit_count)
        return Sizes(groups, np.maximum(masked.lengths, unmasked.lengths))

    def sequences(self, index: Index, cases: Int[np.ndarray, "N"]) -> dict[str, Sequences]:
        """Returns the sequences that each example gives to each encoder, in both passes."""
        unmasked = self.inner.sequences(index, index.cases)
        second_pass = {ENCODER_PREFIX + name: sequences for name, sequences in unmasked.items()}
        return self.inner.sequences(index, cases) | second_pass

    def row_tokens(self, group: int, length: int) -> int:
        """Returns the tokens that one padded row computes in the two passes together."""
        return sum(self.inner.row_tokens(part, length) for part in self._split_group(group))

    def collate_batch(
        self, rows: Sequence[Any], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        """Returns the batch of the masked rows, with that of the unmasked ones under `UNMASKED`."""
        masked_group, unmasked_group = self._split_group(shape.group)
        masked_rows = [
            {key: value for key, value in row.items() if key not in (UNMASKED, UNMASKED_CASE)}
            for row in rows
        ]
        masked = collate_batch(self.inner, masked_rows, sizes, shape._replace(group=masked_group))

        unmasked_rows = [row.get(UNMASKED, {}) for row in rows]
        unmasked_shape = shape._replace(group=unmasked_group)
        unmasked = collate_batch(self.inner, unmasked_rows, sizes, unmasked_shape)
        unmasked["case"] = np.array([row.get(UNMASKED_CASE, 0) for row in rows], np.int32)
        return masked | {UNMASKED: unmasked}

    @property
    def _bit_count(self) -> int:
        """The number of bits that each pass has in a group."""
        return len(self.inner.modalities)

    def _split_group(self, group: int) -> tuple[int, int]:
        """Returns the group of the masked rows, and that of the unmasked ones."""
        unmasked_group, masked_group = divmod(group, 2**self._bit_count)
        return masked_group, unmasked_group


def unmasked_batch(batch: Mapping[str, Any]) -> Batch:
    """Returns a training batch's unmasked rows, as a batch like those that are scored."""
    unmasked = {**batch[UNMASKED], "item": batch["item"]}
    if PACKS in batch:
        unmasked[PACKS] = {
            name.removeprefix(ENCODER_PREFIX): pack
            for name, pack in batch[PACKS].items()
            if name.startswith(ENCODER_PREFIX)
        }
    return unmasked
