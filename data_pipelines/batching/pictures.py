"""Sends a device its real patches end to end, or none at all if it holds the whole split's.

Either way a batch has, under `JOINED`, each picture's `values` and each row's `places` in them.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from data_pipelines import missing
from data_pipelines.batching.collate import Layout
from data_pipelines.batching.vilt_layout import ViltLayout
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import NO_PIXELS, Picture, cut_patches
from data_pipelines.store.stored import Request, StoredSplit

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


class Share(NamedTuple):
    """What this host reads of one micro-batch."""

    positions: Int[np.ndarray, "n"]
    cases: Int[np.ndarray, "n"]
    hands: Int[np.ndarray, "n"]  # Which of its devices gets each example, ascending.
    devices: int
    rooms: tuple[int, ...]  # For each picture's patches, on one device.


class Sent(NamedTuple):
    """The patches of one picture."""

    values: UInt8[np.ndarray, "devices room pixels"] | None  # None if the devices hold them.
    starts: Int[np.ndarray, "n"]  # Of each example, on its device.
    counts: Int[np.ndarray, "n"]


def read_joined(
    split: "StoredSplit | HeldSplit", pictures: Mapping[int, Picture], shares: Sequence[Share]
) -> Iterator[tuple[list[Example], dict[str, Sent]]]:
    """Yields each share's examples, with empty images, and their patches."""
    sides = {x.name: x.rule.patch for x in pictures.values()}
    counts = [patch_counts(pictures, split.index, x.positions, x.cases).T for x in shares]
    if isinstance(split, HeldSplit):
        for x, own in zip(shares, counts, strict=True):
            starts = (split.starts[name][x.positions] for name in sides)
            sent = dict(zip(sides, map(Sent, itertools.repeat(None), starts, own), strict=True))
            yield list(split.read(zip(x.positions.tolist(), x.cases.tolist(), strict=True))), sent
        return
    requests, planned = [], []
    for x, own in zip(shares, counts, strict=True):
        before, rooms = own.cumsum(-1) - own, np.maximum(x.rooms, 1)[:, None]
        on_device = before - before[:, np.searchsorted(x.hands, x.hands)]
        begins = x.hands * rooms + on_device
        gaps = np.hstack([begins, x.devices * rooms]) - np.hstack([0 * rooms, begins + own])
        requests.append(Request(x.positions, x.cases, dict(zip(sides, gaps, strict=True))))
        planned.append((x.devices, on_device, own))
    read = split.read_joined(requests, sides)
    for (devices, *where), (examples, patches) in zip(planned, read, strict=True):
        values = (x.reshape(devices, -1, x.shape[-1]) for x in patches.values())
        yield examples, dict(zip(sides, map(Sent, values, *where), strict=True))


@dataclasses.dataclass(frozen=True)
class HeldSplit:
    """Stands in for a split whose patches are on the devices. Its examples have empty images."""

    index: Index
    modalities: tuple[str, ...]
    examples: Sequence[Example]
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
