"""What each release stored still predicts, reports and resumes. See stored/README.md."""

import csv
import json
import pathlib
import shutil
import tarfile

import numpy as np
import pytest
from scipy import special

import mmprompt_jax

pytestmark = pytest.mark.long

STORED = pathlib.Path(__file__).parent / "stored"
# By the release's folder among the unpacked archives. The first release's files are at the top.
EXPECTED = {
    "": json.loads((STORED / "expected.json").read_text()),
    "0.2.0": json.loads((STORED / "expected-0.2.0.json").read_text()),
}
FIRST, SECOND = EXPECTED.values()
INPUTS = FIRST["inputs"] | SECOND["inputs"]
RUNS = FIRST["runs"] | SECOND["runs"]
TRAINED = [name for name, run in RUNS.items() if "config" in run]
PREPARED = [name for name, run in RUNS.items() if "prepared" in run]
each_release = pytest.mark.parametrize("release", EXPECTED, ids=["0.1.0", "0.2.0"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for name in ("runs.tar.xz", "runs-0.2.0.tar.xz"):
        with tarfile.open(STORED / name) as archive:
            archive.extractall(folder, filter="data")
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"@ROOT@", bytes(folder)))
    return folder


@pytest.fixture
def copy(root, tmp_path):
    """Each test gets a run as it was stored, whatever another test's migration wrote."""
    return lambda name: shutil.copytree(root / name, tmp_path / name)


def placed(values, root):
    return json.loads(json.dumps(values).replace("@ROOT@", str(root)))


def assert_predicts(workdir, expected, root, tolerance=1e-5, overrides=None):
    inputs = placed(INPUTS[expected["inputs"]], root)
    for column in inputs.get("features", {}).values():
        column[:] = [frames and np.array(frames) for frames in column]
    predictions = mmprompt_jax.load(workdir, overrides).predict(**inputs)
    assert list(predictions.classes) == expected["classes"]
    assert predictions.cases == expected["cases"]
    if workdir.name == "regression":
        np.testing.assert_allclose(predictions.labels, expected["labels"], rtol=0, atol=tolerance)
    else:
        assert predictions.labels == expected["labels"]
        np.testing.assert_allclose(
            predictions.probabilities, expected["probabilities"], rtol=0, atol=tolerance
        )
    return predictions


def assert_scores(results, expected):
    assert results["best_step"] == expected["best_step"]
    assert results["test"]["all"] == pytest.approx(expected["test"]["all"], abs=1e-5)


def reported(workdir):
    assert "<table" in mmprompt_jax.report(workdir).read_text()
    with open(workdir / "results.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def checkpoints(workdir):
    files = (path for path in workdir.glob("**/checkpoints/**/*") if path.is_file())
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_or_export_predicts_as_it_did_in_every_case(name, root, copy, tmp_path):
    # This run did not record its class weights, and would find them in other tests' prepared data.
    overrides = {"data.cache_dir": str(tmp_path / "empty")} if name == "balanced" else None
    assert_predicts(copy(name), RUNS[name], root, overrides=overrides)


def test_repeating_train_takes_the_class_weights_out_of_the_first_releases_probabilities(
    root, copy
):
    workdir, stored = copy("balanced"), RUNS["balanced"]
    cases = [["complete", "missing_text", "missing_image"].index(case) for case in stored["cases"]]

    def logits(probabilities, temperatures_name):
        temperatures = json.loads((workdir / "calibration.json").read_text())[temperatures_name]
        return special.logit(probabilities) * np.take(temperatures, cases)[:, None]

    weighted = logits(stored["probabilities"], "temperatures")
    config = mmprompt_jax.load_config("recipes/lora", placed(stored["overrides"], root))
    mmprompt_jax.train(config, workdir)
    predictions = assert_predicts(workdir, SECOND["upgraded"], root)

    with open(root / "data/several/train.csv") as file:
        labels = [row["label"].split("|") for row in csv.DictReader(file)]
    positives = np.array([sum(name in row for row in labels) for name in stored["classes"]])
    log_weights = config.loss.balance * np.log((len(labels) - positives) / positives)
    unweighted = logits(predictions.probabilities, "unweighted_temperatures")
    np.testing.assert_allclose(unweighted, weighted - log_weights, rtol=0, atol=1e-4)
    assert predictions.labels == stored["labels"]


@pytest.mark.parametrize("name", TRAINED)
def test_a_finished_run_reports_and_is_not_trained_again(name, root, copy):
    """The data is prepared anew here, and `train` would refuse it with another fingerprint."""
    workdir, expected = copy(name), RUNS[name]
    before = checkpoints(workdir)
    (row,) = reported(workdir)
    assert float(row["score"]) == pytest.approx(expected["test"]["all"], abs=1e-5)

    overrides = placed(expected["overrides"], root)
    if name in FIRST["runs"] and expected["config"] == "qap/table":  # The changelog's upgrade step.
        overrides["optimizer.prompts.learning_rate"] = 3e-4
    name = expected["config"].replace("recipes/best", "recipes/lora")  # And another.
    if name == "recipes/fast":  # And a third.
        overrides = {
            "head.kernel": True,
            "head.stack": False,
            "data.max_text_length": 128,
        } | overrides
    if workdir.name == "adapted":  # And the one for prompts on towers.
        overrides = {"prompt.first_layer": 0, "prompt.start": "paper"} | overrides
    config = mmprompt_jax.load_config(name, overrides)
    assert_scores(mmprompt_jax.train(config, workdir), expected)
    assert before and checkpoints(workdir) == before


@pytest.mark.parametrize(("name", "state"), [("imported", "imported"), ("stopped", "started")])
def test_a_run_without_results_reports_its_state(name, state, copy):
    assert [row["state"] for row in reported(copy(name))] == [state]


@each_release
def test_a_stored_sweep_reports_and_trains_nothing(release, root, copy):
    workdir, expected = copy(pathlib.Path(release, "sweep")), EXPECTED[release]["sweep"]
    before = checkpoints(workdir)
    for row, former in zip(reported(workdir), expected["table"], strict=True):
        for column in (*expected["axes"], "run", "state", "trainable_parameters"):
            assert row[column] == former[column]
        for column in ("score", "loss"):
            assert float(row[column]) == pytest.approx(float(former[column]), abs=1e-5)

    overrides = placed(expected["overrides"], root)
    outcome = mmprompt_jax.sweep("table", workdir, overrides, expected["axes"])
    assert (outcome.trained, outcome.failed) == ([], {})
    assert set(outcome.skipped) == {row["run"] for row in expected["table"]}
    assert before and checkpoints(workdir) == before


@each_release
def test_a_stopped_run_resumes_to_the_end_that_the_release_reached(release, root, copy):
    workdir, expected = copy(pathlib.Path(release, "stopped")), EXPECTED[release]["resumed"]
    config = mmprompt_jax.load_config("table", placed(expected["overrides"], root))
    results = mmprompt_jax.train(config, workdir)

    assert results["resumed_from_step"] == expected["resumed_from_step"]
    assert_scores(results, expected)
    # The steps of AdamW compound the rounding, which differs between processors.
    losses = json.loads((workdir / "history.json").read_text())["losses"]
    np.testing.assert_allclose(losses, expected["losses"], rtol=0, atol=1e-4)
    assert_predicts(workdir, expected, root, tolerance=1e-4)


def test_prepared_data_is_scored_without_being_prepared_again(copy):
    workdir, cache = copy("prompts"), copy("prepared")
    shutil.rmtree(workdir / "logits")
    before = list(cache.glob("table-*"))
    results = mmprompt_jax.evaluate(workdir, overrides={"data.cache_dir": str(cache)})
    assert results["test"] == RUNS["prompts"]["test"]
    assert len(before) == 1 and list(cache.glob("table-*")) == before


@pytest.mark.parametrize("name", PREPARED)
def test_prepared_data_of_format_2_is_found_by_its_key_and_gives_the_same_logits(name, copy):
    workdir, cache = copy(name), copy("0.2.0/prepared")
    stored_logits = np.load(workdir / "logits/test.npz")["logits"]
    shutil.rmtree(workdir / "logits")
    before = sorted(cache.glob("table-*"))
    results = mmprompt_jax.evaluate(workdir, overrides={"data.cache_dir": str(cache)})

    assert sorted(cache.glob("table-*")) == before
    # A receipt names the folder that a request was given.
    receipts = [json.loads(path.read_text()) for path in cache.glob("receipts/*.json")]
    assert {receipt["name"] for receipt in receipts} == {RUNS[name]["prepared"]}
    assert results["test"] == pytest.approx(RUNS[name]["test"], abs=1e-5)
    logits = np.load(workdir / "logits/test.npz")["logits"]
    np.testing.assert_allclose(logits, stored_logits, rtol=1e-5, atol=1e-5)
