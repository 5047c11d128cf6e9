"""The TFDS builder, which serves every source. Imports TensorFlow."""

import contextlib
import io
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from etils import epath

from data_pipelines import parallel
from data_pipelines.dataset import BARE, Task
from data_pipelines.store import records
from data_pipelines.store.stored import (
    FORMAT_VERSION,
    Forms,
    Located,
    field,
    shard_name,
    text_field,
)
from data_pipelines.store.tally import Ready

SHARD_BYTES = 2**28

Splits = Mapping[str, Iterator[Ready]]


class Mmprompt(tfds.core.GeneratorBasedBuilder):
    """Tokenized text, resized images and features, of which any example may lack some."""

    VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")

    def __init__(self, task: Task, forms: Forms, splits: Splits, data_dir: epath.Path) -> None:
        self._task, self._forms, self._splits = task, forms, splits
        self.located: dict[str, list[Located]] = {}
        super().__init__(data_dir=data_dir, file_format="tfrecord")

    def _info(self) -> tfds.core.DatasetInfo:
        def blob(doc: str) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=(), dtype=np.str_, doc=doc)

        features = {
            "id": tfds.features.Text(),
            "labels": tfds.features.Sequence(tfds.features.ClassLabel(names=self._task.classes)),
            "value": tfds.features.Scalar(dtype=np.float32, doc="A regression's label, or NaN."),
            "features": blob("Arrays by modality, as safetensors."),
        }
        for name, form in self._forms:
            numbers = tfds.features.Tensor(shape=(None,), dtype=np.int32)
            if form == "pixels":
                features[field(name)] = blob("For data_pipelines.store.records.unpack_image.")
                features[f"{field(name)}_size"] = numbers
            else:
                features[field(name)] = numbers
                features |= {} if name == BARE else {text_field(name): tfds.features.Text()}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator[tuple[int, dict[str, Any]]]]:
        return {name: self._generate_examples(name) for name in self._splits}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        def fields(ready: Ready) -> dict[str, Any]:
            return ready[1] | records.fields_of(ready[0], self._forms)

        return enumerate(parallel.ordered_map(fields, self._splits[split], parallel.cores()))

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        # TFDS's own writer holds a whole unshuffled split in memory, and forgets where each
        # record went, which random access has to know.
        splits = self._split_generators(dl_manager).items()
        infos = [self._write_split(name, examples) for name, examples in splits]
        self.info.set_splits(tfds.core.SplitDict(infos))

    def _write_split(
        self, split: str, examples: Iterator[tuple[int, dict[str, Any]]]
    ) -> tfds.core.SplitInfo:
        serialized = (self.info.features.serialize_example(fields) for _, fields in examples)
        located = self.located[split] = []
        lengths = []
        for shard, first in enumerate(serialized):
            offset, before = 0, len(located)
            with tf.io.TFRecordWriter(os.fspath(self.data_path / f"{split}-{shard}")) as writer:
                for record in itertools.chain([first], serialized):
                    writer.write(record)
                    offset += records.TFRECORD_HEADER
                    located.append(Located(shard, offset, len(record), zlib.crc32(record)))
                    offset += len(record) + records.TFRECORD_FOOTER
                    if offset >= SHARD_BYTES:
                        break
            lengths.append(len(located) - before)
        for shard in range(len(lengths)):
            name = shard_name(split, shard, len(lengths))
            (self.data_path / f"{split}-{shard}").rename(self.data_path / name)
        size = sum(record.length for record in located)
        return tfds.core.SplitInfo(name=split, shard_lengths=lengths, num_bytes=size)


def write(
    task: Task, forms: Forms, splits: Splits, folder: epath.Path
) -> tuple[epath.Path, dict[str, list[Located]]]:
    """Builds the dataset under a local folder. Returns where it is, and where each record is."""
    records.hide_accelerators()
    builder = Mmprompt(task, forms, splits, folder)
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # TFDS announces a download.
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(try_download_gcs=False)
            )
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
    return builder.data_path, builder.located
