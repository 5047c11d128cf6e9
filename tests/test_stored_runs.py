"""What the first release stored still predicts, reports and resumes. See stored/README.md."""

import csv
import json
import pathlib
import shutil
import tarfile

import numpy as np
import pytest

import mmprompt_jax

STORED = pathlib.Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())
RUNS = EXPECTED["runs"]
TRAINED = [name for name, run in RUNS.items() if "config" in run]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(STORED / "runs.tar.xz") as archive:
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


def assert_predicts(workdir, expected, root, tolerance=1e-5):
    inputs = placed(EXPECTED["inputs"][expected["inputs"]], root)
    for column in inputs.get("features", {}).values():
        column[:] = [x and np.array(x) for x in column]
    found = mmprompt_jax.load(workdir).predict(**inputs)
    assert (list(found.classes), found.cases) == (expected["classes"], expected["cases"])
    if workdir.name == "regression":
        np.testing.assert_allclose(found.labels, expected["labels"], rtol=0, atol=tolerance)
        return
    assert found.labels == expected["labels"]
    if workdir.name != "balanced":  # The release's were skewed by the class weights.
        np.testing.assert_allclose(
            found.probabilities, expected["probabilities"], rtol=0, atol=tolerance
        )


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
def test_a_stored_run_predicts_as_it_did_in_every_case(name, root, copy):
    assert_predicts(copy(name), RUNS[name], root)


@pytest.mark.parametrize("name", TRAINED)
def test_a_finished_run_reports_and_is_not_trained_again(name, root, copy):
    workdir, expected = copy(name), RUNS[name]
    before = checkpoints(workdir)
    (row,) = reported(workdir)
    assert float(row["score"]) == pytest.approx(expected["test"]["all"], abs=1e-5)

    overrides = placed(expected["overrides"], root)
    if expected["config"] == "qap/table":  # The changelog's upgrade step.
        overrides["optimizer.prompts.learning_rate"] = 3e-4
    name = expected["config"].replace("recipes/best", "recipes/lora")  # And another.
    config = mmprompt_jax.load_config(name, overrides)
    assert_scores(mmprompt_jax.train(config, workdir), expected)
    assert before and checkpoints(workdir) == before


@pytest.mark.parametrize(("name", "state"), [("imported", "imported"), ("stopped", "started")])
def test_a_run_without_results_reports_its_state(name, state, copy):
    assert [row["state"] for row in reported(copy(name))] == [state]


def test_a_stored_sweep_reports_and_trains_nothing(root, copy):
    workdir, expected = copy("sweep"), EXPECTED["sweep"]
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


def test_a_stopped_run_resumes_to_the_end_that_the_release_reached(root, copy):
    workdir, expected = copy("stopped"), EXPECTED["resumed"]
    config = mmprompt_jax.load_config("table", placed(expected["overrides"], root))
    results = mmprompt_jax.train(config, workdir)

    assert results["resumed_from_step"] == expected["resumed_from_step"]
    assert_scores(results, expected)
    # Sixteen steps of AdamW compound the rounding, which differs between processors.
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
