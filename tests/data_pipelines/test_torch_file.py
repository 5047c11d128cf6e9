import collections
import io
import os
import pathlib
import pickle
import tracemalloc
import zipfile

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from data_pipelines.errors import UserError
from data_pipelines.formats import torch_file

FILES = pathlib.Path(__file__).parents[1] / "reference" / "torch_files"
FORMATS = ["zip", "legacy"]
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("torch_file") / "some.ckpt"


@pytest.fixture(scope="module", params=FORMATS)
def content(request):
    return torch_file.load(FILES / f"{request.param}.ckpt")


def written(path, data):
    path.write_bytes(data)
    return path


def zipped(pickled, storage=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/data/0", storage)
    return buffer.getvalue()


def tensor_file(offset, shape, strides, claimed_size=12):
    """A file with one view of the float32 values 0 to 11."""

    def opcodes(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = b"(" + opcodes("storage") + b"ctorch\nFloatStorage\n"
    storage += opcodes("0") + opcodes("cpu") + opcodes(claimed_size) + b"tQ"
    arguments = storage + opcodes(offset) + opcodes(shape) + opcodes(strides)
    pickled = b"ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR."
    return zipped(pickled, np.arange(12, dtype=np.float32).tobytes())


def test_views_have_the_values_that_torch_saved(content):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {
        "whole": grid,
        "transposed": grid.T,
        "strided": grid[1:, 1::2],
        "expanded": np.tile(grid[2], (3, 1)),
        "empty": grid[:0],
        "parameter": grid[3],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(content["views"][name], values, strict=True)
    assert np.shares_memory(content["views"]["whole"], content["views"]["strided"])


def test_every_dtype(content):
    assert len(content["dtypes"]) == 10
    for name, array in content["dtypes"].items():
        assert array.dtype.name == name
        assert array.tolist() == ([False, True, True] if name == "bool" else [0, 1, 100])


def test_lightning_checkpoint_becomes_plain_data(content):
    assert type(content["state_dict"]) is dict
    assert content["state_dict"]["weight"].tolist() == [[1, 2]]
    assert content["optimizer_states"][0]["state"][0]["exp_avg"].tolist() == [[2, 3]]
    assert content["hyper_parameters"] == {"config": {"datasets": ["coco", "vg"], "rate": 0.7}}
    callback = "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
    assert content["callbacks"] == {torch_file.Placeholder(callback): {"best_model_score": 0.5}}


@hypothesis.given(
    offset=st.integers(-1, 13),
    axes=st.lists(st.tuples(st.integers(1, 4), st.integers(-1, 6)), max_size=3),
)
def test_a_view_is_read_exactly_when_it_lies_within_its_storage(scratch, offset, axes):
    shape, strides = tuple(a[0] for a in axes), tuple(a[1] for a in axes)
    places = [offset + int(np.dot(index, strides)) for index in np.ndindex(shape)]
    written(scratch, tensor_file(offset, shape, strides))
    if min((offset, *strides)) >= 0 and max(places) < 12:
        assert torch_file.load(scratch).ravel().tolist() == places
    else:
        with pytest.raises(UserError, match="damaged"):
            torch_file.load(scratch)


@pytest.mark.parametrize(
    "data, cause",
    [
        (tensor_file(0, (12,), (1,), claimed_size=2**40), "more bytes than it holds"),
        (tensor_file(0, (13,), (1,), claimed_size=13), "48 bytes in place of 52"),
        (tensor_file(0, (2**20, 2**20), (0, 0)), "exceeds its 12 stored values"),
        (zipped(b"\x8e" + (2**40).to_bytes(8, "little") + b"."), "only 1 remain"),
        (zipped(b"})" + b"\x85" * 1000 + b"Ns."), "nested tuples"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Not found</title>", "not a PyTorch file"),
        (pickle.dumps({"a": 1}), "not a PyTorch file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(scratch, data, cause):
    with pytest.raises(UserError, match=rf"some\.ckpt.*{cause}"):
        torch_file.load(written(scratch, data))


def test_absent_file(tmp_path):
    with pytest.raises(UserError, match=r"absent\.ckpt: No such file"):
        torch_file.load(tmp_path / "absent.ckpt")


@pytest.mark.parametrize("name", FORMATS)
@hypothesis.given(data=st.data())
def test_truncated_files_are_refused(scratch, name, data):
    whole = (FILES / f"{name}.ckpt").read_bytes()
    written(scratch, whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(UserError, match=r"some\.ckpt is damaged"):
        torch_file.load(scratch)


@pytest.mark.parametrize("name", FORMATS)
@hypothesis.given(seed=st.integers(0, 2**32))
def test_changed_bytes_cause_no_crash_and_no_large_allocation(scratch, name, seed):
    rng = np.random.default_rng(seed)
    damaged = np.fromfile(FILES / f"{name}.ckpt", np.uint8)
    damaged[rng.integers(damaged.size, size=2)] = rng.integers(256, size=2)
    damaged.tofile(scratch)
    tracemalloc.start()
    try:
        loaded = torch_file.load(scratch)
    except UserError as error:
        assert str(scratch) in str(error)
    else:
        if name == "zip":  # Only this format has checksums.
            assert repr(loaded) == repr(torch_file.load(FILES / "zip.ckpt"))
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 10_000_000


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_call_is_refused_by_name_and_not_made(tmp_path, protocol):
    marker = tmp_path / "made"
    pickled = pickle.dumps({"weights": Calls(os.mkdir, str(marker))}, protocol)
    legacy_header = b"".join(pickle.dumps(v, 2) for v in [0x1950A86A20F9469CFC6C, 1001, {}])
    for load, data in [
        (torch_file.load, zipped(pickled)),
        (torch_file.load, legacy_header + pickled),
        (torch_file.load_plain_pickle, pickled),
    ]:
        with pytest.raises(UserError, match=r"calls '\w+\.mkdir'"):
            load(written(tmp_path / "file", data))
    assert not marker.exists()


@pytest.mark.parametrize(
    "form", ["c{}\n)R.", "c{}\n)\x81.", "c{}\n)}}\x92.", "(i{}\n.", "(c{}\no."]
)
@hypothesis.settings(max_examples=20)
@hypothesis.given(name=st.text("abc_", min_size=1))
def test_every_way_to_call_is_refused(scratch, form, name):
    written(scratch, form.format(f"builtins\n{name}").encode("latin-1"))
    with pytest.raises(UserError, match=f"calls 'builtins.{name}'"):
        torch_file.load_plain_pickle(scratch)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
PLAIN_DATA = st.recursive(
    LEAVES | st.binary() | st.sets(LEAVES) | st.frozensets(LEAVES),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(LEAVES | st.tuples(LEAVES, LEAVES), inner)
    ),
    max_leaves=12,
)


@hypothesis.given(value=PLAIN_DATA, protocol=st.sampled_from(PROTOCOLS))
def test_plain_data_survives_in_every_protocol(scratch, value, protocol):
    written(scratch, pickle.dumps([value, value], protocol))
    assert torch_file.load_plain_pickle(scratch) == [value, value]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numpy_values_and_dict_subclasses(scratch, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    lines = collections.defaultdict(list, clip=[{"start": np.float32(1.5), "text": np.str_("é")}])
    written(scratch, pickle.dumps([lines, array, array], protocol))
    loaded, *arrays = torch_file.load_plain_pickle(scratch)
    assert type(loaded) is dict and loaded == lines
    assert [a.tolist() for a in arrays] == [array.tolist()] * 2


def test_arrays_of_objects_are_refused(scratch):
    with pytest.raises(UserError, match="neither numbers nor text"):
        torch_file.load_plain_pickle(written(scratch, pickle.dumps(np.array([{}]))))
