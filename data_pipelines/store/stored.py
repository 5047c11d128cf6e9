"""A prepared dataset's folder: TFDS's files, an index for each split, and a manifest."""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath
from jaxtyping import Int

from data_pipelines.dataset import ContentKeys, Dataset, Example, FeatureSpec, Index, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files

FORMAT_VERSION = 1  # Raise it when the same files and settings would be stored differently.
MANIFEST = "manifest.json"


class Located(NamedTuple):
    """Where a record's bytes are among its split's TFRecord files."""

    shard: int
    offset: int
    length: int
    checksum: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    task: Task
    modalities: Sequence[str]
    fingerprint: str
    sources: Mapping[str, str]
    cut_texts: Mapping[str, int]
    notes: Sequence[str]  # What was chosen for the user.
    overlaps: Sequence[str]  # Content and ids that are in more than one split.
    bad_rows: Sequence[str]  # Those that a lenient policy let pass.
    features: tuple[FeatureSpec, ...] = ()
    drawn: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class StoredDataset(Dataset):
    folder: epath.Path  # For `tfds.builder_from_directory`.
    manifest: Manifest

    def content_keys(self, split: str) -> ContentKeys:
        try:
            return safetensors.numpy.load((self.folder / _keys_name(split)).read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):  # They only save reading it all.
            return super().content_keys(split)


class StoredSplit:
    def __init__(
        self,
        folder: epath.Path,
        name: str,
        modalities: Sequence[str],
        index: Index,
        located: Int[np.ndarray, "N 4"],
    ) -> None:
        self.index = index
        self._folder, self._modalities, self._located = folder, modalities, located
        count = int(located[:, 0].max()) + 1
        self._shards = [str(folder / shard_name(name, shard, count)) for shard in range(count)]

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        from data_pipelines.store import pipeline

        return pipeline.read(self.record, requests, self._modalities, files.is_local(self._folder))

    def text(self, position: int) -> str:
        from data_pipelines.store import pipeline

        return pipeline.text_of(self.record(position))

    def record(self, position: int) -> bytes:
        shard, offset, length, checksum = self._located[position].tolist()
        try:
            record = files.read_range(self._shards[shard], offset, length)
        except FileNotFoundError:
            raise _damaged(self._folder) from None
        if zlib.crc32(record) != checksum:
            raise _damaged(self._folder)
        return record


def shard_name(split: str, shard: int, count: int) -> str:
    return f"mmprompt-{split}.tfrecord-{shard:05}-of-{count:05}"


def save_index(folder: epath.Path, split: str, index: Index, located: Sequence[Located]) -> None:
    arrays = {field.name: getattr(index, field.name) for field in dataclasses.fields(index)}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    np.savez_compressed(
        folder / f"index-{split}.npz", located=np.array(located, np.int64), **arrays
    )


def save_keys(folder: epath.Path, split: str, keys: ContentKeys) -> None:
    (folder / _keys_name(split)).write_bytes(safetensors.numpy.save(dict(keys)))


def _keys_name(split: str) -> str:
    return f"keys-{split}.safetensors"


def save_manifest(folder: epath.Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1))


def open_dataset(folder: epath.Path) -> StoredDataset:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content.pop("format_version") != FORMAT_VERSION:
            raise _damaged(folder)
        task = content.pop("task")
        content["features"] = tuple(map(FeatureSpec.from_json, content["features"]))
        manifest = Manifest(Task(**task | {"classes": tuple(task["classes"])}), **content)
        modalities = tuple(manifest.modalities)
        splits = {name: _open_split(folder, name, modalities) for name in manifest.sources}
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise _damaged(folder) from None
    return StoredDataset(
        manifest.task,
        modalities,
        splits,
        manifest.fingerprint,
        manifest.sources,
        folder,
        manifest,
        features=manifest.features,
        drawn=tuple(manifest.drawn),
        cut_texts=manifest.cut_texts,
        notes=tuple(manifest.notes),
    )


def _open_split(folder: epath.Path, name: str, modalities: Sequence[str]) -> StoredSplit:
    arrays = dict(np.load(io.BytesIO((folder / f"index-{name}.npz").read_bytes())))
    located, labels = arrays.pop("located"), arrays.pop("labels", None)
    return StoredSplit(folder, name, modalities, Index(**arrays, labels=labels), located)


def _damaged(folder: epath.Path) -> UserError:
    return UserError(f"The prepared data in {folder} is damaged. Delete that folder and run again.")
