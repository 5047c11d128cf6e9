import copy
import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import mmprompt_jax
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.shaping import Shape
from data_pipelines.modalities.modality import Media, Modality
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.exporting import check, export, programs
from mmprompt_jax.prediction import description, export_format, export_names
from mmprompt_jax.runs.calibration import Calibration
from tests import harness, tiny
from tests.serving import using


def test_a_copy_predicts_as_evaluate_without_the_packages_for_training(
    exported, finished_run, table, tmp_path
):
    moved = shutil.copytree(exported, tmp_path / "copy")
    header, *rows = using.slim_predictions(moved, table / "test.csv", tmp_path / "out.csv")
    expected = special.softmax(np.load(finished_run / "logits/test.npz")["logits"][:, 0], -1)
    assert header == ["id", "case", "prediction", "p_dawn", "p_farm", "p_rain", "notes"]
    np.testing.assert_allclose(np.array(rows)[:, 3:-1].astype(float), expected, atol=1e-5)


def test_it_has_a_card_and_three_platforms_and_no_path_or_training_text(
    exported, finished_run, table
):
    card = " ".join((exported / "README.md").read_text().split())
    results = json.loads((finished_run / "results.json").read_text())
    for case, score in results["test"].items():
        assert f"{case} {results['counts']['test'][case]} {score:.4f}" in card
    assert "tiny-vilt: mit; see LICENSE-1.txt" in card and "holds no training text" in card
    assert (exported / "LICENSE-1.txt").read_text() == "Permission is granted."
    assert f"jax=={jax.__version__}" in (exported / "requirements.txt").read_text().split()

    text = max((x.split(",")[2] for x in (table / "train.csv").read_text().splitlines()), key=len)
    for file in exported.iterdir():
        content = file.read_bytes()
        for secret in table.parent, tiny.ROOT, "site-packages", text:
            assert str(secret).encode() not in content, file.name
        if file.suffix == ".jaxexport":
            assert jax.export.deserialize(bytearray(content)).platforms == ("cpu", "cuda", "tpu")


def test_lora_is_merged_into_the_matrices():
    values = {"backbone.name": str(tiny.BACKBONE), "prompt.kind": "none", "data.image_size": 32}
    values |= {"lora.rank": 2, "lora.alpha": 3.0, "data.max_text_length": 16}
    engine, pretrained = harness.build(mmprompt_jax.load_config("table", values))
    trained, frozen = harness.random_parameters(engine, pretrained)
    params = merge_params(frozen, trained)
    weights, _ = programs.final_weights(engine.model, params, engine.model.blank_batch(1, 3))

    down, up = trained["lora"]["joint_down"], trained["lora"]["joint_up"]
    for layer, (number, name) in [(0, (0, "query")), (1, (1, "value"))]:
        kernel = frozen["backbone"]["encoder"][f"layer_{layer}"][name]["kernel"]
        expected = kernel + 1.5 * down[layer, number] @ up[layer, number]
        np.testing.assert_allclose(weights[f"merged/joint/{layer}/{name}"], expected, atol=1e-6)
    unused = [x for x in weights if x.startswith("lora") or x.endswith("query/kernel")]
    assert not unused and "backbone/encoder/layer_0/key/kernel" in weights


def test_thresholds_and_class_weights_survive_the_format(model, exported):
    fitted = Calibration([2.0, 1.0, 0.5], [0.1, -0.2, 0.3], [1.5, 1.0, 1.0])
    own = dataclasses.replace(model.description, calibration=fitted, class_weights=(1.0, 2.0, 3.0))
    manifest = json.loads((exported / "export.json").read_text())
    manifest["description"] = export_format.to_json(own, {})
    folder = export_format.RunFolder(exported)
    found = export_format.Export(folder, json.dumps(manifest).encode()).description
    as_tuples = Calibration((2.0, 1.0, 0.5), (0.1, -0.2, 0.3), (1.5, 1.0, 1.0))
    assert found == dataclasses.replace(own, calibration=as_tuples)


def test_every_shipped_kind_and_layout_can_be_stored_and_no_other(model):
    def family(parent):
        return {parent}.union(*map(family, parent.__subclasses__()))

    mmprompt_jax.default_config()  # Imports the methods.
    kinds = family(Modality) | family(Collator)
    shipped = {x for x in kinds if x.__module__.startswith(("data_pipelines", "mmprompt_jax"))}
    storable = {stored.python_class for stored in export_names.STORED_CLASSES}
    assert shipped - storable == {Modality, Media}
    with pytest.raises(UserError, match="Python code that an export cannot hold"):
        export_format.to_json(type("Layout", (Collator,), {})((), ()), {})


def test_the_lengths_hold_the_longest_input(model):
    tall, long = np.zeros((107, 64, 3), np.uint8), "rain " * 100
    assert model.predict(tall, long).cases == ["complete"]
    assert max(model.shapes, key=lambda x: x.length) == Shape(0, 1, 16 + 1 + 2 * 3)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1]), "is not as it was exported"),
        ("tokenizer.json", lambda x: x[:100], "is not as it was exported"),
        ("export.json", lambda x: x.replace(b'version": 2', b'version": 4', 1), "Upgrade"),
        ("export.json", lambda x: x.replace(b'"Task"', b'"os.system"'), "is damaged"),
        ("export.json", lambda x: x.replace(b': "tokenizer', b': "../tokenizer'), "is not as it"),
        ("export.json", None, "is not a run or a finished export"),
    ],
)
def test_a_damaged_or_unfinished_export_is_refused(exported, tmp_path, name, edit, message):
    file = shutil.copytree(exported, tmp_path / "copy") / name
    file.write_bytes(edit(file.read_bytes())) if edit else file.unlink()
    with pytest.raises(UserError, match=message):
        mmprompt_jax.load(file.parent)


def test_overrides_can_only_say_how_a_table_is_read(exported):
    renamed = mmprompt_jax.load(exported, {"data.columns.text": "plot"})
    assert renamed.description.columns == {"text": ("plot",), "image": ("image",)}
    with pytest.raises(UserError, match=r"An export has no data\.max_text_length"):
        mmprompt_jax.load(exported, {"data.max_text_length": 8})


def test_output_replaces_nothing(exported, finished_run, table, capsys):
    def contents():
        roots = exported, finished_run, table
        return {x: x.is_file() and x.read_bytes() for root in roots for x in root.rglob("*")}

    before = contents()
    for output in exported, finished_run, table, table / "test.csv", finished_run / "logits/new":
        assert main.run(["export", f"--workdir={finished_run}", f"--output={output}"]) == 1
    for output in exported / "export.json", exported / "model.safetensors", table / "test.csv":
        flags = f"--workdir={exported}", f"--input={table}/test.csv", f"--output={output}"
        assert main.run(["predict", *flags]) == 1
    errors = capsys.readouterr().err
    assert (errors.count("replaces nothing"), errors.count("would overwrite")) == (4, 4)
    assert contents() == before


def test_an_export_that_differs_from_its_run_is_removed(finished_run, tmp_path, monkeypatch):
    final_weights, output = programs.final_weights, tmp_path / "export"

    def slightly_off(*arguments):
        weights, unused = final_weights(*arguments)
        return weights | {
            "head/output/bias": weights["head/output/bias"] + np.float32([1e-3, 0, 0])
        }, unused

    monkeypatch.setattr(programs, "final_weights", slightly_off)
    monkeypatch.setattr(description, "MAX_LENGTHS", 1)
    with pytest.raises(UserError, match="differ from the run's"):
        export.export(finished_run, output)
    assert not output.exists()


@pytest.mark.parametrize(
    ("offset", "error", "passes"), [(1024, 2**-13, True), (0, 2**-13, False), (1024, 0.01, False)]
)
def test_the_check_allows_for_rounding_only_as_far_as_the_model_magnifies_it(
    finished_run, model, offset, error, passes
):
    """An offset to all logits changes no probability, but makes their last bit worth 2^-13."""
    run, exported = mmprompt_jax.load(finished_run), copy.copy(model)
    layer = run.run.params["head"]["output"]
    layer["bias"] += offset
    wrong_bias = np.asarray(layer["bias"]) + np.float32([error, 0, 0])
    exported.weights = model.weights | {"head/output/bias": wrong_bias}
    if passes:
        assert check.checked_difference(run, exported) > check.TOLERANCE
    else:
        with pytest.raises(UserError, match="differ from the run's"):
            check.checked_difference(run, exported)
