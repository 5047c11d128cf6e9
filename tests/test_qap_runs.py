"""Whole runs of Querying as Prompt, on a tiny BERT."""

import csv
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import mmprompt_jax
from data_pipelines import missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import Dataset, FeatureSpec, Row, Task
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from tests import tiny_language
from tests.tiny_language import COLOURS, THINGS, write_csv

pytestmark = pytest.mark.long

MODALITIES = ("text", "audio", "visual")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_language.write_bert(tmp_path_factory.mktemp("bert") / "model")


class ColourQuestions(Resources):
    """Ten frames each show a thing and its colour, in any order, and the question names one."""

    def dataset(self, settings, preprocessor):
        rng, modalities, splits = np.random.default_rng(0), ("text", "visual"), {}
        questions = [preprocessor.encode(Row("", {"text": thing})).example for thing in THINGS]
        for split, count in ("train", 2000), ("val", 100), ("test", 200):
            examples, labels = [], []
            for _ in range(count):
                things, colours = rng.permutation(10), rng.integers(0, len(COLOURS), 10)
                frames = np.hstack([np.eye(10)[things], np.eye(len(COLOURS))[colours]])
                features = {"visual": 9 * frames + rng.normal(0, 0.3, frames.shape)}
                asked = rng.integers(10)
                examples.append(questions[things[asked]] | features)
                labels.append(colours[asked])
            splits[split] = MemorySplit.of(examples, modalities, np.array(labels, np.int32))
        task = Task("single_label", tuple(COLOURS), "accuracy")
        spec = FeatureSpec("visual", 10, (1.2,) * 15, (3.0,) * 15)
        return Dataset(task, modalities, splits, "colours", {}, features=(spec,))


def test_querying_finds_the_one_frame_that_the_question_names(bert, tmp_path):
    data = write_csv(tmp_path / "unread.csv", [])
    settings = {
        "data.template": "{text} [MASK]",
        "prompt.kind": "none",
        "missing.train.rate": 0.0,
        "backbone.dropout": 0.0,
        "query.gate_start": 1.0,
        "query.adapter_factor": 0,
        "optimizer.prompts.learning_rate": 1e-2,
        "optimizer.adapters.learning_rate": 1e-2,
        "train.batch_size": 40,
        "train.epochs": 10,
    }
    results = mmprompt_jax.train(
        tiny_language.config("table", data, bert, **settings), tmp_path / "run", ColourQuestions()
    )
    assert results["test"]["all"] >= 0.9
    # Chance is 0.2, and the commonest colour among the ten frames is right in 0.38.
    assert results["every_case"]["test"]["missing_visual"] < 0.3
    assert results["every_case"]["test"]["missing_text"] < 0.5


@pytest.fixture(scope="module")
def scored(bert, tmp_path_factory):
    """A regression with missing-aware prompts. Its audio and its labels are both in thousands."""
    data, rng = tmp_path_factory.mktemp("scores"), np.random.default_rng(0)
    audio, rows = {}, [["id", "text", "label", "split"]]
    (data / "visual").mkdir()
    for n in range(90):
        level = rng.uniform(-1, 1)
        audio[f"r{n}"] = 5000 + 1000 * (level + rng.normal(0, 0.1, (rng.integers(1, 15), 3)))
        np.save(data / f"visual/r{n}.npy", rng.normal(0, 1, 4))
        split = "train" if n < 64 else "val" if n < 74 else "test"
        rows.append([f"r{n}", f"{THINGS[n % 10]} [MASK]", f"{9000 + 2000 * level:.1f}", split])
    np.savez(data / "audio.npz", **audio)
    write_csv(data / "all.csv", rows)
    settings = {
        "prompt.kind": "input",
        "prompt.length": 2,
        "query.gate_start": 1.0,
        "query.adapter_factor": 0,
        "optimizer.adapters.learning_rate": 3e-2,
        "optimizer.head.learning_rate": 1e-2,
        "train.batch_size": 16,
    }
    workdir = tmp_path_factory.mktemp("scored") / "run"
    results = mmprompt_jax.train(tiny_language.config("table", data, bert, **settings), workdir)
    return data, workdir, results, rows[-16:], audio


def stored_predictions(workdir):
    folder = RunFolder(workdir)
    task, stored = folder.read_manifest().task, CaseLogits.load(folder, "test")
    return task.centre + task.spread * stored.logits[..., 0]


def test_a_regression_keeps_its_lowest_error_and_reads_unscaled_features(scored):
    _, workdir, results, _, _ = scored
    validations = json.loads((workdir / "history.json").read_text())["validations"]
    assert results["metric"] == "mae"
    assert results["val"]["all"] == min(x["scores"]["all"] for x in validations)
    # The labels are uniform over 4,000, so a constant is off by 1,000.
    assert results["test"]["all"] < 500 < results["every_case"]["test"]["missing_audio"]
    assert results["parameters"]["prompts"] == 7 * 2 * 32
    assert results["multiply_accumulates"] > 0


def test_predict_matches_evaluate_on_every_subset_of_the_modalities(scored, tmp_path):
    data, workdir, _, rows, audio = scored
    predictor = mmprompt_jax.load(shutil.copytree(workdir, tmp_path / "run"), {"data.path": "gone"})
    columns = {
        "text": [row[1] for row in rows],
        "audio": [audio[row[0]] for row in rows],
        "visual": [np.load(data / f"visual/{row[0]}.npy") for row in rows],
    }
    expected = stored_predictions(workdir)
    for case, name in enumerate(missing.case_names(MODALITIES)):
        given = {m: x for m, x in columns.items() if m not in missing.absent_in(case, MODALITIES)}
        found = predictor.predict(texts=given.pop("text", None), features=given)
        assert set(found.cases) == {name}
        np.testing.assert_allclose(found.labels, expected[:, case], atol=0.05)

    one = predictor.predict(features={"audio": jnp.asarray(columns["audio"][0])})
    assert one.labels == pytest.approx([expected[0, 0b101]], abs=0.05)

    for nothing in float("nan"), [None]:
        empty = predictor.predict(features={"audio": nothing})
        assert (empty.cases, empty.labels) == (["skipped"], [None])
        assert empty.notes == ["it has neither text nor audio nor visual"]

    for features, cause in [
        (np.ones((2, 3)), "as a dict by modality"),
        ({"audio": np.ones((2, 4))}, "the audio features are 4 wide, not 3"),
        ({"audio": np.array([1, np.nan, 1])}, r"hold nan at \[0, 1\]"),
        ({"sound": np.ones(3)}, "and not 'sound'"),
    ]:
        with pytest.raises(UserError, match=cause):
            predictor.predict(features=features)


def test_the_command_finds_features_beside_the_table_or_takes_those_given(scored, tmp_path):
    data, workdir, _, _, _ = scored
    expected, output = stored_predictions(workdir), tmp_path / "out.csv"
    command = ["predict", f"--workdir={workdir}", f"--input={data / 'all.csv'}", "--split=test"]
    for flags, case in ([], 0), ([f"--features=audio={data / 'audio.npz'}"], 4):
        assert main.run([*command, f"--output={output}", *flags]) == 0
        header, *rows = csv.reader(output.read_text().splitlines())
        assert header == ["id", "case", "prediction", "notes"]
        assert {row[1] for row in rows} == {missing.case_names(MODALITIES)[case]}
        np.testing.assert_allclose([float(row[2]) for row in rows], expected[:, case], atol=0.05)


def test_multiple_choice_learns_and_predicts_in_the_order_given(bert, tmp_path):
    """The right candidate is the one colour among things."""
    rng, rows = np.random.default_rng(0), [["text", "a0", "a1", "a2", "label", "type"]]
    for n in range(360):
        choices = list(rng.choice(THINGS, 3))
        choices[n % 3] = rng.choice(COLOURS)
        rows.append(["what", *choices, n % 3, f"Colour/{'Odd' if n % 2 else 'Even'}"])
    settings = {
        "data.template": "{question} {choice} [MASK]",
        "prompt.kind": "none",
        "backbone.dropout": 0.0,
        "optimizer.adapters.learning_rate": 2e-2,
        "train.batch_size": 6,
        "train.epochs": 1,
    }
    config = tiny_language.config("table", write_csv(tmp_path / "q.csv", rows), bert, **settings)
    results = mmprompt_jax.train(config, tmp_path / "run")
    by_type = results["by_type"]["test"]
    assert results["test"]["all"] == by_type["Colour"]["score"] == 1
    assert by_type["Colour/Odd"]["count"] + by_type["Colour/Even"]["count"] == 36
    choices = [["red", "cat", "dog"], ["hat", "cup", "blue"]]
    found = mmprompt_jax.load(tmp_path / "run").predict(texts=["what"] * 2, choices=choices)
    assert found.labels == ["a0", "a2"]
