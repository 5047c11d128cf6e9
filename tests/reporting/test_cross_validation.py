"""Pooled scores of the folds of a sweep, against scikit-learn on the rows of all the folds."""

import csv
import dataclasses

import numpy as np
import pytest
from sklearn import metrics as reference

import mmprompt_jax
from data_pipelines.errors import UserError
from mmprompt_jax.experiments import sweep_file
from mmprompt_jax.reporting import baselines, bootstrap, cross_validation, report, results
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from tests.reporting import made_up

FOLDS = {"data.folds": 3}
KINDS = {"prompt.kind": ["none", "input"]}


def pooled_cells(sweep):
    grid, folders = sweep_file.read(sweep.workdir)
    return cross_validation.pool(list(map(results.read, grid.cells, folders)))


def held_out(run):
    """Returns a fold's labels, and its logits under the run's masks."""
    stored = CaseLogits.load(run.folder, "test")
    cases = masks.cases_of(run.settings, stored.index, ("text", "image"), "test", run.settings.seed)
    return stored.index.labels, stored.select(cases)


def joined(runs):
    return map(np.concatenate, zip(*map(held_out, runs), strict=True))


def is_right(runs):
    labels, logits = joined(runs)
    return logits.argmax(1) == labels


def test_a_seeds_score_is_that_of_all_its_held_out_rows_and_not_the_mean_of_the_folds(tmp_path):
    task = made_up.TASKS["hateful_memes"]
    sweep = made_up.sweep("demo", tmp_path, FOLDS, {"seed": [0, 1]}, task=task)
    (group,) = results.group_by_seed(pooled_cells(sweep))
    expected = []
    for runs in sweep.runs[:3], sweep.runs[3:]:
        labels, logits = joined(runs)
        expected.append(reference.roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
        by_fold = [run.folder.read_json("results.json")["test"]["all"] for run in runs]
        assert np.mean(by_fold) != pytest.approx(expected[-1])
    assert group.scores() == pytest.approx(expected)
    assert (group.seeds, group.folds, list(group.coordinates)) == (2, 3, ["method"])
    assert group.interval.low < group.interval.mean == pytest.approx(np.mean(expected))


def test_each_fold_of_a_regression_predicts_on_its_own_scale(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS, finished=0)
    errors = []
    for fold, run in enumerate(sweep.runs):
        task = dataclasses.replace(made_up.TASKS["mosei"], centre=float(fold), spread=1.0 + fold)
        made_up.finish(run, task=task)
        labels, logits = held_out(run)
        errors += list(np.abs(fold + (1 + fold) * logits[:, 0] - labels))
    (cell,) = pooled_cells(sweep)
    assert cell.summary["scores"]["all"] == pytest.approx(np.mean(errors))


def test_each_fold_is_calibrated_by_its_own_thresholds(tmp_path):
    sweep = made_up.sweep("mmimdb", tmp_path, FOLDS)
    decisions = []
    for run, threshold in zip(sweep.runs, (-1.0, 0.0, 1.5), strict=True):
        Calibration([1.0] * 3, [threshold] * 3).save(run.folder)
        decisions.append(held_out(run)[1] >= threshold)
    labels, _ = joined(sweep.runs)
    expected = reference.f1_score(labels, np.concatenate(decisions), average="macro")
    assert pooled_cells(sweep)[0].calibrated_score == pytest.approx(expected)


def test_methods_are_compared_on_the_rows_of_all_the_folds(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS, KINDS)
    groups = results.group_by_seed(pooled_cells(sweep))
    ((group, baseline, difference),) = baselines.compare(groups, {})
    gains = is_right(sweep.runs[3:]).astype(int) - is_right(sweep.runs[:3])
    assert [baseline, group] == groups
    assert difference.mean == pytest.approx(gains.mean())
    by_item = gains.reshape(-1, 2).mean(1)
    width = 2 * 1.96 * by_item.std() / len(by_item) ** 0.5
    assert difference.high - difference.low == pytest.approx(width, rel=0.15)


def test_the_rows_of_a_group_are_resampled_together():
    index = made_up.case_logits(made_up.TASKS["food101"], np.random.default_rng(0), size=8).index
    grouped = dataclasses.replace(index, groups=np.array([1, 1, 0, 0, 1, 1, 0, 0], np.uint64))
    units = bootstrap.independent_units(grouped)
    together = {frozenset(np.flatnonzero(units == unit)) for unit in units}
    assert together == {frozenset(rows) for rows in ([0, 1, 4, 5], [2, 3], [6, 7])}


def test_the_folds_caveats_are_added_up(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS)
    for run, seen in zip(sweep.runs, (0, 2, 3), strict=True):
        caveats = {"seen_in_training": {"test": seen}, "absent_classes": {"test": ["pie"]}}
        run.folder.write_json("results.json", run.folder.read_json("results.json") | caveats)
    (caveat,) = pooled_cells(sweep)[0].caveats
    assert caveat.startswith("Training saw 5 of these 60 test rows")


def test_a_seed_has_no_score_until_all_its_folds_are_finished(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS, {"seed": [0, 1]}, finished=5)
    (group,) = results.group_by_seed(pooled_cells(sweep))
    assert group.seeds == 2
    assert group.scores() == pytest.approx([is_right(sweep.runs[:3]).mean()])


def test_chosen_folds_are_shown_one_by_one(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS, {"data.fold": [0, 2]})
    groups = results.group_by_seed(pooled_cells(sweep))
    assert [(group.coordinates, group.interval) for group in groups] == [
        ({"data.fold": 0}, None),
        ({"data.fold": 2}, None),
    ]


def test_folds_that_hold_out_the_same_row_are_refused(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, FOLDS)
    CaseLogits.load(sweep.runs[0].folder, "test").save(sweep.runs[1].folder, "test")
    with pytest.raises(UserError, match="The data changed between the folds"):
        pooled_cells(sweep)


@pytest.mark.parametrize("finished", [1, 6])
def test_the_report_and_its_files_have_the_pooled_scores(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b"", "pdf": b""})
    sweep = made_up.sweep("demo", tmp_path, FOLDS, KINDS, finished=finished)
    page = mmprompt_jax.report(tmp_path).read_text()
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines()))
    assert f"{finished} of 6 finished" in page
    if finished == 1:
        assert [row["data.fold"] for row in rows] == list("012012")
        return
    assert [row["data.fold"] for row in rows] == [*"012012", "all", "all"]
    pooled = rows[-1]
    right = is_right(sweep.runs[3:])
    reach = 1.96 * right.reshape(-1, 2).mean(1).std() / 30**0.5
    low, score, high = (float(pooled[name]) for name in ("score_low", "score", "score_high"))
    assert (score, pooled["examples"], pooled["run"]) == (right.mean(), "60", "")
    assert (high - low) / 2 == pytest.approx(reach, rel=0.15)
    assert all(f"{100 * number:.2f}" in page for number in (low, score, high))
    parts = report.of_sweep(sweep.workdir).parts
    (robustness,) = (part for part in parts if part.name == "robustness")
    labels = np.concatenate([held_out(run)[0] for run in sweep.runs[3:]])
    stored = [CaseLogits.load(run.folder, "test") for run in sweep.runs[3:]]
    unmasked = np.concatenate([fold.select(fold.index.cases) for fold in stored])
    start = robustness.panels[0].series[1].y[0]
    assert start == pytest.approx(100 * reference.accuracy_score(labels, unmasked.argmax(1)))
