"""The cache's files: what they give back, damage, concurrent use, and pruning."""

import os
import threading
import time

import fsspec
import hypothesis
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from hypothesis import strategies as st

from mmprompt_jax.cli import main
from mmprompt_jax.engine import cache_inventory, cache_store
from mmprompt_jax.engine.cache_store import CacheStore, key_of
from tests.data_pipelines.test_cache import Bucket

# The arrays vary in shape, some are empty, and not every entry has every name.
ENTRIES = {
    key_of(0): {"states": np.arange(6, dtype=np.float32).reshape(2, 3), "none": np.zeros(0)},
    key_of(1): {"states": np.full((1, 4), 0.5, np.float32), "mask": np.array([True, False])},
    key_of(2): {},
    key_of(3): {"states": np.zeros((0, 3), np.float32), "mask": np.array([False])},
}


def as_plain(entry):
    return {name: (str(array.dtype), array.shape, array.tolist()) for name, array in entry.items()}


EXPECTED = {key: as_plain(entry) for key, entry in ENTRIES.items()}


def opened(root, kind="output", name="a"):
    return CacheStore(epath.Path(root), kind, key_of(name), f"about {name}")


def contents(store):
    return {key: as_plain(store[key]) for key in ENTRIES if key in store}


def read(root, **which):
    store = opened(root, **which)
    store.load(ENTRIES)
    return contents(store)


@hypothesis.given(st.floats(0, 0.999), st.integers(0, 255), st.booleans())
def test_a_damaged_file_never_gives_a_wrong_entry(tmp_path_factory, where, bits, is_mapped):
    root = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_store, "MIN_MAPPED_BYTES", 1 if is_mapped else 2**24)
        assert opened(root).add(ENTRIES) and read(root) == EXPECTED
        (path,) = root.glob("*/*.safetensors")
        data = bytearray(path.read_bytes())
        offset = int(where * len(data))
        data[offset] ^= bits
        path.write_bytes(data if bits else data[:offset])
        assert read(root) == {}
        assert opened(root).add(ENTRIES) and read(root) == EXPECTED


def test_loading_keys_one_by_one_reads_a_file_again_only_if_it_holds_one(tmp_path, monkeypatch):
    for key, entry in ENTRIES.items():
        opened(tmp_path).add({key: entry})
    load, loaded = safetensors.numpy.load, []
    monkeypatch.setattr(safetensors.numpy, "load", lambda data: loaded.append(data) or load(data))
    store = opened(tmp_path)
    for key in key_of("absent"), key_of("also absent"), *ENTRIES:
        store.load([key])
    assert contents(store) == EXPECTED
    assert len(loaded) == 2 * len(ENTRIES)


def test_plain_safetensors_reads_the_documented_tensors(tmp_path):
    opened(tmp_path).add(ENTRIES)
    (path,) = tmp_path.glob("output-v2-*/*.safetensors")
    tensors = safetensors.numpy.load_file(path)
    assert [row.tobytes() for row in tensors["keys"]] == list(ENTRIES)
    assert tensors["states/values"].tolist() == [0, 1, 2, 3, 4, 5, 0.5, 0.5, 0.5, 0.5]
    assert tensors["states/shapes"].tolist() == [[2, 3], [1, 4], [0, 0], [0, 3]]
    assert tensors["states/present"].tolist() == [True, True, False, True]


def test_a_store_in_a_bucket_is_read_back():
    fsspec.register_implementation("s3", Bucket, clobber=True)
    assert read("s3://stores/outputs") == {}
    assert opened("s3://stores/outputs").add(ENTRIES)
    assert read("s3://stores/outputs") == EXPECTED


def test_entries_belong_to_their_encoder_and_version(tmp_path, monkeypatch):
    opened(tmp_path).add(ENTRIES)
    monkeypatch.setattr(cache_store, "FORMAT_VERSION", cache_store.FORMAT_VERSION + 1)
    assert read(tmp_path) == {}
    monkeypatch.undo()
    opened(tmp_path).folder.rename(opened(tmp_path, name="b").folder)
    assert read(tmp_path, name="b") == {}


def test_what_is_loaded_outlives_pruning(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_store, "MIN_MAPPED_BYTES", 1)
    (store := opened(tmp_path / "outputs")).add(ENTRIES)
    assert main.run(["cache", "--prune", "--kind=outputs", f"--cache-dir={tmp_path}"]) == 0
    assert not store.folder.exists() and contents(store) == EXPECTED


def test_a_full_disk_leaves_no_file_and_keeps_the_entries_in_memory(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert not (store := opened(tmp_path)).add(ENTRIES)
    assert contents(store) == EXPECTED and os.listdir(store.folder) == ["about.txt"]


def test_the_former_format_and_abandoned_drafts_are_pruned(tmp_path):
    digest = "0" * 32
    paths = [f"layers-v1-{digest}/{name}" for name in (f"{digest}.entries", f"{digest}.partial")]
    paths += [f"output-v1-{digest}/about.txt", f"output-v2-{digest}/.{digest}.partial"]
    for path in (tmp_path / "outputs" / path for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    kinds = ["--kind=outputs", "--kind=layers"]
    assert main.run(["cache", "--prune", *kinds, f"--cache-dir={tmp_path}"]) == 0
    assert os.listdir(tmp_path / "outputs") == []


def test_a_second_worker_waits_for_the_first(tmp_path):
    seen = []

    def second():
        with opened(tmp_path).filling_lock():
            seen.append(read(tmp_path))

    with (first := opened(tmp_path)).filling_lock():
        (thread := threading.Thread(target=second)).start()
        time.sleep(0.1)
        first.add(ENTRIES)
    thread.join()
    assert seen == [EXPECTED]


def aged(root, name, days, kind="layers"):
    (made := opened(root, kind, name)).add({key_of(0): {"bytes": np.zeros(10**6, np.uint8)}})
    os.utime(made.folder, (time.time() - days * 86400,) * 2)
    return made.folder


def test_layers_of_other_encoders_make_way_oldest_first(tmp_path):
    folders = [aged(tmp_path, name, days) for name, days in [("own", 9), ("old", 5), ("new", 1)]]
    folders.append(aged(tmp_path, "whole", 20, "output"))
    assert not cache_inventory.make_space(epath.Path(tmp_path), 3 * 10**6, 3.5e6, [folders[0].name])
    assert all(x.exists() for x in folders)
    assert cache_inventory.make_space(epath.Path(tmp_path), 10**6, 3.5e6, [folders[0].name])
    assert [x.exists() for x in folders] == [True, False, True, True]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], "abc"),
        (["--days=3"], "abc"),
        (["--prune", "--days=3"], "c"),
        (["--prune", "--keep-gb=0.0025"], "bc"),
        (["--prune", "--kind=layers", "--kind=outputs", "--days=7"], "bc"),
        (["--prune"], ""),
    ],
)
def test_the_command_shows_and_prunes(tmp_path, monkeypatch, capsys, flags, left):
    monkeypatch.setenv("MMPROMPT_CACHE", str(tmp_path))
    for name, days, kind in [("a", 9, "layers"), ("b", 5, "output"), ("c", 1, "layers")]:
        aged(tmp_path / "outputs", name, days, kind)
    assert main.run(["cache", *flags]) == 0
    printed = capsys.readouterr().out
    assert "".join(x for x in "abc" if f"about {x}" in printed) == left
    assert f"{len(left)}.0 MB in" in printed and len(os.listdir(tmp_path / "outputs")) == len(left)


def test_only_the_named_kind_is_pruned(tmp_path):
    folders = [aged(tmp_path / "outputs", "a", 1, kind) for kind in ("layers", "output")]
    assert main.run(["cache", "--prune", "--kind=layers", f"--cache-dir={tmp_path}"]) == 0
    assert [x.exists() for x in folders] == [False, True]


def test_pruning_removes_nothing_that_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("MMPROMPT_CACHE", str(tmp_path))
    prepared, store = "-v1-" + "0" * 20, "outputs/output-v1-" + "0" * 32
    ours = [f"data/table{prepared}/manifest.json", f"compiled/jit_f-{'0' * 64}-cache"]
    theirs = [
        *("notes.txt", "outputs/run/about.txt", "data/mine/manifest.json", "compiled/my-cache"),
        *(f"data/kept{prepared}/{x}" for x in ("manifest.json", "notes.txt")),
        f"{store}/notes.txt",
    ]
    for path in (tmp_path / x for x in ours + theirs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / store.replace("00", "11")).symlink_to(tmp_path / "outputs/run")
    assert main.run(["cache", "--prune"]) == 0
    assert [x for x in ours + theirs if (tmp_path / x).exists()] == theirs
    assert sorted(os.listdir(tmp_path / "data")) == [f"kept{prepared}", "mine"]
