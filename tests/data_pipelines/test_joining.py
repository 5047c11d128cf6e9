"""The ways that send only real patches, against padding the examples in memory."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from etils import epath

from data_pipelines import missing
from data_pipelines.batching import batches, image_patches
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.sampler import Sampler
from data_pipelines.batching.shaping import CostModel, EncoderCost
from data_pipelines.batching.vilt_collator import ViltCollator
from data_pipelines.dataset import IMAGE_TEXT, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.settings import DataSettings
from data_pipelines.sources import table
from data_pipelines.sources.rows import OpenedSource
from data_pipelines.store import builder, prepare, serialization, stored
from tests.data_pipelines import samples
from tests.data_pipelines.samples import noise

PREPROCESSOR = samples.preprocessor(rule=("vilt", 21, 7))
KINDS = PREPROCESSOR.modalities[:2]
LAYOUT = ViltCollator(
    KINDS, (0,), image_rule=KINDS[1].rule, empty_text=(2, 3), absent_image="white"
)
BUDGET = CostModel(
    90, 0, 4, LAYOUT.row_tokens, encoders=(EncoderCost("joint", 0, 0, 0.01),), blocks=2
)
ROWS = [
    Row(
        str(n),
        {
            "text": "a farm " * (n % 4),
            "image": samples.encoded(noise(n, 10 + n, 25)) if n % 5 or n % 4 == 0 else None,
        },
        ("ab"[n % 2],),
    )
    for n in range(30)
]
MEMORY = MemorySplit.of([PREPROCESSOR.encode(row).example for row in ROWS], IMAGE_TEXT)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return prepared(str(tmp_path_factory.mktemp("cache")))


def prepared(folder, rows=ROWS):
    source = OpenedSource({x: x for x in ("train", "val", "test")}, lambda _: rows, [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "source", lambda *_: source)
        patch.setattr(builder, "SHARD_BYTES", 10_000)
        return prepare.prepare(DataSettings(path=folder, cache_dir=folder), PREPROCESSOR)


def planned(split, layout=LAYOUT, budget=BUDGET):
    sampler = Sampler(split.index, IMAGE_TEXT, lambda _: split.index.cases, True, 13, seed=0)
    return list(sampler.micro_batches(range(6), layout, sampler.packer(layout, budget, 1, 1)))


def padded(batch):
    """Does what a device does with joined patches."""
    for name, sent in batch.pop(image_patches.JOINED).items():
        hands = np.split(sent["indices"], len(sent["values"]))
        with_blank = np.pad(sent["values"], [(0, 0), (0, 1), (0, 0)])
        batch["inputs"][name]["patches"] = np.concatenate(
            [
                own[places.clip(max=len(own) - 1)]
                for own, places in zip(with_blank, hands, strict=True)
            ]
        )
    return batch


def outline(batch):
    return jax.tree.map(lambda x: (x.shape, x.dtype) if isinstance(x, np.ndarray) else x, batch)


@pytest.mark.parametrize("way", ["files", "bucket", "held", "towers"])
@pytest.mark.parametrize("hosts", [1, 2])
def test_joined_batches_equal_padded_ones(dataset, way, hosts, monkeypatch):
    split, layout, budget = dataset.splits["train"], LAYOUT, BUDGET
    if way == "towers":
        layout = Collator(KINDS, (0, 0), skipped=3)
        loads = EncoderCost("text", 1, 0, 0.01), EncoderCost("image", 2, 0, 0.01)
        budget = dataclasses.replace(budget, row_tokens=layout.row_tokens, encoders=loads)
    if way == "bucket":
        monkeypatch.setattr(files, "is_local", lambda path: isinstance(path, str))
    memory = dataclasses.replace(MEMORY, index=split.index)
    source = split
    if way == "held":
        source = image_patches.PreloadedSplit.of(
            split, layout, lambda x: np.stack([x] * (4 // hosts))
        )
    plain = batches.Loader(memory, layout, 4, lambda n: np.arange(n)[n - n // hosts :], dict)
    cases = set()
    for micro, batch in dataclasses.replace(plain, split=source).each(
        planned(split, layout, budget)
    ):
        one_by_one = dataclasses.replace(micro, shape=micro.shape._replace(patches=()))
        expected = plain.one(one_by_one)
        if hosts == 1:
            blank = batches.blank_batch(
                micro.shape, layout, split.index, 4, training=True, preloaded=way == "held"
            )
            assert outline(blank) == outline(batch)
        np.testing.assert_equal(padded(batch), expected)
        assert jax.tree.map(np.result_type, batch["inputs"]["image"]) == jax.tree.map(
            np.result_type, expected["inputs"]["image"]
        )
        cases.update(micro.cases.tolist())
    assert cases == {0, 1, 2}


def test_a_hidden_image_is_never_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "pack_pixels", lambda pixels: b"junk")
    with_text = [row for row in ROWS if row.inputs["text"]]
    split = prepared(str(tmp_path), with_text).splits["train"]

    def load(rate):
        def masks(seed):
            rule = {"missing_type": "image", "rate": rate, "seed": seed, "split": "train"}
            return missing.draw_cases(split.index, IMAGE_TEXT, **rule)

        sampler = Sampler(split.index, IMAGE_TEXT, masks, False, 30, seed=0)
        steps = sampler.micro_batches(range(1), LAYOUT, sampler.packer(LAYOUT, BUDGET, 1, 1))
        return [x for _, x in batches.Loader(split, LAYOUT, 4, np.arange, dict).each(steps)]

    assert sum(np.count_nonzero(batch["weight"]) for batch in load(rate=1)) == len(with_text)
    with pytest.raises(UserError, match="is damaged"):
        load(rate=0.9)


@pytest.mark.parametrize("harm", ["flipped", "cut short", "gone"])
def test_damaged_files_are_named(dataset, harm, tmp_path):
    folder = shutil.copytree(dataset.folder, tmp_path / "copy")
    shard = sorted(folder.glob("*train.tfrecord*"))[1]
    content = shard.read_bytes()
    shard.write_bytes(content[:500] + (content[500:][::-1] if harm == "flipped" else b""))
    if harm == "gone":
        shard.unlink()
    split = stored.open_dataset(epath.Path(folder)).splits["train"]
    with pytest.raises(UserError, match=f"{folder} is damaged"):
        list(batches.Loader(split, LAYOUT, 4, np.arange, dict).each(planned(split)))
