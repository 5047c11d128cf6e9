"""Sends a device its real patches end to end, or none at all if it holds the whole split's.

Either way a batch has, under `JOINED`, each picture's `values` and each row's `places` in them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from data_pipelines import missing
from data_pipelines.batching.collate import Layout
from data_pipelines.batching.vilt_layout import ViltLayout
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import NO_PIXELS, Picture, cut_patches
from data_pipelines.store.stored import Pool, StoredSplit

JOINED = "joined patches"
NOWHERE = 2**30  # The place of a patch of padding.


def joinable(layout: Layout) -> dict[int, Picture]:
    """Returns the pictures by their bits, unless the layout may have to look at their pixels."""
    found = {bit: x for bit, x in enumerate(layout.modalities) if x.stored_as == "pixels"}
    is_plain = type(layout) in (Layout, ViltLayout)
    pictures = {bit: x for bit, x in found.items() if type(x) is Picture}
    return pictures if is_plain and len(pictures) == len(found) else {}


def patch_counts(
    pictures: Mapping[int, Picture], index: Index, positions: Any, cases: Int[np.ndarray, "n"]
) -> Int[np.ndarray, "n pictures"]:
    counts = np.zeros((len(cases), len(pictures)), int)
    for own, (bit, x) in zip(counts.T, pictures.items(), strict=True):
        own[:] = (index.sizes[x.name][positions] // x.rule.patch).prod(-1) * (~cases >> bit & 1)
    return counts


def read_joined(
    split: "StoredSplit | HeldSplit",
    pictures: Mapping[int, Picture],
    rooms: Iterable[int],
    positions: Int[np.ndarray, "n"],
    cases: Int[np.ndarray, "n"],
    hands: Int[np.ndarray, "n"],
    devices: int,
) -> tuple[list[Example], dict[str, tuple[Any, Int[np.ndarray, "n"], Int[np.ndarray, "n"]]]]:
    """Returns the examples with empty images, and each picture's values, starts and counts.

    `hands` says which of so many devices gets each example, in ascending order.
    """
    counts = patch_counts(pictures, split.index, positions, cases).T
    if isinstance(split, HeldSplit):
        examples = list(split.read(zip(positions.tolist(), cases.tolist(), strict=True)))
        return examples, {
            x.name: (None, split.starts[x.name][positions], own)
            for x, own in zip(pictures.values(), counts, strict=True)
        }
    pools, starts = {}, {}
    for x, own, room in zip(pictures.values(), counts, rooms, strict=True):
        before, room = own.cumsum() - own, max(room, 1)
        starts[x.name] = before - before[np.searchsorted(hands, hands)]
        begins = hands * room + starts[x.name]
        gaps = np.append(begins, devices * room) - np.append(0, begins + own)
        pools[x.name] = Pool(x.rule.patch, gaps)
    examples, values = split.read_joined(positions, cases, pools)
    return examples, {
        name: (values[name].reshape(devices, -1, values[name].shape[-1]), starts[name], own)
        for name, own in zip(pools, counts, strict=True)
    }


@dataclasses.dataclass(frozen=True)
class HeldSplit:
    """Stands in for a split whose patches are on the devices. Its examples have empty images."""

    index: Index
    modalities: tuple[str, ...]
    examples: list[Example]
    starts: Mapping[str, Int[np.ndarray, "N"]]
    values: Mapping[str, Any]

    @classmethod
    def of(
        cls, split: Split, layout: Layout, place: Callable[[UInt8[np.ndarray, "M pixels"]], Any]
    ) -> "HeldSplit":
        index, pictures = split.index, joinable(layout)
        counts = patch_counts(pictures, index, slice(None), index.cases).T
        starts, values, examples = {}, {}, []
        for x, own in zip(pictures.values(), counts, strict=True):
            starts[x.name] = own.cumsum() - own
            values[x.name] = np.zeros((max(own.sum(), 1), 3 * x.rule.patch**2), np.uint8)
        for position, example in enumerate(split.read(enumerate(index.cases.tolist()))):
            for x, own in zip(pictures.values(), counts, strict=True):
                if count := own[position]:
                    patches = cut_patches([example[x.name]], count, x.rule.patch)[0]
                    values[x.name][starts[x.name][position] :][:count] = patches
            examples.append({key: NO_PIXELS if key in values else x for key, x in example.items()})
        names = tuple(x.name for x in layout.modalities if x.is_input)
        return cls(index, names, examples, starts, {key: place(x) for key, x in values.items()})

    @staticmethod
    def size(layout: Layout, index: Index) -> int:
        """Returns the bytes that it would take on each device; 0 if it cannot be held."""
        pictures = joinable(layout)
        if any(isinstance(x, Audio | Features) for x in layout.modalities):
            return 0  # They would fill the host's memory.
        counts = patch_counts(pictures, index, slice(None), index.cases).sum(0).tolist()
        return sum(n * 3 * x.rule.patch**2 for n, x in zip(counts, pictures.values(), strict=True))

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        return (missing.hide(self.examples[x], case, self.modalities) for x, case in requests)

    def text(self, position: int, modality: str = "text") -> str:
        return ""
