"""Writes examples as a TFDS dataset. One builder serves every source, without TensorFlow."""

import contextlib
import io
import itertools
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from data_pipelines import notices, parallel
from data_pipelines.dataset import BARE, Task
from data_pipelines.store import serialization, stored
from data_pipelines.store.stored import Forms, RecordLocation
from data_pipelines.store.tally import LabelledExample

with notices.quiet_import():
    import tensorflow_datasets as tfds

SHARD_BYTES = 2**28
_CRC_MASK_DELTA = 0xA282EAD8  # From the definition of the TFRecord format.

Splits = Mapping[str, Iterator[LabelledExample]]


class _LocalInfo(tfds.core.DatasetInfo):
    """Describes a dataset that is in no public catalogue."""

    def initialize_from_bucket(self) -> None:
        """Does nothing. TFDS would look for it in its bucket, and leave a temporary folder."""


class Mmprompt(tfds.core.GeneratorBasedBuilder):
    """Tokenized text, resized images and features, of which any example may lack some."""

    VERSION = tfds.core.Version(f"{stored.FORMAT_VERSION}.0.0")

    def __init__(self, task: Task, forms: Forms, splits: Splits, data_dir: epath.Path) -> None:
        self._task = task
        self._forms = forms
        self._splits = splits
        self.locations: dict[str, list[RecordLocation]] = {}  # By split, once it is written.
        super().__init__(data_dir=data_dir, file_format="tfrecord")

    def _info(self) -> tfds.core.DatasetInfo:
        """Declares the fields of a record."""

        def blob(doc: str) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=(), dtype=np.str_, doc=doc)

        features = {
            "id": tfds.features.Text(),
            "labels": tfds.features.Sequence(tfds.features.ClassLabel(names=self._task.classes)),
            "value": tfds.features.Scalar(dtype=np.float32, doc="A regression's label, or NaN."),
            "features": blob("Arrays by modality, as safetensors."),
        }
        for name, form in self._forms.items():
            field = serialization.input_field(name)
            integers = tfds.features.Tensor(shape=(None,), dtype=np.int32)
            if form == "pixels":
                features[field] = blob("For data_pipelines.store.records.unpack_image.")
                features[serialization.size_field(name)] = integers
            else:
                features[field] = integers
                if name != BARE:
                    features[serialization.text_field(name)] = tfds.features.Text()
        return _LocalInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[bytes]]:
        return {name: self._generate_examples(name) for name in self._splits}

    def _generate_examples(self, split: str) -> Iterator[bytes]:
        """Returns a split's serialized records. Images are packed on several threads."""

        def serialize(example: LabelledExample) -> bytes:
            fields = serialization.fields_of(example.arrays, self._forms)
            fields |= {"id": example.id, "labels": example.classes, "value": example.value}
            for name, text in example.texts.items():
                fields[serialization.text_field(name)] = text
            return serialization.serialize(fields)

        if "pixels" not in self._forms.values():
            return map(serialize, self._splits[split])
        return parallel.ordered_map(serialize, self._splits[split], parallel.cores())

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        """Writes every split."""
        # TFDS's own writer imports TensorFlow, holds a whole unshuffled split in memory, and
        # forgets where each record went, which random access has to know.
        splits = self._split_generators(dl_manager).items()
        infos = [self._write_split(name, serialized) for name, serialized in splits]
        self.info.set_splits(tfds.core.SplitDict(infos))

    def _write_split(self, split: str, serialized: Iterator[bytes]) -> tfds.core.SplitInfo:
        """Writes a split in shards of about `SHARD_BYTES`, and notes where each record is."""
        shards = []
        # Each turn takes the first record of a new shard, so no shard is empty.
        for shard, first in enumerate(serialized):
            path = self.data_path / f"{split}-{shard}"
            shards.append(_write_shard(path, shard, itertools.chain([first], serialized)))
        for shard in range(len(shards)):  # The final names include the number of shards.
            name = stored.shard_name(split, shard, len(shards))
            (self.data_path / f"{split}-{shard}").rename(self.data_path / name)
        self.locations[split] = list(itertools.chain.from_iterable(shards))
        return tfds.core.SplitInfo(
            name=split,
            shard_lengths=list(map(len, shards)),
            num_bytes=sum(location.length for location in self.locations[split]),
        )


def _write_shard(path: epath.Path, shard: int, serialized: Iterator[bytes]) -> list[RecordLocation]:
    """Writes records to one file until it is full, and returns where each of them is."""
    locations = []
    offset = 0
    with path.open("wb") as file:
        for record in serialized:
            length = struct.pack("<Q", len(record))
            file.writelines([length, _masked_crc(length), record, _masked_crc(record)])
            offset += stored.TFRECORD_HEADER
            locations.append(RecordLocation(shard, offset, len(record), zlib.crc32(record)))
            offset += len(record) + stored.TFRECORD_FOOTER
            if offset >= SHARD_BYTES:
                break
    return locations


def _masked_crc(content: bytes) -> bytes:
    """Returns the checksum that follows a record's length, and its content, in a TFRecord file."""
    crc = google_crc32c.value(content)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + _CRC_MASK_DELTA) % 2**32)


def write(
    task: Task, forms: Forms, splits: Splits, folder: epath.Path
) -> tuple[epath.Path, dict[str, list[RecordLocation]]]:
    """Builds the dataset under a local folder.

    Returns:
        The dataset's own folder, and for each split the location of each record.
    """
    builder = Mmprompt(task, forms, splits, folder)
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS announces a download.
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return builder.data_path, builder.locations
