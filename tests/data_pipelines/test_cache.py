import os
import pathlib
import shutil
import signal
from concurrent import futures

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.settings import DataSettings
from data_pipelines.store import builder, stored
from data_pipelines.store.prepare import prepare
from tests.data_pipelines import samples
from tests.data_pipelines.samples import PREPROCESSOR, contents, noise


@pytest.fixture
def builds(monkeypatch):
    calls, write = [], builder.write
    monkeypatch.setattr(builder, "write", lambda *args: calls.append(args) or write(*args))
    return calls


def folders(prepared):
    return sorted(x.name for x in pathlib.Path(prepared.cache_dir).iterdir() if x.is_dir())


def test_preparing_leaves_no_temporary_folder(tmp_path, prepared, monkeypatch):
    samples.pet_tables(tmp_path / "pets")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    prepared(tmp_path / "pets")
    assert not list((tmp_path / "temporary").glob("*tfds"))


def test_unchanged_data_is_not_read_again_and_moved_data_not_built_again(
    tmp_path, prepared, builds, monkeypatch
):
    samples.pet_tables(tmp_path / "here")
    first = prepared(tmp_path / "here")
    with monkeypatch.context() as patch:
        patch.delattr(files, "digest")
        assert prepared(tmp_path / "here").folder == first.folder
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert prepared(tmp_path / "there").fingerprint == first.fingerprint
    assert len(builds) == 1


def test_edits_are_picked_up(tmp_path, prepared):
    rows = samples.pet_tables(tmp_path)["train"]
    first = prepared(tmp_path)
    rows[0]["text"] = "a farm X"
    samples.write_csv(tmp_path / "train.csv", rows)
    second = prepared(tmp_path)
    assert second.splits["train"].text(0) == "a farm X"

    image = tmp_path / "images" / "3.png"
    before = image.stat()
    image.write_bytes(samples.encoded(noise(99)))
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert image.stat().st_size == before.st_size
    third = prepared(tmp_path)
    np.testing.assert_array_equal(samples.examples_of(third.splits["train"])[3]["image"], noise(99))
    assert len({first.fingerprint, second.fingerprint, third.fingerprint}) == 3


def test_other_preprocessing_is_prepared_apart(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    prepared(tmp_path)
    smaller = samples.preprocessor(rule=("square", 8, 4))
    shorter = samples.preprocessor(limit=4)
    assert prepared(tmp_path, smaller).splits["val"].index.sizes["image"].max() == 8
    assert prepared(tmp_path, shorter).splits["val"].index.sizes["text"][:, 0].max() == 4


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space"), UserError)],
)
def test_a_failed_build_leaves_nothing(tmp_path, prepared, monkeypatch, failure, seen):
    def fail(*_, **__):
        raise failure

    samples.pet_tables(tmp_path)
    monkeypatch.setattr(stored, "save_manifest", fail)
    with pytest.raises(seen):
        prepared(tmp_path)
    assert folders(prepared) == []


def test_sigterm_leaves_nothing(tmp_path, prepared, monkeypatch):
    def terminate(*_, **__):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    samples.pet_tables(tmp_path)
    monkeypatch.setattr(stored, "save_manifest", terminate)
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="143"):
            prepared(tmp_path)
    finally:
        after = signal.signal(signal.SIGTERM, before)
    assert (folders(prepared), after) == ([], signal.SIG_DFL)


def test_two_at_once_build_once_and_clear_what_a_killed_one_left(tmp_path, prepared, builds):
    samples.pet_tables(tmp_path)
    samples.write(pathlib.Path(prepared.cache_dir) / ".table-killed.partial" / "train-0", "half")
    with futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(prepared, [tmp_path, tmp_path])
    assert len(builds) == 1
    assert folders(prepared) == ["receipts", first.folder.name] == ["receipts", second.folder.name]


def test_damage_is_noticed(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    dataset = prepared(tmp_path)
    shard = next(dataset.folder.glob("*-train.tfrecord*"))
    content = bytearray(shard.read_bytes())
    content[100] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        samples.examples_of(dataset.splits["train"])
    (dataset.folder / "index-val.npz").write_bytes(b"PK")
    with pytest.raises(UserError, match="damaged"):
        prepared(tmp_path)


class Bucket(MemoryFileSystem):
    protocol = "s3"
    root_marker = ""
    store, pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("s3://").strip("/")


def test_data_and_cache_in_a_bucket(tmp_path, prepared, builds):
    fsspec.register_implementation("s3", Bucket, clobber=True)
    samples.pet_tables(tmp_path)
    for path in tmp_path.rglob("*.*"):
        Bucket().pipe_file(f"pets/data/{path.relative_to(tmp_path)}", path.read_bytes())
    settings = DataSettings(path="s3://pets/data", cache_dir="s3://pets/cache", max_unknown_share=1)
    remote = prepare(settings, PREPROCESSOR)
    assert str(remote.folder).startswith("s3://pets/cache/")
    assert (prepare(settings, PREPROCESSOR).folder, len(builds)) == (remote.folder, 1)
    assert contents(remote) == contents(prepared(tmp_path))
    Bucket().pipe_file("pets/data/images/0.png", samples.encoded(noise(99)))
    assert prepare(settings, PREPROCESSOR).fingerprint != remote.fingerprint
