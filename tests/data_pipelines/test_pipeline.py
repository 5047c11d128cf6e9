import itertools
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT, Example
from data_pipelines.modalities.images import ImageRule
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table
from data_pipelines.sources.rows import SPLITS, Part, Row, Source
from data_pipelines.store import builder, pipeline, prepare, records
from tests.data_pipelines import samples
from tests.data_pipelines.samples import noise, plain

PREPROCESSOR = Preprocessor(samples.TOKENIZER, 16, ImageRule("vilt", 21, 7))
MODALITIES = (*IMAGE_TEXT, "audio")
ROWS = [
    Row(
        where=f"row {n}",
        id=str(n),
        text="a farm " * (n % 4),
        image=samples.encoded(noise(n, 10 + n, 25)) if n % 5 else None,
        labels=("ab"[n % 2],),
        features={"audio": noise(n)[0].astype(np.float32)} if n % 3 or n % 4 == 0 else {},
    )
    for n in range(30)
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("cache"))
    source = Source({s: Part(s, lambda: iter(ROWS)) for s in SPLITS}, [], modalities=MODALITIES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "source", lambda _: source)
        patch.setattr(builder, "SHARD_BYTES", 10_000)
        return prepare.prepare(DataSettings(path=folder, cache_dir=folder), PREPROCESSOR)


def requests(seed, count):
    rng = np.random.default_rng(seed)
    return list(zip(rng.integers(0, len(ROWS), count), rng.integers(0, 7, count), strict=True))


def test_two_interleaved_readers_match_the_plain_twin(dataset):
    encoded = [PREPROCESSOR.encode(row.text, row.image) for row in ROWS]
    examples = [
        Example(x.tokens, x.image, row.features) for x, row in zip(encoded, ROWS, strict=True)
    ]
    twin, split = MemorySplit.of(examples, MODALITIES), dataset.splits["train"]
    for column in ("ids", "cases", "text_lengths", "image_sizes"):
        np.testing.assert_array_equal(getattr(split.index, column), getattr(twin.index, column))
    streams = [x.read(requests(seed, 150)) for seed in (0, 1) for x in (split, twin)]
    for first, first_twin, second, second_twin in zip(*streams, strict=True):
        assert (plain(first), plain(second)) == (plain(first_twin), plain(second_twin))
    assert list(split.read([])) == []


def test_endless_requests_are_drawn_a_bounded_way_ahead(dataset):
    drawn = itertools.count()
    reader = dataset.splits["val"].read((number % len(ROWS), 0) for number in drawn)
    assert len(list(itertools.islice(reader, 10))) == 10
    reader.close()
    assert next(drawn) < 600


def test_a_hidden_image_is_never_decoded(dataset):
    record = tf.train.Example.FromString(dataset.splits["train"].record(1))
    record.features.feature["image"].bytes_list.value[0] = b"junk"

    def read(case):
        return list(
            pipeline.read(lambda _: record.SerializeToString(), [(0, case)], MODALITIES, True)
        )

    assert list(plain(read(2)[0])) == ["text", "audio"]
    with pytest.raises(tf.errors.OpError):
        read(0)


def test_tfds_reads_the_folder(dataset):
    opened = tfds.builder_from_directory(dataset.folder)
    assert opened.info.splits["test"].num_shards > 2
    assert opened.info.features["labels"].names == ["a", "b"]
    rows = list(opened.as_dataset(split="test"))
    assert [row["id"].numpy().decode() for row in rows] == [row.id for row in ROWS]
    pixels = records.unpack_image(rows[1]["image"], rows[1]["image_size"])
    np.testing.assert_array_equal(pixels, PREPROCESSOR.pixels(ROWS[1].image))


@given(st.integers(1, 40), st.integers(1, 9))
def test_packing_loses_nothing(height, width):
    image = noise(height, height, width)
    np.testing.assert_array_equal(
        records.unpack_image(records.pack_image(image), [height, width]), image
    )


def test_a_process_exits_with_readers_still_open(dataset):
    code = """
import itertools, sys
from etils import epath
from data_pipelines.store import stored
split = stored.open_dataset(epath.Path(sys.argv[1])).splits["train"]
readers = [split.read(itertools.repeat((1, 0))) for _ in range(2)]
print(*(len(next(reader).tokens) for reader in readers))
"""
    command = [sys.executable, "-c", code, dataset.folder]
    assert subprocess.check_output(command, text=True, timeout=300) == "4 4\n"
