"""A prepared dataset's folder: TFDS's files, an index for each split, and a manifest."""

import contextlib
import dataclasses
import importlib
import io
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

from data_pipelines import parallel
from data_pipelines.dataset import BARE, ContentKeys, Dataset, Example, FeatureSpec, Index, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files

FORMAT_VERSION = 2  # Raise it when the same files and settings would be stored differently.
NAMING_VERSION = 1  # Of folders and receipts. It stays for as long as older folders can be read.
MANIFEST = "manifest.json"

# The arrays that have a field of their own in a record, as "tokens" or "pixels".
Forms = tuple[tuple[str, str], ...]
_FIRST_FORMS = (("text", "tokens"), (BARE, "tokens"), ("image", "pixels"))  # All of format 1.


def field(name: str) -> str:
    return {"text": "tokens", BARE: "bare_tokens", "image": "image"}.get(name, f"{name}:input")


def text_field(name: str) -> str:
    return name if name == "text" else f"{name}:text"


class Located(NamedTuple):
    """Where a record's bytes are among its split's TFRecord files."""

    shard: int
    offset: int
    length: int
    checksum: int


class Request(NamedTuple):
    """For the examples of one micro-batch, with each picture's patches laid end to end."""

    positions: Int[np.ndarray, "n"]
    cases: Int[np.ndarray, "n"]
    gaps: Mapping[str, Int[np.ndarray, "n+1"]]  # Blank patches before each, and after the last.


class Joined(NamedTuple):
    examples: list[Example]  # Their images are empty.
    patches: Mapping[str, UInt8[np.ndarray, "patches pixels"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredDataset(Dataset):
    folder: epath.Path  # For `tfds.builder_from_directory`.
    forms: Forms
    overlaps: Sequence[str]  # Content and ids that are in more than one split.
    bad_rows: Sequence[str]  # Those that a lenient policy let pass.

    @property
    def texts(self) -> list[str]:
        return [name for name in self.modalities if (name, "tokens") in self.forms]

    def content_keys(self, split: str) -> ContentKeys:
        try:
            return safetensors.numpy.load((self.folder / f"keys-{split}.safetensors").read_bytes())
        except (FileNotFoundError, safetensors.SafetensorError):  # They only save reading it all.
            return super().content_keys(split)


class StoredSplit:
    def __init__(self, folder: epath.Path, name: str, modalities: Sequence[str], forms: Forms):
        arrays = dict(np.load(io.BytesIO((folder / f"index-{name}.npz").read_bytes())))
        self.index, self._located = Index.from_arrays(arrays), arrays["located"]
        self._folder, self._modalities, self._forms = folder, modalities, forms
        count = int(self._located[:, 0].max()) + 1
        self._shards = [str(folder / shard_name(name, shard, count)) for shard in range(count)]

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        from data_pipelines.store import pipeline

        is_local = files.is_local(self._folder)
        return pipeline.read(self.record, requests, self._modalities, self._forms, is_local)

    def read_joined(
        self, requests: Sequence[Request], sides: Mapping[str, int]
    ) -> Iterator[Joined]:
        """Takes the side of each picture's patches."""
        positions = np.concatenate([x.positions for x in requests])
        if not len(positions):  # As for warming up, during which TensorFlow has time to load.
            threading.Thread(
                target=importlib.import_module, args=[f"{__package__}.joining"]
            ).start()
            for gaps in (x.gaps for x in requests):
                yield Joined(
                    [], {x: np.zeros((gaps[x][0], 3 * sides[x] ** 2), np.uint8) for x in sides}
                )
            return
        from data_pipelines.store import joining

        def from_bucket(request: Request) -> Joined:
            records = parallel.ordered_map(self.record, request.positions, parallel.NETWORK_THREADS)
            (joined,) = joining.read(list(records), [request], sides, self._modalities, self._forms)
            return joined

        if not files.is_local(self._folder):
            yield from parallel.ordered_map(from_bucket, requests, threads=2)
            return
        on_disk = joining.OnDisk(self._shards, *self._located[positions, :2].T)
        try:
            yield from joining.read(on_disk, requests, sides, self._modalities, self._forms)
        except joining.Unreadable:
            raise _damaged(self._folder) from None

    def text(self, position: int, modality: str = "text") -> str:
        from data_pipelines.store import pipeline

        return pipeline.text_of(self.record(position), text_field(modality))

    def record(self, position: int) -> bytes:
        shard, offset, length, checksum = self._located[position].tolist()
        with contextlib.suppress(FileNotFoundError):
            record = files.read_range(self._shards[shard], offset, length)
            if zlib.crc32(record) == checksum:
                return record
        raise _damaged(self._folder)


def shard_name(split: str, shard: int, count: int) -> str:
    return f"mmprompt-{split}.tfrecord-{shard:05}-of-{count:05}"


def save_split(
    folder: epath.Path, split: str, index: Index, located: Sequence[Located], keys: ContentKeys
) -> None:
    places = np.array(located, np.int64)
    np.savez_compressed(folder / f"index-{split}.npz", located=places, **index.arrays())
    (folder / f"keys-{split}.safetensors").write_bytes(safetensors.numpy.save(dict(keys)))


def save_manifest(folder: epath.Path, **content: Any) -> None:
    """Takes the fields of a `StoredDataset` that its other files do not give."""
    content = {"format_version": FORMAT_VERSION, **content}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1, default=dataclasses.asdict))


def open_dataset(folder: epath.Path) -> StoredDataset:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content.pop("format_version") not in (1, FORMAT_VERSION):
            raise _damaged(folder)
        task, modalities = content["task"], tuple(content["modalities"])
        forms = tuple(map(tuple, content.get("forms", _FIRST_FORMS)))
        content |= {
            "task": Task(**task | {"classes": tuple(task["classes"])}),
            "modalities": modalities,
            "forms": forms,
            "features": tuple(map(FeatureSpec.from_json, content["features"])),
            "splits": {x: StoredSplit(folder, x, modalities, forms) for x in content["sources"]},
        }
        return StoredDataset(**content, folder=folder)
    except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise _damaged(folder) from None


def _damaged(folder: epath.Path) -> UserError:
    return UserError(f"The prepared data in {folder} is damaged. Delete that folder and run again.")
