"""An input may have a name that a batch, a memory or an encoder also uses."""

import jax
import numpy as np
import pytest

import mmprompt_jax
from mmprompt_jax.exporting import export as exporting
from tests import tiny
from tests.data_pipelines.samples import write_csv

TABLES = ("item", "case", "weight", "label", "unread", "inputs", "class_weights", "choices")
WORDS = ("dawn", "rain")


def config(folder, inputs, **changes):
    overrides = {
        "data.path": str(folder),
        "data.inputs": inputs,
        "data.max_text_length": 4,
        "backbone.text": str(tiny.ROOT / "tests/reference/towers/bert"),
        "missing.resample": False,
        "train.batch_size": 24,
        "train.epochs": 1,
        "runtime.max_shapes": 1,
    }
    return mmprompt_jax.load_config("recipes/fast", overrides | changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both the text and the number tell the label."""
    folder = tmp_path_factory.mktemp("names")
    for split, numbers in ("train", range(24)), ("val", range(24, 32)), ("test", range(32, 40)):
        rows = [
            {"words": WORDS[n % 2], "x": n % 2 + n / 400, "label": "ab"[n % 2]} for n in numbers
        ]
        write_csv(folder / f"{split}.csv", rows)
    return folder


@pytest.mark.long
def test_each_input_alone_predicts_the_label_from_a_run_and_from_its_export(folder, tmp_path):
    inputs = ",".join(["joint=text:words", *(f"{name}=table:x" for name in TABLES)])
    mmprompt_jax.train(config(folder, inputs), tmp_path / "run")
    exporting.export(tmp_path / "run", tmp_path / "export")
    run, export = mmprompt_jax.load(tmp_path / "run"), mmprompt_jax.load(tmp_path / "export")
    values = {"joint": list(WORDS)} | {name: [{"x": 0.03}, {"x": 1.03}] for name in TABLES}
    for name, pair in values.items():
        predictions = run.predict(inputs={name: pair})
        assert list(predictions.labels) == ["a", "b"], name
        exported = export.predict(inputs={name: pair})
        np.testing.assert_allclose(exported.probabilities, predictions.probabilities, atol=1e-5)


def test_a_users_loop_keeps_its_labels_and_weights_and_can_replace_an_input(folder):
    inputs = "memory=text:words,weight=table:x,class_weights=table:x"
    prompted = {"head.experts": False, "prompt.kind": "input"}
    setup = mmprompt_jax.Setup(config(folder, inputs, **prompted))
    assert set(setup.trainable["prompts"]) == {"memory"}
    (batch,) = setup.batches()
    np.testing.assert_allclose(batch["weight"], 1 / 24)
    numbers = batch["inputs"]["weight"]["numbers"]
    np.testing.assert_array_equal(numbers[:, 0] > 0, batch["label"])
    np.testing.assert_array_equal(batch["class_weights"]["numbers"], numbers)

    loss = jax.jit(setup.loss)
    negated = batch | {"class_weights": batch["class_weights"] | {"numbers": -numbers}}
    before, after = (loss(setup.trainable, setup.frozen, each) for each in (batch, negated))
    assert abs(before - after) > 1e-5
