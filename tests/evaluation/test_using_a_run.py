import csv
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy import special

import mmprompt_jax
from data_pipelines import progress
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.prediction import prediction_table
from tests import tiny


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def model(finished_run):
    return mmprompt_jax.load(finished_run)


@pytest.fixture(scope="module")
def inputs(table):
    rows = read_csv(table / "test.csv")
    return [table / row["image"] for row in rows], [row["text"] for row in rows]


def test_predict_gives_the_probabilities_of_evaluate_in_every_case(finished_run, model, inputs):
    (images, texts), stored = inputs, np.load(finished_run / "logits/test.npz")["logits"]
    given = [{"images": images, "texts": texts}, {"images": images}, {"texts": texts}]
    for case, name in enumerate(["complete", "missing_text", "missing_image"]):
        found, expected = model.predict(**given[case]), special.softmax(stored[:, case], -1)
        assert found.cases == [name] * 17
        np.testing.assert_allclose(found.probabilities, expected, atol=1e-6)
        assert found.labels == [model.classes[n] for n in expected.argmax(-1)]


def test_every_form_of_an_image_gives_the_same_prediction(model, inputs):
    path = inputs[0][0]
    with Image.open(path) as image:
        forms = [path, str(path), path.read_bytes(), image, np.asarray(image)]
        alone = [model.predict(images=form).probabilities[0] for form in forms]
        together = model.predict(forms, [None, "", "  ", float("nan"), None]).probabilities
    np.testing.assert_allclose([*alone, *together], [alone[0]] * 10, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "got none"),
        ({"images": [None], "texts": ["a", "b"]}, "as many of each"),
        ({"texts": ["rain", ["a"]]}, "Example 1: its text is a list"),
        ({"images": ["nowhere.png"]}, "Example 0: the image nowhere.png does not exist"),
    ],
)
def test_bad_examples_are_named(model, arguments, message):
    with pytest.raises(UserError, match=message):
        model.predict(**arguments)


def test_evaluate_counts_each_example_once_at_any_type_and_rate(finished_run, model, inputs, table):
    before = (finished_run / "results.json").read_text()
    overrides = {"missing.test.type": "image", "missing.test.rate": 1.0}
    results = mmprompt_jax.evaluate(finished_run, overrides=overrides)
    counts = {"all": 17, "complete": 0, "missing_text": 0, "missing_image": 17}
    assert results["counts"]["test"] == counts
    labels = [row["label"] for row in read_csv(table / "test.csv")]
    accuracy = np.mean(np.array(model.predict(texts=inputs[1]).labels) == labels)
    assert results["test"]["all"] == pytest.approx(accuracy)
    assert results["test"]["complete"] is None
    assert (finished_run / "results.json").read_text() == before


def test_evaluate_scores_the_best_checkpoint(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    validations = json.loads((run / "history.json").read_text())["validations"]
    assert mmprompt_jax.evaluate(run, "val")["val"]["all"] == max(
        v["scores"]["all"] for v in validations
    )


def test_evaluate_on_other_data_matches_classes_by_name(finished_run, table, tmp_path):
    other, stored = (
        shutil.copytree(table, tmp_path / "other"),
        np.load(finished_run / "logits/test.npz"),
    )
    for path in other.glob("*.csv"):  # Without the first class, the others' numbers shift.
        lines = path.read_text().splitlines()
        path.write_text("\n".join(line for line in lines if not line.endswith("dawn")))
    results = mmprompt_jax.evaluate(finished_run, overrides={"data.path": str(other)})
    right = stored["logits"][:, 0].argmax(-1) == stored["labels"]
    assert results["every_case"]["test"]["complete"] == pytest.approx(
        right[stored["labels"] > 0].mean()
    )
    assert len(np.load(finished_run / "logits/test.npz")["logits"]) == 17


def test_a_run_refuses_another_backbone_and_a_changed_model(finished_run, tmp_path):
    other = tiny.write_backbone(tmp_path / "other")
    mmprompt_jax.load(finished_run, {"backbone.name": str(other)})  # A mere copy is the same one.
    tensors = load_file(other / "model.safetensors")
    tensors["vilt.layernorm.bias"][0] += 1e-3
    save_file(tensors, other / "model.safetensors")
    with pytest.raises(UserError, match="trained on another backbone"):
        mmprompt_jax.load(finished_run, {"backbone.name": str(other)})
    with pytest.raises(UserError, match=r"prompt\.kind is part of the trained model"):
        mmprompt_jax.load(finished_run, {"prompt.kind": "attention"})


def test_a_moved_run_predicts_without_tensorflow_or_its_data(finished_run, table, tmp_path):
    run, output = shutil.copytree(finished_run, tmp_path / "moved"), tmp_path / "out.csv"
    manifest = json.loads((run / "config.json").read_text())
    manifest["config"]["data"]["path"] = str(tmp_path / "gone")
    (run / "config.json").write_text(json.dumps(manifest))
    blocked = (
        "import sys; sys.modules.update(tensorflow=None, tensorflow_datasets=None, torch=None)"
    )
    program = f"{blocked}; from mmprompt_jax.cli.main import main; main()"
    arguments = ["predict", f"--workdir={run}", f"--input={table}/test.csv", f"--output={output}"]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=tiny.ROOT, check=True)

    rows = read_csv(output)
    assert list(rows[0]) == ["id", "case", "prediction", "p_dawn", "p_farm", "p_rain", "notes"]
    assert [row["id"] for row in rows] == [f"test{n}" for n in range(17)]
    expected = special.softmax(np.load(run / "logits/test.npz")["logits"][:, 0], -1)
    np.testing.assert_allclose(
        [list(map(float, list(r.values())[3:-1])) for r in rows], expected, atol=1e-6
    )


def test_skipped_rows_keep_their_place_and_the_input_is_never_overwritten(finished_run, tmp_path):
    rows, output = tmp_path / "rows.csv", tmp_path / "out.csv"
    rows.write_text("id,image,text\n=1+1,,rain\nb,gone.png,farm\nc,,dawn\n")
    command = ["predict", f"--workdir={finished_run}", f"--input={rows}"]
    assert main.run([*command, f"--output={rows}"]) == 1
    assert main.run([*command, f"--output={output}"]) == 1 and not output.exists()
    assert main.run([*command, f"--output={output}", "--config.data.bad_rows=skip"]) == 0
    found = [(row["id"], row["case"]) for row in read_csv(output)]
    assert found == [("'=1+1", "missing_image"), ("b", "skipped"), ("c", "missing_image")]


def test_a_test_split_is_never_drawn_from_changed_data(finished_run, table, tmp_path):
    data = shutil.copytree(table, tmp_path / "data")
    (data / "test.csv").unlink()
    with pytest.raises(UserError, match="could hold rows that training saw"):
        mmprompt_jax.evaluate(finished_run, overrides={"data.path": str(data)})


def test_an_empty_cell_of_a_data_frame_is_a_missing_modality(model, inputs):
    absent = type("NAType", (), {})()  # As pandas.NA is.
    found = model.predict([absent, inputs[0][0]], np.array(["rain", absent], object))
    assert found.cases == ["missing_image", "missing_text"]


def test_slow_predicting_logs_its_progress(model, table, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prediction_table, "CHUNK", 5)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.01)
    predict_rows = model.predict_rows

    def predict_slowly(*arguments, **named):
        time.sleep(0.1)
        return predict_rows(*arguments, **named)

    monkeypatch.setattr(model, "predict_rows", predict_slowly)
    with caplog.at_level("INFO", progress.__name__):
        prediction_table.predict_table(model, str(table / "test.csv"), str(tmp_path / "out.csv"))
    assert "Predicting: 14/17 rows, " in caplog.text
