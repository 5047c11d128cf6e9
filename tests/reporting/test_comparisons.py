"""Chosen baselines and metrics, published scores, confusion matrices and damaged results."""

import dataclasses
import json

import numpy as np
import pytest
from sklearn import metrics as reference

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.experiments import grid
from mmprompt_jax.reporting import bootstrap, confusion, paper, report, sweep_figures
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.training_rows import TrainingRows, guesses_by_case
from tests.reporting import made_up

KINDS = {"prompt.kind": ["none", "attention", "input"]}
COMPLETE = {"missing.val.rate": 0, "missing.test.rate": 0}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    monkeypatch.setattr(sweep_figures, "robustness_curves", lambda groups, names: [])


def table_of(sweep, name, against=None):
    parts = report.of_sweep(sweep.workdir, against).parts
    tables = [x for x in parts if x.name == name and not isinstance(x, Figure)]
    return [dict(zip(x.header, row, strict=True)) for x in tables for row in x.rows]


@pytest.mark.parametrize(
    ("against", "pairs"),
    [
        ({"prompt.kind": "input"}, [(0, 4), (1, 5), (2, 4), (3, 5)]),
        ({"method": "Attention-level"}, [(0, 2), (1, 3), (4, 2), (5, 3)]),
        ({"optimizer.head.learning_rate": "1e-3"}, [(0, 1), (2, 3), (4, 5)]),
        (
            {"prompt.kind": "input", "optimizer.head.learning_rate": 0.01},
            [(n, 4) for n in (0, 1, 2, 3, 5)],
        ),
    ],
)
def test_any_cell_can_be_the_baseline(against, pairs, tmp_path):
    axes = KINDS | {"optimizer.head.learning_rate": [1e-2, 1e-3]}
    sweep = made_up.sweep("demo", tmp_path, axes=axes)
    scores = [100 * run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs]
    found = [row["Difference"] for row in table_of(sweep, "against_baseline", against)]
    assert found == [f"{scores[a] - scores[b]:+z.2f}" for a, b in pairs]


def test_a_grid_names_its_baseline_and_the_command_overrides_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})
    (config := tmp_path / "grid.py").write_text(
        "from mmprompt_jax import load_config\nfrom mmprompt_jax.experiments import Layout\n"
        "LAYOUT = Layout(against={'prompt.kind': 'input'})\n"
        "def get_config(): return load_config('demo')\n"
    )
    narrow = made_up.sweep(config, tmp_path / "two", axes={"prompt.kind": ["none", "attention"]})
    assert [x["Baseline"] for x in table_of(narrow, "against_baseline")] == ["No prompts"]
    sweep = made_up.sweep(config, tmp_path / "all", axes=KINDS)
    assert [x["Baseline"] for x in table_of(sweep, "against_baseline")] == ["Input-level"] * 2

    command = ["report", f"--workdir={tmp_path / 'all'}"]
    assert main.run([*command, "--against=prompt.kind=attention"]) == 0
    assert (tmp_path / "all/tables/against_baseline.md").read_text().count("Attention-level") == 2
    for wrong, said in ("prompt.kind=deep", "method=Input-level"), ("input", "takes KEY=VALUE"):
        assert main.run([*command, f"--against={wrong}"]) == 1
        assert said in capsys.readouterr().err


def test_scores_by_different_metrics_are_in_their_units_and_never_compared(tmp_path):
    sweep = made_up.sweep("mmimdb", tmp_path, COMPLETE, {"train.metric": ["macro_ap", "loss"]})
    stored = CaseLogits.load(sweep.runs[0].folder, "test")
    score = reference.average_precision_score(
        stored.index.labels, stored.select(stored.index.cases)
    )
    first, second = table_of(sweep, "scores")
    assert (first["Metric"], first["Input-level"]) == ("macro-AP (%)", f"{100 * score:.2f}")
    assert second["Metric"] == "loss (lower is better)"
    assert not table_of(sweep, "against_baseline", {"train.metric": "loss"})


def test_a_cell_of_a_shared_run_gets_its_thresholds_from_the_training_rows(tmp_path):
    axes = {"calibration.priors": [True, False], "calibration.thresholds": [False, True]}
    sweep = made_up.sweep("mmimdb", tmp_path, COMPLETE | {"train.metric": "macro_ap"}, axes)
    (run,) = sweep.shard_runs
    stored = CaseLogits.load(run.folder, "test")
    stored.save(run.folder, "val")
    with pytest.raises(UserError, match=r"needs the run's training_rows\.npz"):
        report.of_sweep(sweep.workdir)
    train = dataclasses.replace(stored.index, labels=np.arange(60)[:, None] < [6, 45, 0])
    TrainingRows({}, 60, guesses_by_case(made_up.TASKS["mmimdb"], train, 3)).save(run.folder)
    said = stored.select(stored.index.cases) + 0.5 * np.log([9, 1 / 3, 1]) > 0
    expected = reference.f1_score(stored.index.labels, said, average="macro")
    assert table_of(sweep, "cases")[0]["Calibrated"] == f"{100 * expected:.2f}"


def test_published_scores_stand_beside_ours_in_their_own_metric(tmp_path):
    sweep = made_up.sweep("methods/ragpt", tmp_path, {"missing.train.type": "text"})
    ours = sweep.runs[0].folder.read_json("results.json")["metrics"]["test"]["all"]
    assert [(x["Metric"], x["Here"], x["Published"]) for x in table_of(sweep, "published")] == [
        ("micro-F1 (%)", f"{100 * ours['micro_f1']:.2f}", "55.16"),
        ("macro-F1 (%)", f"{100 * ours['macro_f1']:.2f}", "36.19"),
    ]


@pytest.mark.parametrize(
    ("config", "changes", "expected"),
    [
        ("dcp", {"seed": 2, "backbone.name": "/weights/clip-vit-base-patch16"}, [0.5142]),
        ("mora", {"data.name": "hateful_memes"}, [0.7015]),
        ("dpl", {}, [0.5548]),
        ("dpl", {"dcp.enabled": False}, []),
        ("aoept", {}, [0.3746, 0.4223, 0.3989]),
        ("dcp", {"backbone.name": "openai/clip-vit-base-patch32"}, []),
        ("dcp", {"missing.test.rate": 0.5}, []),
        ("mora", {"mora.rank": 2}, []),
        ("aoept", {"train.epochs": 3}, []),
        ("compare", {}, []),
    ],
)
def test_published_scores_are_only_for_the_authors_settings(config, changes, expected):
    cells = [cell.settings for cell in grid.expand(f"methods/{config}", changes).cells]
    assert [x[1] for cell in cells for x in paper.later_scores(cell)] == pytest.approx(expected)
    assert not any(map(paper.score, cells))


@pytest.mark.parametrize("size", [3, 40])
def test_the_confusion_matrix_is_scikit_learns_and_folds_the_least_confused_classes(size):
    rng = np.random.default_rng(0)
    names = ("$\\oops{$ <b>\n猫" + "x" * 99, *map(str, range(1, size)))
    labels = rng.integers(size, size=900)
    predicted = np.where(labels < 20, rng.integers(min(size, 20), size=900), labels)
    task = Task("single_label", names, "accuracy")
    figure, table, *pairs = confusion.parts(task, np.eye(size)[predicted], labels)
    expected = reference.confusion_matrix(labels.clip(max=20), predicted.clip(max=20))
    assert [list(map(int, row[1:])) for row in table.rows] == expected.tolist()
    assert figure.counts.tolist() == expected.tolist() and table.rows[0][0] == f"1. {names[0]}"
    if size == 3:
        assert not pairs and figure.render()["png"].startswith(b"\x89PNG")
    else:
        assert int(pairs[0].rows[0][2]) == (expected - np.diag(np.diag(expected))).max()


def test_each_of_several_labels_has_its_four_counts():
    stored = made_up.case_logits(task := made_up.TASKS["mmimdb"], np.random.default_rng(0))
    logits, labels = stored.select(stored.index.cases), stored.index.labels
    (table,) = confusion.parts(task, logits, labels)
    expected = reference.multilabel_confusion_matrix(labels, logits >= 0).reshape(-1, 4)
    assert [list(map(int, x[1:])) for x in table.rows] == expected[:, [3, 1, 2, 0]].tolist()


def test_results_that_were_edited_out_of_shape_are_refused_by_key(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, {"train.test": False}, {"seed": [0]})
    path = sweep.runs[0].folder.path / "results.json"
    whole = json.loads(path.read_text())
    for edit, said in [
        ({"parameters": {"trainable": 1}}, "parameters.frozen is missing"),
        ({"val": {"all": "high"}}, 'val.all cannot be "high"'),
        ({"val": {"all": 0.5}}, "val.complete is missing"),
        ({"test": {}}, "counts.test is missing"),
        ({"checkpoint": 3}, "checkpoint cannot be 3"),
        ({"case_alone": {"val": []}}, r"case_alone.val cannot be \[\]"),
    ]:
        path.write_text(json.dumps(whole | edit))
        for workdir in (tmp_path, path.parent):
            with pytest.raises(UserError, match=f"results.json is damaged: {said}"):
                report.report(workdir)
