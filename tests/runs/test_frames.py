"""Training and predicting on tables in memory."""

import io
import json
import pathlib
import shutil
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import wavfile

import mmprompt_jax
from data_pipelines import reading
from data_pipelines.formats import tables
from data_pipelines.modalities import audio, data_frames, images
from data_pipelines.settings import DataSettings
from mmprompt_jax import Stopped, UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import to_settings
from mmprompt_jax.runs import stored_frames
from mmprompt_jax.runs.checkpoints import Checkpoints
from mmprompt_jax.runs.folder import RunFolder
from tests import tiny

SPLITS = ("train", "val", "test")


def stored(workdir, name):
    return json.loads((workdir / name).read_text())


def cells_of(frame, folder, **data):
    path = epath.Path(folder / "given.arrow")
    data_frames.write(frame, path, DataSettings(**data), path.parent)
    return [record.cells for record in tables.columnar_records(path)]


@pytest.fixture(scope="module")
def model(finished_run):
    return mmprompt_jax.load(finished_run)


def test_frames_give_the_run_that_their_files_give(table, finished_run, tmp_path, monkeypatch):
    train, val, test = (pd.read_csv(table / f"{split}.csv") for split in SPLITS)
    forms = [str, pathlib.Path, *(lambda x, f=f: f(table / x) for f in (Image.open, _content))]
    train["image"] = [forms[n % 4](path) for n, path in enumerate(train.image)]
    train = train.astype({"label": "category"}).set_index("id")
    data = {"train": train, "validation": pl.from_pandas(val), "test": pa.Table.from_pandas(test)}
    workdir, save = tmp_path / "run", Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Checkpoints, "save", save_and_stop)
        mmprompt_jax.train(tiny.config(table), workdir, data=data)
    with pytest.raises(UserError, match="The data has changed"):
        mmprompt_jax.train(tiny.config(table), workdir, data=data | {"train": train[1:]})
    results = mmprompt_jax.train(tiny.config(table), workdir, data=data)

    assert results["resumed_from_step"] == 6
    assert results["checkpoint"] == stored(finished_run, "results.json")["checkpoint"]
    for name, key in ("config.json", "data_fingerprint"), ("history.json", "losses"):
        assert stored(workdir, name)[key] == stored(finished_run, name)[key]
    assert len(list(workdir.glob("data-*"))) == 1
    moved = shutil.move(workdir, tmp_path / "moved")
    assert mmprompt_jax.evaluate(moved)["test"] == results["test"]
    assert "are not shown" not in mmprompt_jax.report(moved).read_text()


def _content(path):
    return path.read_bytes()


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_one_frame_has_the_rows_of_its_csv_file(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        "photo": ["a.png", None, "sub/b.png", "c.png"],
        "words": ["one", "two", None, "NA"],
        "price": [1.5, None, 3.0, 1200.0],
        "label": [["x", "y"], ["y"], ["x"], ["y", "x"]],
        "split": ["train", "train", "test", "val"],
    }
    frame = pd.DataFrame(columns, index=[9, 9, 4, 1])
    frame.to_csv("train.csv", index=False)
    frame = frame.astype({"words": "string", "price": "Float64", "split": "category"})
    frame["label"] = [{"y", "x"}, ("y",), "x", np.array(["y", "x"])]
    inputs = {"data.inputs": "photo=image,words=text,facts=table:price"}

    def rows(data):
        source = reading.open_source(data)
        return [(x.id, x.inputs, x.labels, x.problem) for y in SPLITS for x in source.rows(y)]

    expected = rows(to_settings(inputs | {"data.path": "train.csv"}).data)
    assert expected[1][1] == {"photo": None, "words": "two", "facts": None}
    frame = frame if library == "pandas" else pl.DataFrame(columns)
    with stored_frames.stored(frame, to_settings(inputs), RunFolder("run")) as (own, _):
        monkeypatch.chdir("/")
        assert rows(own.data) == expected


@settings(max_examples=25)
@given(
    st.lists(st.none() | st.integers(-9, 9) | st.text("a0", min_size=1) | st.binary(), min_size=1)
    | st.lists(st.floats(allow_nan=False), min_size=1)
)
def test_a_column_of_any_mixture_keeps_its_cells(tmp_path_factory, cells):
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    assert [row["x"] for row in cells_of(frame, tmp_path_factory.getbasetemp())] == cells


def test_pictures_as_objects_keep_their_pixels(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    edited, deep = Image.open(tmp_path / "a.png"), pixels[..., 0].astype(np.uint16) * 16
    edited.paste("black", (0, 0, 9, 3))
    frame = pl.DataFrame([pl.Series("image", [pixels, edited, Image.fromarray(deep)], pl.Object)])
    first, second, third = (row["image"] for row in cells_of(frame, tmp_path))
    assert first == (tmp_path / "a.png").read_bytes()
    np.testing.assert_array_equal(images.decode(second), pixels * (np.arange(6) > 2)[:, None, None])
    np.testing.assert_array_equal(Image.open(io.BytesIO(third)), deep)


def test_sounds_and_features_as_objects_keep_their_values(tmp_path):
    wave = np.sin(np.arange(800) / 5, dtype=np.float32) / 2
    forms = [(wave, 16_000), (16_000, np.stack([wave] * 2)), {"array": wave, "sampling_rate": 16e3}]
    frame = pd.DataFrame({"sound": forms, "taste": [wave[:2], wave[:4].reshape(2, 2), np.nan]})
    rows = cells_of(frame, tmp_path, inputs="sound=audio,taste=features")
    for row in rows:
        np.testing.assert_array_equal(audio.decode(row["sound"]), wave)
    wavfile.write(tmp_path / "a.wav", 16_000, wave)
    assert rows[0]["sound"] == (tmp_path / "a.wav").read_bytes()
    assert [x["taste"] for x in rows] == [wave[:2].tolist(), wave[:4].reshape(2, 2).tolist(), None]
    with pytest.raises(UserError, match=r"row 1, column 'sound': .* \(samples, rate\)"):
        cells_of(pd.DataFrame({"sound": [wave]}), tmp_path, inputs="sound=audio")


def test_a_dataset_gives_the_names_of_its_class_labels(tmp_path):
    info = {"features": {"label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}}
    schema = pa.schema([], {"huggingface": json.dumps({"info": info})})

    class Dataset:
        features, num_rows = types.SimpleNamespace(arrow_schema=schema), 3
        format = types.MappingProxyType({"type": None})

        def with_format(self, name):
            return {"arrow": pa.table({"label": [1, -1, 0]})}[name]

    assert [row["label"] for row in cells_of(Dataset(), tmp_path)] == ["dog", None, "cat"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": ["a"], "label": ["b"]}, "a dict with one for train"),
        ([{"text": "a"}], "not this list"),
        (pl.LazyFrame({"text": ["a"]}), "not this LazyFrame"),
        (pd.DataFrame({"text": ["a"]}), "^The train frame has no column 'label'"),
        (pd.DataFrame({"image": [np.ones((4, 4))]}), "^The train frame, row 1, column 'image'"),
    ],
)
def test_bad_frames_are_refused_and_not_kept(table, tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        mmprompt_jax.train(tiny.config(table), tmp_path, data=data)
    assert not list(tmp_path.glob("data-*"))


def test_predictions_keep_a_frames_order_and_index(model, table):
    frame = pd.read_csv(table / "test.csv").iloc[[5, 0, 5, 1, 2]].set_axis([*"edcba"])
    frame.loc["d", "text"], frame.loc["b"] = pd.NA, np.nan
    found = model.predict(frame, folder=table)
    rest = frame.drop("b")
    expected = model.predict([table / x for x in rest.image], rest.text)

    result = found.to_pandas()
    assert result.index.equals(frame.index)
    assert list(result.case) == ["complete", "missing_text", "complete", "skipped", "complete"]
    assert list(result.prediction.drop("b")) == expected.labels
    chances = result[["p_dawn", "p_farm", "p_rain"]]
    np.testing.assert_array_equal(chances.drop("b"), expected.probabilities)
    assert chances.loc["b"].isna().all()
    other = model.predict(pl.from_pandas(frame), folder=table).to_polars()
    pd.testing.assert_frame_equal(other.to_pandas(), result.reset_index(drop=True))
    assert model.predict(frame[:0]).to_arrow().shape == (0, 6)
    with pytest.raises(UserError, match=r"The given frame, row 2: the image \S+ does not exist"):
        model.predict(frame)


def test_the_head_turns_embeddings_into_the_predictions(model, table, finished_run, tmp_path):
    frame, output = pd.read_csv(table / "test.csv"), tmp_path / "vectors.npz"
    command = ["embed", f"--workdir={finished_run}", f"--input={table}/test.csv"]
    assert main.run([*command, f"--output={output}"]) == 0
    written = np.load(output)
    assert written["ids"].tolist() == list(frame.id)
    np.testing.assert_array_equal(written["embeddings"], model.embed(frame, folder=table))

    head = model.run.engine.model.module.head
    logits = head.apply({"params": model.run.params["head"]}, written["embeddings"], None)
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(chances, model.predict(frame, folder=table).probabilities, atol=1e-5)

    for target in table / "test.csv", table / frame.image[3], finished_run / "training_rows.npz":
        before = target.read_bytes()
        assert main.run([*command, f"--output={target}"]) == 1
        assert target.read_bytes() == before


def test_a_row_that_has_only_unread_cells_keeps_its_number(tmp_path):
    columns = {"text": ["a", None, None, "b"], "label": ["x", None, None, "y"]}
    frame = pd.DataFrame(columns | {"age": [1, 2, None, 4]})
    with stored_frames.stored(frame, to_settings({}), RunFolder(tmp_path)) as (copied, notes):
        rows = list(reading.open_source(copied.data).rows("train"))
    assert [(row.id, row.labels) for row in rows] == [
        ("train:1", ("x",)),
        ("train:2", None),
        ("train:3", ("y",)),
    ]
    assert "unread columns: 'age'" in notes[0]
