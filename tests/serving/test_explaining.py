"""`explain` and `coverage`, from a run and from an export, in Python and on the command line."""

import csv
import dataclasses
import json
import tarfile

import numpy as np
import pandas as pd
import pytest
from scipy import special

import mmprompt_jax
from data_pipelines.dataset import Task
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.prediction import description, from_logits, opening, prediction_table
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.runs.calibration import Calibration
from tests import tiny
from tests.serving.test_shapley import by_every_order


@pytest.fixture(scope="module")
def rows(table):
    """The test rows, of which the second lacks its text, the third its image, the fourth both."""
    frame = pd.read_csv(table / "test.csv").set_index("id").head(6)
    frame["image"] = [str(table / path) for path in frame["image"]]
    frame.loc[["test1", "test3"], "text"] = None
    frame.loc[["test2", "test3"], "image"] = None
    return frame


def test_the_effects_of_an_export_are_those_of_the_logits_that_evaluate_stored(
    model, rows, finished_run, table
):
    stored = special.softmax(np.load(finished_run / "logits/test.npz")["logits"], -1)
    prior = pd.read_csv(table / "train.csv")["label"].value_counts(normalize=True).sort_index()
    found = model.explain(rows).to_pandas()
    assert model.tower_reuse is None  # ViLT reads its inputs together.
    assert found.index.equals(rows.index)
    for number in 0, 1, 2, 4:
        row = found.iloc[number]
        column = list(tiny.CLASSES).index(row["prediction"])
        both, image, text = stored[number, :, column]
        values = {(): prior.iloc[column], ("text",): text, ("image",): image}
        expected = by_every_order(
            lambda shown, values=values, both=both: values.get(tuple(shown), both),
            rows.iloc[number][["text", "image"]].dropna().index,
        )
        assert (row["explained"], row["prior"]) == (row["prediction"], pytest.approx(values[()]))
        for name in "text", "image":
            assert row[f"effect_{name}"] == pytest.approx(expected.get(name, 0), abs=1e-5)
    assert found.iloc[3].dropna().index.tolist() == ["case", "notes"]


def test_the_commands_write_what_python_returns_in_each_format(
    model, exported, rows, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(opening, "load", lambda *_: model)  # Its programs are compiled.
    rows.to_csv(tmp_path / "rows.csv")
    flags = f"--workdir={exported}", f"--input={tmp_path}/rows.csv", "--coverage=0.5"
    expected = model.explain(rows, coverage=0.5).to_pandas()
    assert list(expected) == [
        "case", "prediction", "set", "p_dawn", "p_farm", "p_rain", "explained", "prior",
        "effect_text", "effect_image", "gain_text", "gain_image", "collect", "notes",
    ]  # fmt: skip
    readers = {
        "csv": lambda path: pd.read_csv(path).assign(set=lambda frame: frame["set"].str.split("|")),
        "jsonl": lambda path: pd.read_json(path, lines=True),
        "parquet": pd.read_parquet,
    }
    numbers = expected.select_dtypes(float).columns
    for suffix, read in readers.items():
        for command in "predict", "explain":  # The second replaces the file of the first.
            assert main.run([command, *flags, f"--output={tmp_path}/out.{suffix}"]) == 0
        found = read(tmp_path / f"out.{suffix}").set_index("id")
        assert list(found) == list(expected)
        np.testing.assert_allclose(found[numbers], expected[numbers], atol=1e-6)
        assert found["set"].dropna().map(list).to_dict() == expected["set"].dropna().to_dict()
        assert found["explained"].dropna().to_dict() == expected["explained"].dropna().to_dict()

    assert main.run(["explain", flags[0], f"--text={rows['text']['test2']}", flags[2]]) == 0
    row = expected.loc["test2"]
    assert (
        f"At 50% coverage: {', '.join(row['set'])}\n"
        f"Effects on the probability of {row['prediction']}, from a prior of {row['prior']:.4f}:\n"
        f"  {row['effect_text']:+.4f}  text\n"
    ) in capsys.readouterr().out


def test_an_export_holds_its_runs_statistics_and_refuses_what_they_cannot_promise(
    model, finished_run, exported, table, tmp_path, capsys
):
    stored = dataclasses.replace(model.statistics, why_not_fitted="")
    assert stored == mmprompt_jax.load(finished_run).statistics
    for coverage in 0, 90, "0.9", float("nan"):
        with pytest.raises(UserError, match="between 0 and 1"):
            model.predict(texts="rain", coverage=coverage)
    flags = f"--workdir={exported}", f"--input={table}/test.csv", f"--output={tmp_path}/out.csv"
    assert main.run(["predict", *flags, "--coverage=0.99"]) == 1
    assert "needs at least 99 held-out rows" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main.run(["predict", *flags, "--coverage=90"])
    assert not list(tmp_path.iterdir())


def test_an_export_of_format_1_gives_effects_and_says_what_it_cannot_give(tmp_path, caplog):
    with tarfile.open(tiny.ROOT / "tests/stored/export.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    model = mmprompt_jax.load(tmp_path / "export")
    found = model.explain(np.array(expected["image"], np.uint8), expected["text"])
    np.testing.assert_allclose(
        found.predictions.probabilities, expected["probabilities"], atol=1e-5
    )
    totals = found.effects_by_class.sum(1) + 1 / 3
    np.testing.assert_allclose(totals, expected["probabilities"], atol=1e-5)
    assert np.isnan(found.gains).all() and found.collect == [None]
    assert "did not record its prior" in caplog.text and "gains are left empty" in caplog.text
    with pytest.raises(UserError, match=r"cannot give a coverage\..*Export its run again"):
        model.predict(texts="rain", coverage=0.9)


def test_of_several_labels_the_one_furthest_above_its_threshold_is_explained(model):
    several = dataclasses.replace(
        model.description,
        task=Task("multi_label", ("a", "b", "c"), "macro_f1"),
        calibration=Calibration([1.0] * 3, [2.0, -3.0, 0.0]),
    )
    logits = np.array([[1.0, -1.0, 0.5], [np.inf, 0.0, 0.0]])
    outputs = from_logits.RowOutputs(logits, np.zeros(2, int), np.zeros(2, bool), ["", "cut"])
    predicted = from_logits.predictions(several, outputs)
    effects = np.arange(12.0).reshape(2, 2, 3)
    statistics = RowStatistics(special.logit([0.6, 0.1, 0.3]).tolist())
    found = from_logits.explanations(several, outputs, predicted, effects, statistics)
    assert (predicted.labels, found.explained) == ([["b", "c"], None], ["b", None])
    np.testing.assert_allclose(found.priors, [0.1, np.nan])
    np.testing.assert_array_equal(found.effects, [[1, 4], [np.nan, np.nan]])
    assert predicted.notes == ["", "cut; its values are so large that the model overflows"]


def generated(count, seed):
    """Only `signal` tells the label."""
    rng = np.random.default_rng(seed)
    vectors = {name: rng.normal(size=(count, 2)) for name in ("noise", "signal", "more_noise")}
    labels = 100 + 20 * vectors["signal"][:, 0] + rng.normal(0, 2, count)
    return pd.DataFrame(
        {name: list(values) for name, values in vectors.items()} | {"label": labels}
    )


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    values = {
        "data.inputs": "noise=features,signal=features,more_noise=features",
        "data.task": "regression",
        "data.val_share": 0.3,
        "runtime.max_shapes": 1,
    }
    run = tmp_path_factory.mktemp("regression") / "run"
    mmprompt_jax.train(
        mmprompt_jax.load_config("recipes/fast", values), run, data=generated(500, 0)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(description, "CPU_ROWS", 1)  # Fewer shapes to compile.
        return mmprompt_jax.load(run)


def test_the_only_informative_input_has_the_effect_and_is_the_one_to_collect(regression):
    rows = generated(40, 1)
    found = regression.explain(rows).to_pandas()
    effects = found[["effect_noise", "effect_signal", "effect_more_noise"]]
    np.testing.assert_allclose(effects.sum(axis=1), found["prediction"] - found["prior"])
    sizes = effects.abs().mean()
    assert sizes["effect_signal"] > 10 * max(sizes["effect_noise"], sizes["effect_more_noise"])
    assert np.corrcoef(effects["effect_signal"], rows["label"])[0, 1] > 0.95

    lacking = regression.explain(rows.assign(noise=None, signal=None)).to_pandas()
    assert set(lacking["collect"]) == {"signal"} and lacking["gain_more_noise"].isna().all()
    assert lacking["gain_signal"].min() > 8 and lacking["gain_noise"].max() < 1


def test_an_interval_holds_the_truth_and_widens_without_that_input(regression, tmp_path):
    rows = generated(200, 2)
    widths = []
    for shown in rows, rows.assign(signal=None):
        found = regression.predict(shown, coverage=0.9).to_pandas()
        assert 0.82 <= rows["label"].between(found["low"], found["high"]).mean() <= 0.97
        widths.append((found["high"] - found["low"]).mean())
    assert widths[1] > 3 * widths[0]

    cells, output = {"signal": "[1, 0]"}, tmp_path / "one.csv"
    lines = prediction_table.predict_one(
        regression, None, None, str(output), cells=cells, coverage=0.9, explain=True
    ).splitlines()
    (written,) = csv.DictReader(output.read_text().splitlines())
    assert float(written["low"]) < 120 < float(written["high"])
    assert lines[1] == f"At 90% coverage: {written['low']} to {written['high']}"
    assert lines[5].split()[-1] == written["collect"]
