import json

import numpy as np
import pytest
from scipy import special

from data_pipelines.errors import UserError
from mmprompt_jax.evaluation.gains import GainModel, to_collect
from mmprompt_jax.runs.calibration import adjust
from tests.evaluation import generated
from tests.evaluation.generated import TASKS

SINGLE = TASKS["single_label"]


def gains_of(model, task, logits, cases):
    cases = np.broadcast_to(cases, len(logits))
    return model.gains(task, adjust(np.array(logits, float), cases, (), None), cases)


def merit(task, logits, labels):
    if task.kind == "regression":
        return -np.abs(task.centre + task.spread * logits[:, 0] - labels)
    if task.kind == "multi_label":
        return special.expit(np.where(labels, logits, -logits)).sum(1)
    return special.softmax(logits, 1)[np.arange(len(labels)), labels]


@pytest.mark.parametrize("kind", TASKS)
def test_the_expected_gain_is_what_new_rows_gain(kind):
    task, rng = TASKS[kind], np.random.default_rng(0)
    val, test = generated.logits(task, rng, 8000), generated.logits(task, rng, 8000)
    model = GainModel.fit(generated.held_out(task, val))
    labels = test.index.labels
    for bit, case in enumerate((1, 2)):
        gains = gains_of(model, task, test.logits[:, case], case)
        assert np.isnan(gains[:, 1 - bit]).all()
        real = merit(task, test.logits[:, 0], labels) - merit(task, test.logits[:, case], labels)
        assert gains[:, bit].mean() == pytest.approx(real.mean(), rel=0.15)
        if kind != "regression":
            low, high = np.split(np.argsort(gains[:, bit]), 2)
            assert real[high].mean() > real[low].mean()


def test_the_input_to_collect_is_the_one_that_parts_the_classes_in_doubt():
    strengths = ([3, 3, 0, 0, 0], [0, 0, 3, 3, 0], [2] * 5)
    stored = generated.logits(SINGLE, np.random.default_rng(0), 2000, strengths)
    model = GainModel.fit(generated.held_out(SINGLE, stored, inputs=3))
    logits = [[5, 5, 0, 0, 0], [0, 0, 5, 5, 0], [20, 0, 0, 0, 0], [0] * 5]
    gains = gains_of(model, SINGLE, logits, [3, 3, 1, 0])
    assert to_collect(gains, "pqr") == ["p", "q", "p", None]
    assert gains[2, 0] < 1e-6  # A sure row has nothing to gain.


def test_a_regression_gains_where_the_input_helped():
    task = TASKS["regression"]
    stored = generated.logits(task, np.random.default_rng(0), 4000, (1.0, 1.0))
    is_low = stored.logits[:, 1, 0] < 0
    stored.logits[is_low, 0] = stored.logits[is_low, 1]
    model = GainModel.fit(generated.held_out(task, stored))
    low, high = gains_of(model, task, [[-4], [4]], 1)[:, 0]
    # The error's deviation falls from √1.25 to 0.5 spreads, and its mean size is √(2/π) of that.
    assert (low, high) == pytest.approx((0, 3 * (1.25**0.5 - 0.5) * (2 / np.pi) ** 0.5), abs=0.15)


def test_an_unseen_case_borrows_from_the_others_and_an_input_that_no_row_has_is_unknown():
    rng = np.random.default_rng(0)
    stored = generated.logits(SINGLE, rng, 500, (2, 0, 1, 0.5), leave_one_out=True)
    model = GainModel.fit(generated.held_out(SINGLE, stored, inputs=4))
    assert to_collect(gains_of(model, SINGLE, np.zeros((2, 5)), [7, 14]), "pqrs") == ["p", "r"]
    assert GainModel.from_json(json.loads(json.dumps(model.to_json(), allow_nan=False))) == model
    with pytest.raises(UserError, match="damaged"):
        GainModel.from_json({"version": 1, "inputs": [{}]})

    always_hidden = np.full(500, 2)
    masked = GainModel.fit(generated.held_out(SINGLE, stored, always_hidden, inputs=4))
    assert np.isnan(gains_of(masked, SINGLE, np.zeros((1, 5)), 2)).all()
    assert GainModel.from_json(masked.to_json()) == masked
