import dataclasses
import json
import shutil

import numpy as np
import pytest

import mmprompt_jax
from data_pipelines.dataset import IMAGE_TEXT, UNKNOWN_ANSWER
from data_pipelines.errors import UserError
from mmprompt_jax.config import schema
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.every_case import sample_combinations
from mmprompt_jax.evaluation.held_out import HeldOut
from mmprompt_jax.runs import out_of_fold
from mmprompt_jax.runs.calibration import Calibration, adjust
from mmprompt_jax.runs.folder import Manifest, RunFolder
from mmprompt_jax.tasks import metrics, objectives
from tests.evaluation import generated
from tests.evaluation.generated import TASKS

SINGLE, REGRESSION = TASKS["single_label"], TASKS["regression"]


def covered_and_sizes(conformal, task, stored, case, coverage=0.9, weights=(), calibration=None):
    cases = np.full(len(stored.index), case)
    logits = adjust(stored.select(cases), cases, weights, calibration)
    labels, predicted = stored.index.labels, objectives.decide(task, logits.for_decisions)
    if task.kind == "regression":
        low, high = conformal.intervals(task, logits, cases, coverage).T
        assert ((low <= predicted) & (predicted <= high)).all()
        return ((low <= labels) & (labels <= high)).mean(), (high - low).mean()
    sets = conformal.sets(task, logits, cases, coverage)
    assert sets.any(1).all() and (sets >= metrics.flags(task, predicted)).all()
    return (sets >= metrics.flags(task, labels)).all(1).mean(), sets.sum(1).mean()


@pytest.mark.parametrize("kind", TASKS)
def test_each_case_is_covered_as_theory_says_by_few_rows_and_absence_widens(kind):
    task, rng = TASKS[kind], np.random.default_rng(0)
    found = []
    for _ in range(150):
        val, test = generated.logits(task, rng, 24), generated.logits(task, rng, 100)
        conformal = Conformal.fit(generated.held_out(task, val))
        found.append([covered_and_sizes(conformal, task, test, case) for case in range(3)])
    coverages, sizes = np.mean(found, axis=0).T
    # The rank is ⌈25 · 0.9⌉ = 23. One rank more or less would give 0.96 or 0.88.
    assert coverages == pytest.approx([23 / 25] * 3, abs=0.017)
    assert sizes[0] < sizes[2] < sizes[1]


def test_an_interval_is_the_ranked_error_and_a_coverage_between_levels_is_rounded_up():
    stored = generated.logits(REGRESSION, np.random.default_rng(0), 199)
    conformal = Conformal.fit(generated.held_out(REGRESSION, stored))
    errors = np.sort(np.abs(10 + 3 * stored.logits[:, 1, 0] - stored.index.labels))
    logits = adjust(np.array([[2.0]]), np.array([1]), (), None)
    for coverage, rank in [(0.9, 180), (0.57, 114), (0.901, 182), (0.975, 195), (0.995, 199)]:
        (interval,) = conformal.intervals(REGRESSION, logits, np.array([1]), coverage)
        radius = generated.rounded_up(errors[rank - 1])
        assert interval == pytest.approx([16 - radius, 16 + radius])


@pytest.mark.parametrize("decimals", [2, -1])  # Rounded to tens, some prices are 0.
def test_cheap_and_dear_rows_of_a_skewed_label_are_covered_alike_and_never_below_zero(decimals):
    def prices(stored):
        labels = np.exp(2 + stored.index.labels / 4).round(decimals)
        predicted = np.exp(2 + (10 + 3 * stored.logits) / 4)
        index = dataclasses.replace(stored.index, labels=labels)
        return dataclasses.replace(stored, index=index, logits=(predicted - 10) / 3)

    rng = np.random.default_rng(0)
    val, test = (prices(generated.logits(REGRESSION, rng, 4000)) for _ in range(2))
    conformal = Conformal.fit(generated.held_out(REGRESSION, val))
    assert Conformal.from_json(json.loads(json.dumps(conformal.to_json()))) == conformal
    cases, labels = test.index.cases, test.index.labels
    logits = adjust(test.select(cases), cases, (), None)
    low, high = conformal.intervals(REGRESSION, logits, cases, 0.9).T
    by_price = ((low <= labels) & (labels <= high))[np.argsort(high)]
    assert by_price.reshape(2, -1).mean(1) == pytest.approx([0.9, 0.9], abs=0.04)
    assert low.min() >= 0


def test_sets_hold_the_decision_that_weights_and_thresholds_make_and_still_cover():
    task, rng = TASKS["multi_label"], np.random.default_rng(1)
    weights = (9.0, 1.0, 1.0, 0.2, 1.0, 1.0)
    calibration = Calibration([0.5, 2.0, 4.0], [-2.0, 3.0, 3.0, 3.0, 3.0, 3.0])
    val, test = generated.logits(task, rng, 3000), generated.logits(task, rng, 3000)
    held_out = generated.held_out(task, val, class_weights=weights, calibration=calibration)
    conformal = Conformal.fit(held_out)
    for case in range(3):
        covered, _ = covered_and_sizes(conformal, task, test, case, 0.8, weights, calibration)
        assert covered == pytest.approx(0.8, abs=0.03)


def test_what_a_mask_hides_is_never_used_and_what_it_leaves_can_be_hidden_further():
    rng = np.random.default_rng(0)
    stored = generated.logits(SINGLE, rng, 70, strengths=(1, 1, 1))
    cases = np.arange(70) % 7
    conformal = Conformal.fit(generated.held_out(SINGLE, stored, cases, inputs=3))
    assert [conformal.by_case[case].rows for case in range(7)] == [10, 20, 20, 40, 20, 40, 40]
    shows_hidden = (cases[:, None] & ~np.arange(7)) > 0
    stored.logits[shows_hidden] = rng.normal(size=(shows_hidden.sum(), 5))
    assert Conformal.fit(generated.held_out(SINGLE, stored, cases, inputs=3)) == conformal


def test_rows_that_really_lack_an_input_decide_alone_once_there_are_enough():
    for natural_rows, expected in [(99, 499), (100, 100)]:
        natural = np.repeat([0, 2], [400, natural_rows])
        stored = generated.logits(SINGLE, np.random.default_rng(0), len(natural), natural=natural)
        conformal = Conformal.fit(generated.held_out(SINGLE, stored))
        assert [conformal.by_case[case].rows for case in range(3)] == [400, 400, expected]


@pytest.mark.parametrize("kind", TASKS)
def test_with_many_inputs_a_case_without_rows_is_covered_by_the_labels_and_noted(kind):
    task, rng = TASKS[kind], np.random.default_rng(0)
    many = {"strengths": (0.8,) * 4, "leave_one_out": True}
    val = generated.logits(task, rng, 1505, natural=np.repeat([0, 3, 6], [1000, 500, 5]), **many)
    conformal = Conformal.fit(generated.held_out(task, val, inputs=4))
    rows = {case: quantiles.rows for case, quantiles in conformal.by_case.items()}
    assert rows == {0: 1000, 1: 1000, 2: 1000, 3: 500, 4: 1000, 6: 5, 8: 1000}
    notes = conformal.notes(np.array([0, 3, 4, 6, 12]), 0.9)
    assert [bool(note) for note in notes] == [False, False, False, True, True]
    for case in (0, 3, 4, 6, 12):
        test = generated.logits(task, rng, 2000, natural=case, **many)
        covered, _ = covered_and_sizes(conformal, task, test, case)
        assert 0.87 < covered <= (1 if case in (6, 12) else 0.94)


@pytest.mark.parametrize(("inputs", "size"), [(4, 300), (6, 107), (8, 24), (9, 0)])
def test_the_cases_that_lack_several_of_many_inputs_share_a_bounded_sample(inputs, size):
    natural = np.repeat([0, 1], 400)
    index = generated.logits(SINGLE, np.random.default_rng(0), 800, natural=natural).index
    positions, cases = sample_combinations(index, "abcdefghi"[:inputs])
    expected = [size * (case.bit_count() > 1) for case in range(2**inputs - 1)]
    assert np.bincount(cases, minlength=2**inputs - 1).tolist() == expected
    assert (cases[positions >= 400] % 2 == 1).all()  # No case shows what a row really lacks.


def test_a_coverage_that_there_are_too_few_rows_for_is_refused():
    stored = generated.logits(SINGLE, np.random.default_rng(0), 60)
    stored.index.labels[0] = UNKNOWN_ANSWER
    conformal = Conformal.fit(generated.held_out(SINGLE, stored, np.arange(60) % 3))
    conformal.check(np.float32(0.95))
    message = "0.96 needs at least 24 held-out rows .* complete has 19. .* up to 0.95"
    with pytest.raises(UserError, match=message):
        conformal.check(0.96)
    with pytest.raises(UserError, match="more than can be promised"):
        conformal.check(0.9999)
    for wrong in (0, 1, 90, -0.5, float("nan"), "0.9", True, None):
        with pytest.raises(UserError, match="between 0 and 1"):
            conformal.check(wrong)


def test_it_comes_back_from_json_and_a_damaged_or_newer_one_is_refused():
    stored = generated.logits(SINGLE, np.random.default_rng(0), 2000)
    conformal = Conformal.fit(generated.held_out(SINGLE, stored))
    content = json.loads(json.dumps(conformal.to_json(), allow_nan=False))
    assert Conformal.from_json(content) == conformal
    assert len(content["by_case"]["0"]["thresholds"]) == 102  # Not one for each row.
    with pytest.raises(UserError, match="newer"):
        Conformal.from_json(content | {"version": 2})
    for damage in ({"by_case": {}}, {"of_prior": None}, {"prior_logits": ["x"]}):
        with pytest.raises(UserError, match="damaged"):
            Conformal.from_json(content | damage)


@pytest.mark.parametrize(
    ("strength", "times", "rows"),
    [(1.5, None, [450, 975, 975]), (3.0, None, [150, 325, 325]), (1.5, 0.0, [150, 325, 325])],
)
def test_out_of_fold_rows_count_unless_they_are_too_good_or_have_times(
    tmp_path, strength, times, rows
):
    rng, folder = np.random.default_rng(0), RunFolder(tmp_path)
    rules = {f"missing.{split}.rate": 0.7 for split in ("train", "val")}
    manifest = Manifest(schema.to_settings(rules), SINGLE, IMAGE_TEXT, "backbone", "data", None)
    generated.logits(SINGLE, rng, 500).save(folder, "val")
    masked = np.repeat([0, 1, 2], [300, 350, 350])
    train = generated.logits(SINGLE, rng, 1000, (strength, strength / 2), natural=masked)
    if times is not None:
        index = dataclasses.replace(train.index, times=np.full(1000, times))
        train = dataclasses.replace(train, index=index)
    out_of_fold.save(folder, train)
    conformal = Conformal.fit(HeldOut.load(folder, manifest))
    assert [conformal.by_case[case].rows for case in range(3)] == rows
    if times is None:  # An estimator that is fitted on all its rows has no validation logits.
        (tmp_path / "logits/val.npz").unlink()
        assert Conformal.fit(HeldOut.load(folder, manifest)).by_case[1].rows == 650


def test_a_run_without_validation_logits_names_the_command_that_stores_them(finished_run, tmp_path):
    folder = RunFolder(shutil.copytree(finished_run, tmp_path / "a run"))
    manifest = folder.read_manifest()
    expected = Conformal.fit(HeldOut.load(folder, manifest))
    (folder.path / "logits/val.npz").unlink()
    with pytest.raises(UserError, match=f"evaluate --workdir='{folder.path}' --split=val"):
        HeldOut.load(folder, manifest)
    mmprompt_jax.evaluate(folder.path, "val")
    assert Conformal.fit(HeldOut.load(folder, manifest)) == expected
