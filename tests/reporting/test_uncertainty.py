import dataclasses
import shutil

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as reference

import mmprompt_jax
from data_pipelines.dataset import IMAGE_TEXT
from mmprompt_jax.config import schema
from mmprompt_jax.evaluation import completion, without_columns
from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.reporting import importance, single_run, uncertainty
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import LABELS_TO_CHECK, Manifest, RunFolder
from tests.data_pipelines.samples import write_csv
from tests.evaluation import generated
from tests.evaluation.generated import TASKS

SINGLE = TASKS["single_label"]


def made_up_run(workdir, task, val_rows=199):
    """Returns the folder, manifest, test logits and test cases of a run that hides 70% on test."""
    rng, folder = np.random.default_rng(0), RunFolder(workdir)
    settings = schema.to_settings({"missing.val.rate": 0.0, "missing.test.rate": 0.7})
    manifest = Manifest(settings, task, IMAGE_TEXT, "backbone", "data", None)
    generated.logits(task, rng, val_rows).save(folder, "val")
    test = generated.logits(task, rng, 200)
    return folder, manifest, test, masks.cases_of(settings, test.index, IMAGE_TEXT, "test", 0)


def parts_by_name(*run):
    return {part.name: part for part in uncertainty.parts(*run)}


def test_the_coverage_of_intervals_is_counted_in_each_case(tmp_path):
    run = folder, _, test, cases = made_up_run(tmp_path, TASKS["regression"])
    val = CaseLogits.load(folder, "val")
    parts = parts_by_name(*run)
    for case, row in enumerate(parts["coverage"].rows):
        errors = np.sort(np.abs(10 + 3 * val.logits[:, case, 0] - val.index.labels))
        radius = generated.rounded_up(errors[179])
        hits = 100 * (np.abs(10 + 3 * test.logits[:, case, 0] - test.index.labels) <= radius)
        masked, width = hits[cases == case], f"{2 * radius:.4g}"
        expected = [f"{masked.mean():.1f}", width, f"{hits.mean():.1f}", width]
        assert row[1:] == ["199", str(len(masked)), *expected]
    errors = [float(row[-1]) for row in parts["setting_aside"].rows]
    assert case == 2 and errors[-1] < 0.7 * errors[0]


def test_the_least_sure_rows_are_set_aside(tmp_path):
    run = _, _, test, cases = made_up_run(tmp_path, SINGLE)
    probabilities = special.softmax(test.select(cases), 1)
    limit = np.sort(probabilities.max(1))[40]
    kept = probabilities.max(1) >= limit
    accuracy = reference.accuracy_score(test.index.labels[kept], probabilities[kept].argmax(1))
    row = parts_by_name(*run)["setting_aside"].rows[2]
    assert row == ["20%", "160", f"{limit:.3g}", f"{100 * accuracy:.2f}"]


@pytest.mark.parametrize("kind", TASKS)
def test_every_task_gets_every_part_and_completing_all_rows_gives_the_complete_score(
    kind, tmp_path
):
    run = _, manifest, test, _ = made_up_run(tmp_path, TASKS[kind])
    parts = parts_by_name(*run)
    assert list(parts) == ["coverage", "setting_aside", "collecting"]
    assert all(80 < float(row[5]) < 97 for row in parts["coverage"].rows)
    ours, at_random = (series.y for series in parts["collecting"].panels[0].series)
    complete = test.summarize(manifest.task, IMAGE_TEXT, test.index.cases)["scores"]["all"]
    assert ours[0] == at_random[0]
    assert (
        ours[-1] == at_random[-1] == pytest.approx(complete * (1 if kind == "regression" else 100))
    )


def test_the_rows_with_the_most_expected_gain_are_completed_first():
    test = generated.logits(
        SINGLE, np.random.default_rng(0), 120, natural=np.repeat([2, 0], [20, 100])
    )
    cases = np.repeat([2, 1, 2], [20, 50, 50])
    model = GainModel(({}, {}), ((3.0,) * 5, (1.0,) * 5))
    curves = completion.curves(
        generated.held_out(SINGLE, test), model, test, np.tile(cases, (200, 1))
    )

    doubts = 1 - (special.softmax(test.select(cases), 1) ** 2).sum(1)
    gains = doubts * np.repeat([0, 3, 1], [20, 50, 50])  # The first 20 have no more to give.
    completed = np.where(gains >= np.sort(gains)[-20], 0, cases)
    expected = reference.accuracy_score(test.index.labels, test.select(completed).argmax(1))
    assert curves[completion.BY_GAIN][2] == pytest.approx(expected)
    at_random = curves[completion.AT_RANDOM].mean(1)
    assert at_random == pytest.approx(np.linspace(at_random[0], at_random[-1], 11), abs=0.005)


def test_the_report_says_why_it_shows_no_coverage(tmp_path):
    run = made_up_run(tmp_path, SINGLE, val_rows=8)
    parts = parts_by_name(*run)
    assert list(parts) == ["coverage", "setting_aside"] and not parts["coverage"].rows
    assert "needs at least 9 held-out rows" in parts["coverage"].notes[0]
    shutil.rmtree(tmp_path / "logits")
    (remark,) = parts_by_name(*run).values()
    assert "--split=val" in remark.notes[0]


@pytest.mark.parametrize("kind", ["single_label", "regression"])
def test_the_inputs_are_ranked_by_what_the_score_loses(kind, tmp_path):
    folder, manifest, *_ = made_up_run(tmp_path, TASKS[kind])
    test = generated.logits(TASKS[kind], np.random.default_rng(0), 100, (0.3, 2.0))
    (table,) = importance.parts(folder, manifest, test, trust_code=False)
    labels = test.index.labels
    if kind == "regression":
        merits = [-reference.mean_absolute_error(labels, 10 + 3 * x) for x in test.logits.T[0]]
    else:
        merits = [100 * reference.accuracy_score(labels, x) for x in test.logits.argmax(2).T]
    assert [row[0] for row in table.rows] == ["image", "text"]
    lost = [float(row[2]) for row in table.rows]
    assert lost == pytest.approx([merits[0] - merits[2], merits[0] - merits[1]], abs=1e-4)


def test_a_column_is_scored_as_predict_does_without_it(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        {"noise": rng.normal(), "size": 5 * (n % 2) + rng.normal(), "kind": ["x", "y", ""][n % 3]}
        for n in range(96)
    ]
    labelled = [row | {"label": "ab"[n % 2]} for n, row in enumerate(rows)]
    for split, part in {
        "train": labelled[32:],
        "val": labelled[16:32],
        "test": labelled[:16],
    }.items():
        write_csv(tmp_path / f"data/{split}.csv", part)
    settings = {"data.path": str(tmp_path / "data"), "data.inputs": "facts=table:noise+size+kind"}
    settings |= {"backbone.name": "", "train.epochs": 5, "optimizer.head.learning_rate": 1e-2}
    folder = RunFolder(tmp_path / "run")
    mmprompt_jax.train(mmprompt_jax.load_config("table", settings), folder.path)
    manifest, test = folder.read_manifest(), CaseLogits.load(folder, "test")

    no_data = schema.values_of(manifest.settings) | {"data.path": str(tmp_path / "gone")}
    moved = dataclasses.replace(manifest, settings=schema.to_settings(no_data))
    (remark,) = importance.parts(folder, moved, test, trust_code=False)
    assert str(tmp_path / "gone") in remark.notes[0]
    (table,) = importance.parts(folder, manifest, test, trust_code=False)
    assert table.rows[0][0] == "size" and float(table.rows[0][2]) > 25

    stored = without_columns.column_logits(folder, moved, test, "facts", trust_code=False)
    emptied = [row | {column: None} for column in rows[0] for row in rows[:16]]
    expected = mmprompt_jax.load(folder.path).predict(inputs={"facts": emptied}).probabilities
    found = special.softmax(stored.without.reshape(-1, 2), 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_doubted_labels_are_shown_and_linked(tmp_path):
    folder, manifest, *_ = made_up_run(tmp_path, SINGLE)
    write_csv(tmp_path / LABELS_TO_CHECK, [{"id": f"r,{n}", "label": "é"} for n in range(30)])
    (table,) = single_run.parts(folder, manifest)
    assert (table.link, table.header) == (LABELS_TO_CHECK, ["id", "label"])
    assert table.rows == [[f"r,{n}", "é"] for n in range(10)]
