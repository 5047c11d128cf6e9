"""Exports of the recipes' head: exact, without a training row, and at sizes that strain float32."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import mmprompt_jax
from mmprompt_jax.exporting.export import export
from mmprompt_jax.prediction import description
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def train_and_export(tmp_path, monkeypatch):
    monkeypatch.setattr(description, "MAX_LENGTHS", 1)  # Fewer programs to write and compile.

    def run_and_export(frame, values):
        config = mmprompt_jax.load_config("recipes/fast", values | {"runtime.max_shapes": 1})
        mmprompt_jax.train(config, tmp_path / "run", data=frame)
        print(f"\nWithin {export(tmp_path / 'run', tmp_path / 'export').difference:.1e}")
        run = mmprompt_jax.load(tmp_path / "run", {"runtime.precision": "float32"})
        return run, mmprompt_jax.load(tmp_path / "export")

    return run_and_export


def test_it_keeps_integers_exactly_explains_as_the_plain_way_and_holds_no_cell(
    train_and_export, tmp_path
):
    rng, count = np.random.default_rng(0), 300
    frame = pd.DataFrame({"salary": rng.uniform(2e4, 9e4, count).round(2)})
    frame["note"] = [" ".join(rng.choice([*tiny.FILLER, "rain"], 6)) for _ in range(count)]
    frame["doctor"] = [f"rare{n // 4:02}x" if n < 80 else f"usual{n % 3}" for n in range(count)]
    frame["id"] = [f"patient{number:03}" for number in range(count)]
    frame["label"] = frame["salary"] + 2e4 * frame["note"].str.contains("rain") + 0.001
    values = {
        "data.inputs": "words=text:note,facts=table:salary+doctor",
        "data.task": "regression",
        "data.max_text_length": 16,
        "backbone.text": str(tiny.ROOT / "tests/reference/towers/bert"),
        "runtime.precision": "bfloat16",
    }
    run, exported = train_and_export(frame, values)

    stored = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")
    memory = np.load(tmp_path / "run/memories.npz")
    exact = [path for path in memory if memory[path].dtype.kind in "biu" and path in stored]
    assert {"pairs", "terms", "left", "roots"} <= {path.rpartition("/")[2] for path in exact}
    for path in exact:
        np.testing.assert_array_equal(stored[path], memory[path], strict=True)

    assert exported.tower_reuse.inputs == ("words",)
    run.tower_reuse = None
    expected, found = (model.explain(frame[:8], coverage=0.9) for model in (run, exported))
    spread = run.description.task.spread
    np.testing.assert_allclose(found.effects, expected.effects, atol=1e-5 * spread)
    intervals = found.predictions.intervals, expected.predictions.intervals
    np.testing.assert_allclose(*intervals, atol=1e-5 * spread)

    content = b"".join(path.read_bytes() for path in (tmp_path / "export").iterdir())
    assert b"usual1" in content
    cells = [*frame["note"], *frame["id"], *frame["doctor"][:80]]
    cells += [repr(number) for number in (*frame["salary"], *frame["label"]) if number % 1]
    assert [cell for cell in cells if cell.encode() in content] == []


def many_categories(rng):
    codes = rng.integers(np.geomspace(10, 1000, 30).astype(int), size=(2000, 30))
    frame = pd.DataFrame(codes).map("c{}".format).add_prefix("x")
    return frame.assign(label=np.where(codes[:, 0] % 2 == codes[:, 1] % 2, "same", "other"))


def many_classes(rng):
    classes = np.arange(4000) % 500
    numbers = rng.normal(size=(500, 8))[classes] + rng.normal(0, 0.3, (len(classes), 8))
    return pd.DataFrame(numbers).add_prefix("x").assign(label=[f"k{n}" for n in classes])


@pytest.mark.parametrize("make_frame", [many_categories, many_classes])
def test_a_large_table_passes_the_check_and_predicts_as_its_run(train_and_export, make_frame):
    frame = make_frame(np.random.default_rng(0))
    inputs = f"facts=table:{'+'.join(frame.columns[:-1])}"
    run, exported = train_and_export(frame, {"data.inputs": inputs})
    expected, found = (model.predict(frame[:64]) for model in (run, exported))
    assert found.labels == expected.labels
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-4)
