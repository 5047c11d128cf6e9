"""Writing an export for ONNX Runtime. Every test here runs the real converter."""

import contextlib
import io
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics, preprocessing

import mmprompt_jax
from mmprompt_jax.cli import main
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.exporting import int8_score, programs
from mmprompt_jax.models import activations
from tests import test_any_inputs, tiny
from tests.test_any_inputs import TOWERS, listings  # noqa: F401


def run_export(run, output, *flags):
    return main.run(["export", f"--workdir={run}", f"--output={output}", "--format=onnx", *flags])


@pytest.fixture(scope="module")
def stacked(listings, tmp_path_factory):  # noqa: F811
    """A run of recipes/fast on every kind of input, its two exports, and what --int8 printed."""
    folder = tmp_path_factory.mktemp("stacked")
    values = test_any_inputs.overrides(listings, backbone__text=str(TOWERS / "bert"))
    mmprompt_jax.train(mmprompt_jax.load_config("recipes/fast", values), folder / "run")
    assert run_export(folder / "run", folder / "float") == 0
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert run_export(folder / "run", folder / "int8", "--int8") == 0
    return folder, printed.getvalue()


def rows_of(folder, split):
    return pd.read_csv(folder / f"{split}.csv", dtype=str)


@pytest.mark.parametrize("batch_size", [1, 3, 17])
def test_vilt_with_prompts_gives_the_logits_of_evaluate_in_each_case(
    onnx_exported, finished_run, table, batch_size
):
    model, rows = mmprompt_jax.load(onnx_exported), rows_of(table, "test")
    expected = special.softmax(np.load(finished_run / "logits/test.npz")["logits"], -1)
    for case, shown in enumerate([rows, rows.assign(text=None), rows.assign(image=None)]):
        batches = [shown[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        found = [model.predict(batch, folder=table).probabilities for batch in batches]
        np.testing.assert_allclose(np.concatenate(found), expected[:, case], atol=1e-5)


def test_it_is_standard_onnx_for_any_length_and_holds_no_path(onnx_exported, table):
    onnx.checker.check_model(onnx_exported / "model.onnx")
    graph = onnx.load(onnx_exported / "model.onnx")
    assert [opset.domain for opset in graph.opset_import] == [""]
    manifest = json.loads((onnx_exported / "export.json").read_text())
    assert (manifest["format_version"], manifest["onnx"]["any_length"]) == (3, True)
    assert {file.name for file in onnx_exported.iterdir()} == {"export.json", *manifest["crc32"]}
    requirements = (onnx_exported / "requirements.txt").read_text().split()
    assert f"onnxruntime=={onnxruntime.__version__}" in requirements
    assert not [line for line in requirements if line.startswith(("jax==", "av==", "babel=="))]
    for file in onnx_exported.iterdir():
        for secret in table.parent, tiny.ROOT, "site-packages":
            assert str(secret).encode() not in file.read_bytes(), file.name


@pytest.mark.long
def test_the_stacked_head_on_every_kind_of_input_gives_the_logits_of_evaluate(stacked, listings):  # noqa: F811
    folder, _ = stacked
    model, rows = mmprompt_jax.load(folder / "float"), rows_of(listings, "test")
    run = mmprompt_jax.load(folder / "run")
    expected, found = (x.explain(rows, folder=listings) for x in (run, model))
    assert np.nanmax(np.abs(expected.effects)) > 0.01
    np.testing.assert_allclose(found.effects, expected.effects, atol=1e-4)
    probabilities = found.predictions.probabilities, expected.predictions.probabilities
    np.testing.assert_allclose(*probabilities, atol=1e-4)
    features = (x.embed(rows, folder=listings) for x in (model, run))
    np.testing.assert_allclose(*features, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "tower"),
    [
        ("text", "siglip"),  # It pads its texts beyond data.max_text_length.
        *(
            pytest.param(kind, tower, marks=pytest.mark.slow)
            for kind, towers in [
                ("image", ["vit", "dinov2", "siglip", "clip"]),
                ("text", ["mpnet", "modernbert", "roberta", "distilbert", "clip"]),
            ]
            for tower in towers
        ),
    ],
)
def test_a_model_of_one_tower_is_converted_for_any_length(kind, tower, table, tmp_path):
    values = {"data.path": str(table), "data.inputs": f"{kind}={kind}", "data.image_size": 32}
    values |= {f"backbone.{kind}": str(TOWERS / tower), "data.max_text_length": 16}
    values |= {"data.max_unknown_share": 1.0, "head.stack": False, "train.epochs": 1}
    mmprompt_jax.train(mmprompt_jax.load_config("recipes/fast", values), tmp_path / "run")
    mmprompt_jax.export(tmp_path / "run", tmp_path / "export", format="onnx")
    assert json.loads((tmp_path / "export/export.json").read_text())["onnx"]["any_length"]
    rows = rows_of(table, "test")
    models = map(mmprompt_jax.load, [tmp_path / "run", tmp_path / "export"])
    expected, found = (model.embed(rows, folder=table) for model in models)
    assert expected.std(axis=0).max() > 1e-3
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.long
def test_int8_is_near_float32_and_prints_its_own_validation_score(stacked, listings):  # noqa: F811
    folder, printed = stacked
    rows = rows_of(listings, "val")
    exact, quantised = (mmprompt_jax.load(folder / name) for name in ("float", "int8"))
    expected, found = (x.embed(rows, folder=listings) for x in (exact, quantised))
    assert 1e-5 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03

    accuracy = (quantised.predict(rows, folder=listings).labels == rows["label"]).mean()
    of_run = json.loads((folder / "run/results.json").read_text())["val"]["all"]
    sentence = f"16 validation rows, accuracy is {accuracy:.4f} in int8 and {of_run:.4f} in the run"
    assert sentence in printed and sentence in (folder / "int8/README.md").read_text()
    initializers = onnx.load(folder / "int8/model.onnx").graph.initializer
    kernels = [x for x in initializers if "/layer_" in x.name and len(x.dims) == 2]
    assert {x.data_type for x in kernels} == {onnx.TensorProto.INT8}


@pytest.mark.parametrize("kind", ["single_label", "multi_label"])
def test_the_int8_score_is_of_the_exports_own_decisions(kind, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["x", "y"])
    frame["label"] = np.where(frame.x + rng.normal(size=300) > 1.5, "rare", "usual")
    if kind == "multi_label":
        frame["label"] += np.where(frame.y > 0, "|high", "")
    frame["split"] = ["train", "val", "test"] * 100
    frame.to_csv(tmp_path / "rows.csv", index=False)
    values = {"data.path": f"{tmp_path}/rows.csv", "data.inputs": "facts=table:x+y"}
    mmprompt_jax.train(mmprompt_jax.load_config("recipes/fast", values), tmp_path / "run")
    model = mmprompt_jax.load(tmp_path / "run")
    dataset = int8_score.validation_data(model.run, Resources())

    class Damaged:
        def outputs(self, split, names):
            return {"logits": -model.outputs(split, names)["logits"]}

    score = int8_score.measure(model.run, dataset, Damaged())
    rows = frame[frame.split == "val"]
    predicted = model.predict(rows[["x", "y"]]).labels
    if kind == "multi_label":
        encode = preprocessing.MultiLabelBinarizer().fit([model.classes]).transform
        truth = encode(rows.label.str.split("|"))
        expected = metrics.f1_score(truth, encode(predicted), average="macro")
    else:
        expected = metrics.accuracy_score(rows.label, predicted)
    assert score.of_run == pytest.approx(expected)
    assert score.in_int8 < expected - 0.3

    frame.assign(x=frame.x + 1).to_csv(tmp_path / "other.csv", index=False)
    other = mmprompt_jax.load(tmp_path / "run", {"data.path": f"{tmp_path}/other.csv"})
    with pytest.raises(mmprompt_jax.UserError, match="not the data that the run was trained on"):
        int8_score.validation_data(other.run, Resources())


@pytest.mark.long
def test_in_int8_a_row_gets_the_same_answer_in_any_company(stacked, listings):  # noqa: F811
    model, rows = mmprompt_jax.load(stacked[0] / "int8"), rows_of(listings, "test")
    for shown in rows, rows.assign(clip=None):
        alone = [model.embed(shown[n : n + 1], folder=listings) for n in range(len(shown))]
        together = model.embed(shown, folder=listings)
        np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-5)


@pytest.fixture
def use_activation(monkeypatch):
    """Gives the tiny ViLT another activation, as a user's own tower might have."""

    def use(function):
        jax.clear_caches()  # The layers' traces are kept.
        monkeypatch.setitem(activations.ACTIVATIONS, "gelu", function)

    yield use
    jax.clear_caches()


def test_what_the_converter_cannot_do_is_refused_and_leaves_nothing(
    finished_run, tmp_path, use_activation, capsys
):
    use_activation(lambda x: jax.pure_callback(np.tanh, x, x, vmap_method="broadcast_all"))
    assert run_export(finished_run, tmp_path / "export") == 1
    error = capsys.readouterr().err
    assert "cannot be converted to ONNX" in error and "pure_callback" in error
    assert not (tmp_path / "export").exists()


def test_a_model_that_needs_a_fixed_length_is_converted_for_the_greatest(
    finished_run, table, tmp_path, use_activation, caplog
):
    use_activation(lambda x: jnp.tanh(x) * np.ones((x.shape[1], 1), np.float32))
    assert run_export(finished_run, tmp_path / "export") == 0
    assert "pads every input to its greatest length" in caplog.text
    rows = rows_of(table, "test")[:1]
    models = map(mmprompt_jax.load, [finished_run, tmp_path / "export"])
    np.testing.assert_allclose(*(x.embed(rows, folder=table) for x in models), atol=1e-4)


def test_a_graph_that_differs_from_its_run_is_removed(finished_run, tmp_path, monkeypatch, capsys):
    final_weights, name = programs.final_weights, "head/output/bias"

    def slightly_off(*arguments):
        weights, unused = final_weights(*arguments)
        return weights | {name: weights[name] + np.float32([3e-3, 0, 0])}, unused

    monkeypatch.setattr(programs, "final_weights", slightly_off)
    assert run_export(finished_run, tmp_path / "export", "--int8") == 1
    assert "differ from the run's" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()


def test_what_is_lacking_is_named_before_anything_is_converted(
    finished_run, tmp_path, monkeypatch, capsys
):
    output = tmp_path / "export"
    assert run_export(finished_run, output, "--int8", "--format=jax") == 1
    assert "--int8 needs --format=onnx" in capsys.readouterr().err
    assert run_export(finished_run, output, "--int8", f"--config.data.path={tmp_path}/gone") == 1
    assert "scores the export on the run's validation rows" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    assert run_export(finished_run, output) == 1
    command = capsys.readouterr().err.partition("&& pip install ")[2].strip()
    assert command.startswith("--no-deps jax2onnx==")
    assert all(
        command in (tiny.ROOT / name).read_text() for name in ("Makefile", "docs/serving.md")
    )
    assert not output.exists()
