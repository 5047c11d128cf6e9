"""Saves and opens a prepared dataset's folder: TFDS's files, each split's index, and a manifest.

TensorFlow is imported only once micro-batches are read, with `StoredSplit.read_groups`. Data whose
inputs are all tables has no records: each input is one small array, which is read whole.
"""

import contextlib
import dataclasses
import importlib
import io
import itertools
import json
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import Int, UInt8

from data_pipelines import missing, parallel
from data_pipelines.dataset import (
    BARE,
    ContentKeys,
    Dataset,
    Example,
    FeatureSpec,
    Index,
    Split,
    Task,
)
from data_pipelines.errors import UserError
from data_pipelines.formats import files

FORMAT_VERSION = 2  # Raise it when the same files and settings would be stored differently.
TABLES_FORMAT_VERSION = 3  # Of data that is stored by `save_tables`, and not as records.
NAMING_VERSION = 1  # Of folders and receipts. It stays for as long as older folders can be read.
MANIFEST = "manifest.json"
TFRECORD_HEADER, TFRECORD_FOOTER = 12, 4  # The bytes before and after each record.

# Maps each input that a record stores in a separate field to its form: "tokens" or "pixels".
Forms = Mapping[str, str]
_FORMS_OF_FORMAT_1 = {"text": "tokens", BARE: "tokens", "image": "pixels"}

# Examples that are read one by one from a disk are decoded on so many threads, so many at a time.
_MAX_DECODING_THREADS, _EXAMPLES_FOR_A_THREAD = 4, 16
_BUCKET_PIPELINE_EXAMPLES = 256  # From a bucket, small groups share a pipeline to repay its start.


class GroupRequest(NamedTuple):
    """Asks for some examples together, such as one host's part of a micro-batch."""

    positions: Int[np.ndarray, "n"]
    cases: Int[np.ndarray, "n"]
    devices: Int[np.ndarray, "n"]  # Which of the host's devices gets each example, ascending.
    device_count: int = 1
    capacities: Mapping[str, int] = {}  # By image input, the most patches on one device.


class Group(NamedTuple):
    """Answers a `GroupRequest`. Images whose patches are joined are empty in the examples."""

    examples: list[Example]
    patches: Mapping[str, UInt8[np.ndarray, "devices*capacity pixels"]]


class RecordLocation(NamedTuple):
    """Says where a record's bytes are among its split's TFRecord files."""

    shard: int
    offset: int
    length: int
    checksum: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredDataset(Dataset):
    """Describes a prepared dataset, whose examples are read from its folder on demand."""

    folder: epath.Path  # For `tfds.builder_from_directory`, unless the inputs are all tables.
    forms: Forms
    overlaps: Sequence[str]  # Content and ids that are in more than one split.
    bad_rows: Sequence[str]  # Those that a lenient policy let pass.

    @property
    def texts(self) -> list[str]:
        """The names of the modalities that are texts."""
        return [name for name in self.modalities if self.forms.get(name) == "tokens"]

    def content_keys(self, split: str) -> ContentKeys:
        """Returns the keys that find duplicates: as stored, or else by reading every example."""
        try:
            return safetensors.numpy.load((self.folder / f"keys-{split}.safetensors").read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):
            return super().content_keys(split)


class StoredSplit:
    """Reads the examples of one prepared split, in any order: singly, or through tf.data."""

    def __init__(self, folder: epath.Path, name: str, modalities: Sequence[str], forms: Forms):
        """Reads the index of the split `name` in a prepared folder, but none of its records."""
        arrays = _load_arrays(folder / f"index-{name}.npz")
        self.index = Index.from_arrays(arrays)
        self._folder = folder
        self._modalities = tuple(modalities)
        self._forms = dict.fromkeys([*modalities, *self.index.sizes], "array") | dict(forms)
        self._locations = arrays["located"]  # One `RecordLocation` in each row.
        count = int(self._locations[:, 0].max()) + 1
        self._shards = [str(folder / shard_name(name, shard, count)) for shard in range(count)]

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields, in order, each (position, case) without the modalities that the case hides.

        This is for a single pass, such as through a frozen encoder, and needs no TensorFlow. The
        requests are consumed a bounded way ahead, so they may be endless.
        """
        from data_pipelines.store import serialization

        def decode(some_requests: list[tuple[int, int]]) -> list[Example]:
            examples = []
            for position, case in some_requests:
                hidden = missing.absent_in(case, self._modalities)
                shown = {name: form for name, form in self._forms.items() if name not in hidden}
                examples.append(serialization.example_of(self.record(position), shown))
            return examples

        if files.is_local(self._folder):
            threads = min(parallel.cores(), _MAX_DECODING_THREADS)
            batches = parallel.batched(requests, _EXAMPLES_FOR_A_THREAD)
        else:
            threads = parallel.NETWORK_THREADS
            batches = parallel.batched(requests, 1)
        for examples in parallel.ordered_map(decode, batches, threads):
            yield from examples

    def read_groups(
        self, requests: Sequence[GroupRequest], patch_sides: Mapping[str, int]
    ) -> Iterator[Group]:
        """Yields each group of examples, masked by their cases in the tf.data pipeline.

        Args:
            requests: The groups to read.
            patch_sides: The image inputs whose patches are to be joined, with the side of a patch.
        """
        if not any(len(request.positions) for request in requests):
            # This is a blank batch to compile with, which gives TensorFlow time to load.
            module = f"{__package__}.records"
            threading.Thread(target=importlib.import_module, args=[module]).start()
            yield from (_blank_group(request, patch_sides) for request in requests)
        elif files.is_local(self._folder):
            yield from self._run_pipeline(requests, patch_sides)
        else:

            def read_some(some_requests: list[GroupRequest]) -> list[Group]:
                return list(self._run_pipeline(some_requests, patch_sides))

            largest = max(len(request.positions) for request in requests)
            groups_at_once = 1 if patch_sides else max(_BUCKET_PIPELINE_EXAMPLES // largest, 1)
            batches = parallel.batched(requests, groups_at_once)
            # With two threads, some groups are fetched from the bucket while others are decoded.
            yield from itertools.chain.from_iterable(parallel.ordered_map(read_some, batches, 2))

    def _run_pipeline(
        self, requests: Sequence[GroupRequest], patch_sides: Mapping[str, int]
    ) -> Iterator[Group]:
        """Starts one tf.data pipeline for some groups, and yields them."""
        from data_pipelines import input_pipeline
        from data_pipelines.store import records

        positions = np.concatenate([request.positions for request in requests])
        source: input_pipeline.Source
        if files.is_local(self._folder):
            shards, offsets = self._locations[positions, :2].T
            source = input_pipeline.FileSource(self._shards, shards, offsets - TFRECORD_HEADER)
        else:
            fetched = parallel.ordered_map(self.record, positions, parallel.NETWORK_THREADS)
            source = input_pipeline.MemorySource(list(fetched))
        forms, sides = tuple(self._forms.items()), tuple(patch_sides.items())
        decoder = records.Decoder(self._modalities, forms, sides)
        capacities = [
            [request.capacities.get(name, 0) for name in decoder.inputs] for request in requests
        ]
        groups = input_pipeline.Groups(
            bounds=np.cumsum([0, *(len(request.positions) for request in requests)]),
            cases=np.concatenate([request.cases for request in requests]),
            devices=np.concatenate([request.devices for request in requests]),
            device_counts=np.array([request.device_count for request in requests]),
            capacities=np.array(capacities),
        )
        try:
            for examples, joined in input_pipeline.read(decoder, source, groups):
                yield Group(examples, {name: joined[name] for name in patch_sides})
        except input_pipeline.READ_ERRORS:
            raise _damaged(self._folder) from None

    def text(self, position: int, modality: str = "text") -> str:
        """Returns a text as it was written, and "" for any other input."""
        from data_pipelines.store import serialization

        return serialization.text_of(self.record(position), modality)

    def record(self, position: int) -> bytes:
        """Returns an example's serialized record, once its checksum is verified."""
        shard, offset, length, checksum = self._locations[position].tolist()
        with contextlib.suppress(FileNotFoundError):
            record = files.read_range(self._shards[shard], offset, length)
            if zlib.crc32(record) == checksum:
                return record
        raise _damaged(self._folder)


class TableSplit:
    """Holds a prepared split whose inputs are all tables, as one array for each input."""

    def __init__(self, folder: epath.Path, name: str, modalities: tuple[str, ...]):
        """Reads what `save_tables` and `save_split` have written for the split `name`."""
        self.index = Index.from_arrays(_load_arrays(folder / f"index-{name}.npz"))
        self._modalities = modalities
        self._examples: list[dict[str, np.ndarray]] = [{} for _ in range(len(self.index))]
        tables = _load_arrays(folder / f"tables-{name}.npz").values()
        for bit, (modality, table) in enumerate(zip(modalities, tables, strict=True)):
            positions = np.flatnonzero(self.index.cases >> bit & 1 == 0)
            for position, array in zip(positions, table, strict=True):
                self._examples[position][modality] = array

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields, in order, each (position, case) without the modalities that the case hides."""
        for position, case in requests:
            yield missing.hide(self._examples[position], case, self._modalities)

    def text(self, position: int, modality: str = "text") -> str:
        """Returns "", since a table is no text."""
        return ""


def _blank_group(request: GroupRequest, patch_sides: Mapping[str, int]) -> Group:
    """Returns what the pipeline would for a request without examples."""
    patches = {
        name: np.zeros((request.device_count * request.capacities[name], 3 * side**2), np.uint8)
        for name, side in patch_sides.items()
    }
    return Group([], patches)


def shard_name(split: str, shard: int, count: int) -> str:
    """Returns the name that TFDS expects for one of a split's `count` TFRecord files."""
    return f"mmprompt-{split}.tfrecord-{shard:05}-of-{count:05}"


def save_tables(
    folder: epath.Path, split: str, modalities: Sequence[str], examples: Iterable[Example]
) -> None:
    """Writes examples of table inputs: for each input, the arrays of the rows that have it."""
    arrays: dict[str, list[np.ndarray]] = {name: [] for name in modalities}
    for example in examples:
        for name, array in example.items():
            arrays[name].append(array)
    np.savez(folder / f"tables-{split}.npz", *map(np.array, arrays.values()))


def _load_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file, in the order in which they were written."""
    return dict(np.load(io.BytesIO(path.read_bytes())))


def save_split(
    folder: epath.Path,
    split: str,
    index: Index,
    locations: Sequence[RecordLocation],
    keys: ContentKeys,
) -> None:
    """Writes a split's index, the locations of its records, and the keys that find duplicates."""
    located = np.array(locations, np.int64)
    np.savez_compressed(folder / f"index-{split}.npz", located=located, **index.arrays())
    (folder / f"keys-{split}.safetensors").write_bytes(safetensors.numpy.save(dict(keys)))


def save_manifest(folder: epath.Path, version: int, forms: Forms, **fields: Any) -> None:
    """Writes the manifest: those fields of a `StoredDataset` that its other files do not give."""
    content = {"format_version": version, "forms": list(forms.items()), **fields}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1, default=dataclasses.asdict))


def open_dataset(folder: epath.Path) -> StoredDataset:
    """Opens a prepared dataset of any format, or raises a `UserError` if it is damaged."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version = fields.pop("format_version")
        if version not in (1, FORMAT_VERSION, TABLES_FORMAT_VERSION):
            raise _damaged(folder)
        task = fields["task"]
        modalities = tuple(fields["modalities"])
        forms = dict(fields.get("forms", _FORMS_OF_FORMAT_1))
        splits: dict[str, Split] = {}
        for name in fields["sources"]:
            if version == TABLES_FORMAT_VERSION:
                splits[name] = TableSplit(folder, name, modalities)
            else:
                splits[name] = StoredSplit(folder, name, modalities, forms)
        fields |= {
            "task": Task(**task | {"classes": tuple(task["classes"])}),
            "modalities": modalities,
            "forms": forms,
            "features": tuple(map(FeatureSpec.from_json, fields["features"])),
            "splits": splits,
        }
        return StoredDataset(**fields, folder=folder)
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise _damaged(folder) from None


def _damaged(folder: epath.Path) -> UserError:
    return UserError(f"The prepared data in {folder} is damaged. Delete that folder and run again.")
