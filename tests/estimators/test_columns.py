"""How an estimator reads X, without any training."""

import pathlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data_pipelines import inputs
from data_pipelines.formats.tables import column_key
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources.suggestion import kind_of_column
from mmprompt_jax import UserError
from mmprompt_jax.estimators import columns
from tests import media

SAMPLES = np.zeros(100, np.float32)


def kinds_of(X, given=None, **data):
    table = columns.as_table(X)
    return columns.kinds_of(
        table, columns.cells_by_column(table), given or {}, DataSettings(**data)
    )


def inputs_of(kinds, cells=None, **data):
    return columns.settings_for(kinds, cells or {}, DataSettings(**data))["data.inputs"]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([1, 2.5, None], "table"),
        (["red", "green"], "table"),
        (["New York", "San Jose"] * 3, "table"),
        (["Dune", "Emma", "The Search"], "text"),
        (["It came a week too late.", "It is just as it was shown."] * 3, "text"),
        (["a.JPG", pathlib.Path("b.png")], "image"),
        ([Image.new("RGB", (2, 2))], "image"),
        ([np.zeros((2, 2, 3), np.uint8)], "image"),
        (["a.flac"], "audio"),
        ([(SAMPLES, 16000), (16000, SAMPLES)], "audio"),
        ([{"array": SAMPLES, "sampling_rate": 16000}], "audio"),
        (["a.mp4"], "video"),
        ([SAMPLES], "features"),
        ([(0.5, 1.5)], "features"),
        (["[0.1,-2e-3]", "[[1 2]\n [3 4]]"], "features"),
        (["[1] See the note.", "[2] And this one."], "text"),
        ([None, " ", float("nan")], None),
    ],
)
def test_a_columns_kind_follows_from_its_cells(cells, kind):
    assert kind_of_column(cells) == kind


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_kinds_are_inferred_in_every_librarys_frame_and_can_be_given(library):
    rows = range(300)
    frame = library(
        {
            "ID": list(rows),
            "note": ["NA" if n < 290 else f"a late note on row {n}" for n in rows],
            "zip": list(rows),
            "price": [n / 2 for n in rows],
            "empty": [None] * 300,
        }
    )
    inferred = {"ID": "ignore", "note": "text", "zip": "table", "price": "table", "empty": "ignore"}
    assert kinds_of(frame) == inferred
    assert kinds_of(frame, {"zip": "category"}) == inferred | {"zip": "category"}


def test_a_categorical_column_is_a_category_and_an_index_is_no_column():
    frame = pd.DataFrame({"key": [7, 8], "zip": pd.Categorical([1, 2])}).set_index("key")
    assert kinds_of(frame) == {"zip": "category"}


def test_arrays_and_lone_columns_are_tables_too():
    assert kinds_of([[1, "a red hat"], [None, "a blue cap"]]) == {"x0": "table", "x1": "text"}
    assert kinds_of(["a red hat", None]) == {"x0": "text"}
    assert kinds_of(pd.Series(["a.png"], name="photo")) == {"photo": "image"}


def test_the_recipes_own_inputs_and_groups_hold():
    frame = pd.DataFrame({"a": ["x"], "b": [1], "Patient": [3]})
    found = kinds_of(frame, inputs="words=text:a", columns=Columns(group="patient"))
    assert found == {"a": "text", "b": "ignore", "Patient": "group"}


@pytest.mark.parametrize(
    ("given", "data", "message"),
    [
        ({"prise": "table"}, {}, "Did you mean 'price'"),
        ({"price": "number"}, {}, "cannot make 'price' 'number', only text"),
        ({"price": "table"}, {"inputs": "price=table"}, "not in both"),
    ],
)
def test_wrong_kinds_are_refused(given, data, message):
    with pytest.raises(UserError, match=message):
        kinds_of(pd.DataFrame({"price": [1]}), given, **data)


def test_columns_become_inputs():
    kinds = {"Title": "text", "one": "image", "a": "table", "b": "category", "site": "group"}
    found = columns.settings_for(kinds, {}, DataSettings())
    assert found["data.inputs"] == "title=text:Title,image-2=image:one,facts=table:a+b"
    assert (found["data.categories"], found["data.columns.group"]) == ("b", "site")
    assert inputs_of({"photo": "image", "plot": "text"}) == "text=text:plot,image=image:photo"
    texts = [f"t{n}" for n in range(12)]
    joined = inputs_of(dict.fromkeys(texts, "text") | {"a": "table"})
    assert joined == f"words=text:{'+'.join(texts)},facts=table:a"


def test_a_videos_sound_is_an_input_only_if_it_has_any(tmp_path):
    pictures = media.pictures(np.zeros((2, 16, 16, 3), np.uint8), "ffv1")
    (tmp_path / "mute.mkv").write_bytes(media.write("matroska", pictures))
    (tmp_path / "loud.mkv").write_bytes(media.write("matroska", pictures, media.sound(SAMPLES)))
    cells = {"a": ["gone.mkv", "mute.mkv"], "b": ["mute.mkv", "loud.mkv"]}
    found = inputs_of({"a": "video", "b": "video"}, cells, path=str(tmp_path))
    assert found == "a=video,b=video,b-sound=audio:b"


@settings(max_examples=50)
@given(st.lists(st.text("aA_ ,+:=-", max_size=3) | st.just("Label"), min_size=1, unique=True))
def test_any_names_of_columns_can_be_spelt_in_the_inputs(names):
    renamed = tuple(columns.names_in_run(names).values())
    assert len({*map(column_key, renamed)} - {"", "label"}) == len(names)
    (entry,) = inputs.parse(inputs_of(dict.fromkeys(renamed, "table")))
    assert entry.columns == renamed
