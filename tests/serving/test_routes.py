"""One row gets one case, one answer and the same notes, by whichever route it comes."""

import csv
import dataclasses
import datetime
import json
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmprompt_jax
from data_pipelines.dataset import DataRules
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.reading import open_source, row_reader
from data_pipelines.settings import DataSettings
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.exporting.export import export
from mmprompt_jax.prediction import description, opening, prediction_table
from tests import tiny
from tests.data_pipelines.samples import write_csv, write_json_lines, write_workbook
from tests.serving import using

FACTS = ("temp", "load", "first_day", "member", "colour")
COLUMNS = ("note", *FACTS, "wave")
TYPES = {
    "note": pa.string(),
    "temp": pa.float32(),
    "load": pa.int64(),
    "first_day": pa.date32(),
    "member": pa.bool_(),
    "colour": pa.string(),
    "wave": pa.list_(pa.float64()),
}
MARKER = -999.9  # float32 cannot hold it.
NEW_YEAR = datetime.date(2024, 1, 1)
FULL_ROW = {"note": "rain", "temp": 20.5, "load": 3, "first_day": "2024-01-05", "member": True}
FULL_ROW |= {"colour": "red", "wave": [0.5, 0.5]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run and its export, from a frame of sensors that report a marker when they are offline."""
    folder = tmp_path_factory.mktemp("sensors")
    rng = np.random.default_rng(0)
    rows = [
        {
            "note": "N/A" if number % 4 == 0 else "rain " * (1 + number % 7),
            "temp": round(rng.normal(20 * (number % 3)), 1) if number % 3 else MARKER,
            "load": number,
            "first_day": NEW_YEAR + datetime.timedelta(number),
            "member": number % 2 == 0,
            "colour": ("red", "dark blue")[number // 3 % 2],
            "wave": None if number % 5 == 0 else rng.normal(size=2).tolist(),
            "home_address": f"{number} Secret Road",
            "label": number % 3,
        }
        for number in range(48)
    ]
    frame = pd.DataFrame(rows).astype({"temp": "float32"})
    values = {
        "data.inputs": f"words=text:note,facts=table:{'+'.join(FACTS)},wave=features",
        "data.missing_markers": f"{MARKER},-99.0,N/A",
        "data.max_text_length": 8,
        "backbone.name": "",
        "backbone.text": str(tiny.ROOT / "tests/reference/towers/bert"),
        "prompt.kind": "none",
        "train.batch_size": 8,
        "train.max_steps": 4,
        "runtime.max_shapes": 1,
        "optimizer.head.learning_rate": 1e-2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(description, "CPU_ROWS", 1)  # Fewer shapes to compile.
        with pytest.warns(UserWarning) as caught:
            mmprompt_jax.train(
                mmprompt_jax.load_config("table", values), folder / "run", data=frame
            )
        export(folder / "run", folder / "export", keep_rows=True)
        models = {name: mmprompt_jax.load(folder / name) for name in ("run", "export")}
    warned = [str(warning.message) for warning in caught]
    return types.SimpleNamespace(folder=folder, frame=frame, models=models, warned=warned)


@pytest.fixture(scope="module")
def models(trained):
    return trained.models


@pytest.fixture(params=["run", "export"])
def model(models, request):
    return models[request.param]


@dataclasses.dataclass
class Cell:
    """A drawn cell, with all the ways to write it."""

    plain: object  # What the model should make of it. None is an empty cell.
    typed: object  # As a column of its type holds it.
    texts: tuple[str, ...]
    note: str = ""  # A part of the note that it must get.


def filled_cell(rng, column, allows_typos):
    is_odd = rng.random() < 0.3
    if column == "note":
        odd = [
            Cell(None, "猫", ("猫", " 猫 "), "none of the words"),
            Cell(None, "😺 😺!", ("😺 😺!",), "none of the words"),
            Cell(None, "#REF!", ("#REF!",), "#REF!"),
            Cell("rain " * 6, "rain " * 20, ("rain " * 20,), "cut short"),
            Cell("rain 猫", "rain 猫", ("rain 猫",), "1 of the 2 tokens"),
        ]
        usual = Cell("a farm, rain", "a farm, rain", ("a farm, rain", " a farm,\nrain "))
        return odd[rng.integers(len(odd))] if is_odd else usual
    if column == "temp":
        value = 90_000.5 if is_odd else round(rng.uniform(20, 40), 1)
        return Cell(value, value, (str(value), f"{value:.2f}"), "temp" if is_odd else "")
    if column == "load":
        if is_odd and allows_typos:
            return Cell(None, "1O5", ("1O5",), "load")
        value = int(rng.integers(5, 40))
        return Cell(value, value, (str(value), f"{value}.0"))
    if column == "first_day":
        day = NEW_YEAR + datetime.timedelta(int(rng.integers(5, 40)))
        return Cell(str(day), day, (str(day), f"{day} 00:00:00", f"{day}T00:00:00"))
    if column == "member":
        flag = bool(rng.integers(2))
        return Cell(flag, flag, (str(flag), str(flag).upper(), str(int(flag))))
    if column == "colour":
        unseen = Cell(None, "teal", ("teal", "Teal"), "teal")
        return unseen if is_odd else Cell("dark blue", "dark blue", ("Dark  Blue", "dark blue "))
    wave = [round(rng.normal(), 3), 0.5]
    return Cell(wave, wave, (json.dumps(wave),))


def empty_cell(rng, column):
    markers = {"temp": MARKER, "load": -99, "note": "N/A", "colour": "-99"}
    typed = markers.get(column) if rng.random() < 0.5 else None
    return Cell(None, typed, ("", " N/A ", "-99", "-99.00", str(MARKER)))


def drawn_table(rng, allows_typos):
    table = []
    for _ in range(14):
        has_facts = rng.random() < 0.6
        row = {}
        for column in COLUMNS:
            is_filled = rng.random() < 0.65 and (has_facts or column not in FACTS[:-1])
            row[column] = (
                filled_cell(rng, column, allows_typos) if is_filled else empty_cell(rng, column)
            )
        table.append(row)
    return table


def case_of(row):
    columns = {"words": ["note"], "facts": FACTS, "wave": ["wave"]}
    absent = [name for name in columns if all(row[key] is None for key in columns[name])]
    if len(absent) == len(columns):
        return "skipped"
    return "_".join(["missing", *absent]) if absent else "complete"


def as_inputs(rows):
    return {
        "words": [row["note"] for row in rows],
        "facts": [{column.title(): row[column] for column in FACTS} for row in rows],
        "wave": [row["wave"] for row in rows],
    }


def from_python(predictions):
    return predictions.to_pandas().reset_index(drop=True)


def from_file(model, path):
    output = path.with_name("out.parquet")
    prediction_table.predict_table(model, str(path), str(output))
    return pd.read_parquet(output).drop(columns="id")


def from_cells(model, rows, output):
    answers = []
    for cells in rows:
        prediction_table.predict_one(model, None, None, str(output), cells=cells)
        answers.append(json.loads(output.read_text()))
    return pd.DataFrame(answers).drop(columns="id")


def from_server(port, rows):
    status, reply = using.ask(port, body={"rows": rows})
    assert status == 200, reply
    for answer in reply["predictions"]:
        answer |= {f"p_{name}": value for name, value in answer.pop("probabilities").items()}
    return pd.DataFrame(reply["predictions"])


def by_every_route(model, port, table, rng, folder):
    """Returns the answers of each route as a frame. Each route gets its own draw of spellings."""

    def spelt(can_hold=()):
        def spelling(cell):
            if isinstance(cell.typed, can_hold) and rng.random() < 0.6:
                return cell.typed
            return str(rng.choice(cell.texts))

        return [{column: spelling(cell) for column, cell in row.items()} for row in table]

    def typed_column(column):
        cells = [row[column].typed for row in table]
        if "1O5" in cells:
            return pa.array([None if cell is None else str(cell) for cell in cells])
        return pa.array(cells, TYPES[column])

    in_json = (str, int, float, list, type(None))
    typed = pa.table({column: typed_column(column) for column in COLUMNS})
    pq.write_table(typed, folder / "a.parquet")
    grid = [
        [number, *row.values()] for number, row in enumerate(spelt((int, float, datetime.date)))
    ]
    paths = [
        write_csv(folder / "a.csv", [{"id": n} | row for n, row in enumerate(spelt())]),
        write_json_lines(folder / "a.jsonl", spelt(in_json)),
        write_workbook(folder / "a.xlsx", rows=[["id", *COLUMNS], *grid]),
        folder / "a.parquet",
    ]
    tables = {
        "pandas": typed.to_pandas(),
        "pandas of objects": pd.DataFrame(spelt(object), dtype=object),
        "Polars": pl.from_arrow(typed),
        "Arrow": typed,
        "records": spelt(object),
        "dict": typed.to_pydict(),
    }
    requested = [
        row | {"wave": cells["wave"].typed}
        for row, cells in zip(spelt(in_json), table, strict=True)
    ]
    return {
        **{path.name: from_file(model, path) for path in paths},
        **{name: from_python(model.predict(rows)) for name, rows in tables.items()},
        "inputs=": from_python(model.predict(inputs=as_inputs(spelt(object)))),
        "--cell": from_cells(model, spelt(), folder / "one.jsonl"),
        "HTTP": from_server(port, requested),
    }


def test_a_drawn_table_gets_the_same_answers_and_notes_on_every_route(models, model, tmp_path):
    rng = np.random.default_rng(2)
    cases_seen = set()
    notes_seen = set()
    with using.serving(model) as port:
        for allows_typos in False, False, True:
            table = drawn_table(rng, allows_typos)
            plain = [{column: cell.plain for column, cell in row.items()} for row in table]
            expected = models["run"].predict(inputs=as_inputs(plain))
            answers = by_every_route(model, port, table, rng, tmp_path)
            assert len(answers) == 13
            notes = list(answers["a.csv"].notes)
            for route, answer in answers.items():
                assert list(answer.case) == list(map(case_of, plain)), route
                assert list(answer.notes) == notes, route
                labels = [None if pd.isna(label) else label for label in answer.prediction]
                assert labels == expected.labels, route
                probabilities = answer[["p_0", "p_1", "p_2"]].astype(float)
                np.testing.assert_allclose(
                    probabilities, expected.probabilities, atol=1e-5, err_msg=route
                )
            for row, case, note in zip(table, expected.cases, notes, strict=True):
                parts = [cell.note for cell in row.values() if cell.note]
                assert all(part in note for part in parts), note
                assert bool(note) == (bool(parts) or case == "skipped"), note
                notes_seen.update(parts)
            cases_seen.update(expected.cases)
    assert len(cases_seen) == 8 and len(notes_seen) == 7


def test_a_marker_that_is_typed_as_a_number_is_missing_in_training_too(trained):
    (marker_note,) = (note for note in trained.warned if "count as missing" in note)
    assert "16 in 'temp'" in marker_note
    rows = [FULL_ROW | {"temp": temp} for temp in (None, MARKER, np.float32(MARKER), -998)]
    empty, *markers, coldest = trained.models["run"].predict(inputs=as_inputs(rows)).probabilities
    np.testing.assert_array_equal(markers, [empty, empty])
    assert np.abs(coldest - empty).max() > 1e-3  # So a misread marker would show.


def test_a_row_whose_only_cell_is_an_unseen_category_lacks_that_input(model):
    empty = dict.fromkeys(COLUMNS)
    rows = [empty | {"note": "rain", "colour": "teal"}, empty | {"colour": "teal"}, empty]
    predictions = model.predict(rows)
    assert predictions.cases == ["missing_facts_wave", "skipped", "skipped"]
    assert "'teal'" in predictions.notes[0] and "facts counts as missing" in predictions.notes[0]
    assert predictions.notes[1] == f"{predictions.notes[0]}; no input is left to predict from"
    assert predictions.notes[2] == "it has neither words nor facts nor wave"


def test_a_row_that_overflows_the_model_is_skipped(models, monkeypatch):
    logits = np.array([[0, np.nan, 0], [0, 0, 1]])
    monkeypatch.setattr(models["run"], "_output", lambda name, split: logits)
    predictions = models["run"].predict([FULL_ROW, FULL_ROW])
    assert (predictions.cases, predictions.labels) == (["skipped", "complete"], [None, 2])
    assert predictions.notes == ["its values are so large that the model overflows", ""]


def test_one_example_is_printed_with_its_notes(models):
    def printed(**cells):
        return prediction_table.predict_one(models["run"], None, None, None, cells=cells)

    notes = "Notes: the model knows none of the words in words; words counts as missing"
    assert printed(note="猫", load="3").splitlines()[-1] == f"{notes}."
    assert printed(note="\u200b").startswith(f"No prediction (skipped)\n{notes}; no input")
    assert "Notes" not in printed(note="rain")


@pytest.mark.parametrize(("policy", "case"), [("skip", "skipped"), ("missing", "missing_wave")])
def test_a_bad_row_obeys_the_setting_on_every_route(models, policy, case, tmp_path, monkeypatch):
    model = models["export"]
    rows = [FULL_ROW | {"wave": [1, 2, 3]}, FULL_ROW | {"wave": [1, "x"]}]
    causes = ["the wave features are 3 wide, not 2", "its wave is not a list of numbers"]
    for row, cause in zip(rows, causes, strict=True):
        for arguments in {"images": row}, {"inputs": as_inputs([row])}:
            with pytest.raises(UserError, match=cause):
                model.predict(**arguments)

    lenient = dataclasses.replace(model.description.data, bad_rows=policy)
    monkeypatch.setattr(model, "description", dataclasses.replace(model.description, data=lenient))
    monkeypatch.setattr(model, "warm_up", lambda: None)
    texts = [{column: str(cell) for column, cell in row.items()} for row in rows]
    with using.serving(model) as port:
        answers = [
            from_file(model, write_json_lines(tmp_path / "a.jsonl", rows)),
            from_python(model.predict(rows)),
            from_python(model.predict(inputs=as_inputs(rows))),
            from_cells(model, texts, tmp_path / "one.jsonl"),
            from_server(port, rows),
        ]
    for answer in answers:
        assert list(answer.case) == [case, case]
        assert all(map(str.startswith, answer.notes, causes))


def test_a_table_that_has_lost_a_column_is_refused(model):
    frame = pd.DataFrame([FULL_ROW])
    with pytest.raises(UserError, match=r"no column 'first_day'.* add it as an empty column"):
        model.predict(frame.drop(columns="first_day"))
    with pytest.raises(UserError, match=r"no column 'note'.* If 'Free_Text', which is not read"):
        model.predict(frame.rename(columns={"note": "Free_Text"}))
    assert model.predict(frame.drop(columns="note").assign(age=7)).cases == ["missing_words"]


def test_labels_come_back_in_the_type_that_training_had(model):
    predictions = model.predict([FULL_ROW, dict.fromkeys(COLUMNS)])
    assert predictions.labels == [predictions.probabilities[0].argmax(), None]
    assert type(predictions.labels[0]) is int
    assert predictions.to_pandas().prediction.dtype == "Int64"
    assert predictions.to_arrow()["prediction"].type == pa.int64()


def test_a_dict_records_and_a_series_are_tables(models):
    model = models["run"]
    frame = pd.DataFrame([FULL_ROW, FULL_ROW | {"note": "a farm", "load": 40}], index=[7, 3])
    expected = model.predict(frame).probabilities
    assert np.ptp(expected, axis=0).max() > 1e-4
    for form in "dict", "list", "series", "records":
        np.testing.assert_array_equal(model.predict(frame.to_dict(form)).probabilities, expected)
    for row in frame.loc[3], frame.loc[3].to_dict():
        np.testing.assert_array_equal(model.predict(row).probabilities, expected[1:])
    assert list(model.predict(frame.loc[3]).to_pandas().index) == [3]
    only_notes = model.predict(frame.note).to_pandas()
    assert only_notes.case.to_dict() == dict.fromkeys([7, 3], "missing_facts_wave")
    assert model.predict({"wave": [0.5, 0.5]}).cases == ["missing_words_facts"]
    with pytest.raises(UserError, match="equally long"):
        model.predict({"note": ["rain"], "wave": [[1, 2], [3, 4]]})


def test_train_copies_only_the_columns_that_it_reads_and_warns(trained):
    (copy,) = trained.folder.glob("run/data-*/train.arrow")
    assert pa.ipc.open_stream(copy).schema.names == [*COLUMNS, "label"]
    assert b"Secret Road" not in copy.read_bytes()
    for phrase in "unread columns: 'home_address'", "were too long", "Texts cut":
        assert any(phrase in note for note in trained.warned), phrase


def test_predict_writes_the_format_of_the_suffix_and_replaces_only_its_own_files(
    trained, tmp_path, monkeypatch, capsys
):
    model = trained.models["export"]
    monkeypatch.setattr(opening, "load", lambda *_: model)
    rows = [{"id": "=1+1", "note": "rain"}, {"id": "b", "note": "猫"}]
    table = write_csv(tmp_path / "new.csv", rows)
    command = ["predict", f"--workdir={trained.folder}/export", f"--input={table}"]
    expected = model.predict(rows).to_arrow().to_pylist()
    readers = {
        ".parquet": lambda path: pq.read_table(path).to_pylist(),
        ".jsonl": lambda path: [json.loads(line) for line in path.read_text().splitlines()],
    }
    for suffix, read in readers.items():
        output = tmp_path / f"out{suffix}"
        assert [main.run([*command, f"--output={output}"]) for _ in range(2)] == [0, 0]
        first, second = read(output)
        assert first == pytest.approx({"id": "=1+1"} | expected[0], abs=1e-6)
        assert second == {"id": "b"} | expected[1] | dict.fromkeys(["p_0", "p_1", "p_2"])

    assert main.run([*command, f"--output={tmp_path}/out.csv"]) == 0
    first, second = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (first["id"], second["notes"]) == ("'=1+1", expected[1]["notes"])

    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "mine.parquet")
    write_json_lines(tmp_path / "mine.jsonl", rows)
    for name, cause in [
        ("mine.parquet", "Only an earlier output"),
        ("mine.jsonl", "Only an earlier output"),
        ("out.xlsx", "cannot be written as a .xlsx file"),
        ("out.csv.gz", "cannot be written as a .gz file"),
    ]:
        assert main.run([*command, f"--output={tmp_path / name}"]) == 1
        assert cause in capsys.readouterr().err


def test_requests_give_features_as_lists_and_never_as_paths(models, tmp_path):
    np.save(tmp_path / "wave.npy", [1.0, 2.0])
    with using.serving(models["export"]) as port:
        for cell, cause in [
            (str(tmp_path / "wave.npy"), "must be a list of numbers"),
            ({"path": str(tmp_path / "wave.npy")}, "must be a list of numbers"),
            ([1, 2, 3], "are 3 wide, not 2"),
        ]:
            status, reply = using.ask(port, body={"rows": [{"wave": cell}]})
            assert status == 422 and cause in reply["detail"]
        hidden = {"rows": [{"wave": "junk", "load": 1}], "hide": ["wave"]}
        assert using.ask(port, body=hidden)[1]["predictions"][0]["case"] == "missing_words_wave"
        operation = using.ask(port, "/openapi.json")[1]["paths"]["/predict"]["post"]
    request = operation["requestBody"]["content"]["application/json"]["schema"]
    cells = request["properties"]["rows"]["items"]["properties"]
    assert list(cells) == list(COLUMNS) and "$ref" not in json.dumps(operation)
    assert sorted(cells["temp"]["type"]) == ["boolean", "null", "number", "string"]
    assert cells["wave"]["anyOf"][0]["items"]["anyOf"][1]["maxItems"] == 2  # The page goes by this.


def test_a_marker_that_an_earlier_run_read_as_a_number_stays_one(tmp_path):
    table = {"temp": [-999.0, 20.5, 31.5], "load": [1.0, 2.0, 3.0], "label": list("abb")}
    pq.write_table(pa.table(table), tmp_path / "train.parquet")
    settings = DataSettings(
        path=str(tmp_path), inputs="facts=table:temp+load", missing_markers="-999.0"
    )
    source = open_source(settings, rules_version=2)
    values = [(row.where, row.inputs["facts"]) for row in source.rows("train")]
    assert values[0][1] == ("-999", "1")  # As in the fingerprints of stored runs.
    assert "equal a marker are read as values: 1 in 'temp'" in source.notes()[-1]

    facts = TableModality("facts", ("temp", "load"))
    preprocessor = Preprocessor((facts,), DataRules(fitted=(("facts", facts.fit(values * 5)),)))
    reader = row_reader(settings, preprocessor, settings.modalities)
    for marker in -999, -999.0, "-999.0":
        assert reader.read({"facts": [marker, marker]}).values == {"facts": ("-999", "")}
