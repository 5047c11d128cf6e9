import itertools
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines import input_pipeline, missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT, Row
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table
from data_pipelines.sources.rows import SPLITS, OpenedSource
from data_pipelines.store import builder, prepare, records, serialization, stored
from tests.data_pipelines import samples
from tests.data_pipelines.samples import noise, plain

PREPROCESSOR = samples.preprocessor(rule=("vilt", 21, 7))
MODALITIES = (*IMAGE_TEXT, "audio")
ROWS = [
    Row(
        str(n),
        {
            "text": "a farm " * (n % 4),
            "image": samples.encoded(noise(n, 10 + n, 25)) if n % 5 else None,
            "audio": noise(n)[0].astype(np.float32) if n % 3 or n % 4 == 0 else None,
        },
        ("ab"[n % 2],),
    )
    for n in range(30)
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("cache"))
    source = OpenedSource({s: s for s in SPLITS}, lambda _: ROWS, [], features=("audio",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "source", lambda *_: source)
        patch.setattr(builder, "SHARD_BYTES", 10_000)
        return prepare.prepare(DataSettings(path=folder, cache_dir=folder), PREPROCESSOR)


def requests(seed, count):
    rng = np.random.default_rng(seed)
    return list(zip(rng.integers(0, len(ROWS), count), rng.integers(0, 7, count), strict=True))


def test_two_interleaved_readers_match_those_in_memory(dataset):
    encode = PREPROCESSOR.with_features({"audio": None}, frames=10).encode
    memory = MemorySplit.of([encode(row).example for row in ROWS], MODALITIES)
    split = dataset.splits["train"]
    for column in ("ids", "cases", "sizes"):
        np.testing.assert_equal(getattr(split.index, column), getattr(memory.index, column))
    streams = [x.read(requests(seed, 150)) for seed in (0, 1) for x in (split, memory)]
    for first, first_memory, second, second_memory in zip(*streams, strict=True):
        assert (plain(first), plain(second)) == (plain(first_memory), plain(second_memory))
    assert list(split.read([])) == []


def test_single_examples_equal_those_of_tf_data(dataset):
    split = dataset.splits["train"]
    positions, cases = np.array(requests(2, 150)).T
    (group,) = split.read_groups([stored.GroupRequest(positions, cases, 0 * cases)], {})
    for single, expected in zip(split.read(requests(2, 150)), group.examples, strict=True):
        assert list(single) == list(expected)
        for name, array in single.items():
            np.testing.assert_array_equal(array, expected[name], strict=True)


def test_shards_are_what_tfds_and_tensorflow_would_write(dataset, tmp_path):
    features = tfds.builder_from_directory(dataset.folder).info.features
    split = dataset.splits["train"]
    with tf.io.TFRecordWriter(str(tmp_path / "expected")) as writer:
        for position, example in enumerate(samples.examples_of(split)):
            row = ROWS[position]
            fields = serialization.fields_of(example, dataset.forms)
            text = row.inputs["text"] if "text" in example else ""
            fields |= {"id": row.id, "labels": list(row.labels), "value": np.nan, "text": text}
            record = tf.train.Example.FromString(features.serialize_example(fields))
            writer.write(record.SerializeToString(deterministic=True))
    shards = sorted(dataset.folder.glob("*-train.tfrecord*"))
    assert b"".join(shard.read_bytes() for shard in shards) == (tmp_path / "expected").read_bytes()


def test_preparing_and_reading_single_examples_need_no_tensorflow(tmp_path):
    code = """
import sys
from data_pipelines.settings import DataSettings
from data_pipelines.store import prepare
from tests.data_pipelines import samples
settings = DataSettings(path=sys.argv[1], cache_dir=sys.argv[1] + "/cache", max_unknown_share=1)
split = prepare.prepare(settings, samples.PREPROCESSOR).splits["train"]
print(split.text(1), samples.examples_of(split)[1]["image"].sum(), "tensorflow" in sys.modules)
"""
    samples.pet_tables(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True, timeout=300)
    assert output == f"a farm 1 {noise(1).sum()} False\n"


def test_endless_requests_are_drawn_a_bounded_way_ahead(dataset):
    drawn = itertools.count()
    reader = dataset.splits["val"].read((number % len(ROWS), 0) for number in drawn)
    assert len(list(itertools.islice(reader, 10))) == 10
    reader.close()
    assert next(drawn) < 600


def test_the_pipeline_masks_arrays_of_any_name_and_type():
    arrays = {
        "dtype": np.arange(6, dtype=np.float16).reshape(3, 2),
        'a "b" (é)+': np.array([True, False]),
        "type": np.arange(4, dtype=np.int16),
        "clip": noise(0, 6, 5).reshape(2, 3, 5, 3),
    }
    names = tuple(arrays)
    decoder = records.Decoder(names, (*((name, "array") for name in names[:3]), ("clip", "pixels")))
    pairs = list(itertools.product(range(15), repeat=2))  # What is absent, and what is hidden.

    def serialized(absent):
        example = missing.hide(arrays, absent, names)
        return serialization.serialize(serialization.fields_of(example, {"clip": "pixels"}))

    source = input_pipeline.MemorySource([serialized(absent) for absent, _ in pairs])
    groups = input_pipeline.Groups(
        bounds=np.array([0, 1, 1, 100, len(pairs)]),
        cases=np.array(pairs)[:, 1],
        devices=np.zeros(len(pairs), int),
        device_counts=np.ones(4, int),
        capacities=np.zeros((4, len(names)), int),
    )
    read = [x for examples, _ in input_pipeline.read(decoder, source, groups) for x in examples]
    for (absent, hidden), example in zip(pairs, read, strict=True):
        assert list(example) == [
            x for bit, x in enumerate(names) if not (absent | hidden) >> bit & 1
        ]
        shown = missing.hide(dict(decoder.forms), hidden, names)
        without_tensorflow = serialization.example_of(serialized(absent), shown)
        assert list(without_tensorflow) == list(example)
        for name, array in example.items():
            np.testing.assert_array_equal(array, arrays[name], strict=True)
            np.testing.assert_array_equal(without_tensorflow[name], arrays[name], strict=True)


def test_tfds_reads_the_folder(dataset):
    opened = tfds.builder_from_directory(dataset.folder)
    assert opened.info.splits["test"].num_shards > 2
    assert opened.info.features["labels"].names == ["a", "b"]
    rows = list(opened.as_dataset(split="test"))
    assert [row["id"].numpy().decode() for row in rows] == [row.id for row in ROWS]
    pixels = records.unpack_image(rows[1]["image"], rows[1]["image_size"])
    np.testing.assert_array_equal(pixels, PREPROCESSOR.encode(ROWS[1]).example["image"])


@given(st.integers(1, 40), st.integers(1, 9))
def test_packing_loses_nothing(height, width):
    image = noise(height, height, width)
    packed = serialization.pack_pixels(image)
    np.testing.assert_array_equal(records.unpack_image(packed, [height, width]), image)
    np.testing.assert_array_equal(serialization.unpack_pixels(packed, [height, width]), image)


@pytest.mark.long
def test_a_process_exits_with_readers_still_open(dataset):
    code = """
import itertools, sys
from etils import epath
from data_pipelines.store import stored
split = stored.open_dataset(epath.Path(sys.argv[1])).splits["train"]
readers = [split.read(itertools.repeat((1, 0))) for _ in range(2)]
print(*(len(next(reader)["text"]) for reader in readers))
"""
    command = [sys.executable, "-c", code, dataset.folder]
    assert subprocess.check_output(command, text=True, timeout=300) == "4 4\n"
