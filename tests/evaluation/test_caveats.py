"""What stands beside a score, and splits in which no row is complete."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest

import mmprompt_jax
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT
from mmprompt_jax.cli import main
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.runs.training_rows import TrainingRows, guesses_by_case
from tests import tiny
from tests.reporting import made_up


def read(path):
    return list(csv.reader(path.read_text().splitlines()))


def write(path, rows):
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return path


def test_caveats_stand_in_the_output_the_results_and_the_report(
    table, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})
    data, run = shutil.copytree(table, tmp_path / "data"), tmp_path / "run"
    # Farms have only a picture, and the others only a text.
    header, *rows = read(data / "train.csv")
    for number, row in enumerate(rows):
        words = [tiny.FILLER[int(digit)] for digit in f"{number:02}"] * (1 if number % 6 else 20)
        row[1:3] = (row[1], "") if row[3] == "farm" else ("", " ".join([row[3], *words]))
    write(data / "train.csv", [header, *rows[:30]])
    write(data / "val.csv", [header, *rows[30:35]])
    copies = [
        [f"copy{n}", row[1], row[2].upper(), row[3]] for n, row in enumerate([*rows[:2], rows[32]])
    ]
    write(data / "test.csv", [header, *copies, *rows[35:]])

    assert main.run(["train", f"--workdir={run}", *tiny.flags(data, train__epochs=1)]) == 0
    trained = capsys.readouterr().out
    results = json.loads((run / "results.json").read_text())
    assert list(results["counts"]["test"].values()) == [12, 0, 4, 8]
    assert results["seen_in_training"] == {"val": 0, "test": 3}
    assert results["cut_texts"] == {"train": 5, "val": 1, "test": 3}
    assert results["case_alone"]["test"] == pytest.approx({"score": 2 / 3, "baseline": 1 / 3})
    assert main.run(["evaluate", f"--workdir={run}", "--curve"]) == 0
    for text in trained, capsys.readouterr().out, mmprompt_jax.report(run).read_text():
        assert "Training saw 3 of these 12 test rows" in text
        assert "accuracy 0.6667, and knowing nothing 0.3333" in text
        assert "5 in train, 1 in val, 3 in test" in text
    assert f"{results['test']['all']:.4f}" in trained and "simulated" not in trained


@pytest.mark.parametrize("name", ["new.csv", "train.csv", "test.csv"])
def test_a_lone_table_is_scored_whole_without_the_training_data(
    finished_run, table, tmp_path, name
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    manifest = json.loads((run / "config.json").read_text())
    manifest["config"]["data"]["path"] = str(tmp_path / "gone")
    (run / "config.json").write_text(json.dumps(manifest))
    (header, *seen), (_, *unseen) = read(table / "train.csv"), read(table / "test.csv")
    rows = [
        [x[0], str(table / x[1]), f"{x[2]} rain rain", x[3]] for x in seen[1:5:3] + unseen[1::3]
    ]
    (tmp_path / "new").mkdir()
    path = write(tmp_path / "new" / name, [header, *rows])  # Only farms, the second class.
    given = path.parent if name == "test.csv" else path
    results = mmprompt_jax.evaluate(run, "test", {"data.path": str(given), "missing.test.rate": 0})

    said = mmprompt_jax.load(run).predict([x[1] for x in rows], [x[2] for x in rows])
    assert (results["counts"]["test"]["all"], results["seen_in_training"]["test"]) == (8, 2)
    loss = -np.log(said.probabilities[:, 1]).mean()
    assert results["metrics"]["test"]["all"]["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("task", made_up.TASKS.values(), ids=made_up.TASKS)
def test_the_case_is_said_to_predict_the_label_only_where_it_does(task):
    blank = MemorySplit.of([{}] * 300, IMAGE_TEXT).index

    def case_alone(seed, tie):
        rng = np.random.default_rng(seed)
        numbers = rng.integers(2, size=300)
        labels = np.eye(3, dtype=bool)[numbers] if task.kind == "multi_label" else numbers
        cases = np.where(rng.random(300) < tie, 5 * numbers, rng.integers(7, size=300))
        index = dataclasses.replace(blank, cases=cases, labels=labels)
        keys = {"text": np.zeros(300, np.uint64)}
        rows = TrainingRows(keys, 300, guesses_by_case(task, index, 7))
        return rows.compare(task, index, keys).get("case_alone")

    assert case_alone(0, tie=1)["score"] == pytest.approx(int(task.metric != "mae"), abs=1e-9)
    assert [bool(case_alone(seed, 0.5)) for seed in range(10)] == [True] * 10
    assert [case_alone(seed, 0) for seed in range(10)] == [None] * 10
