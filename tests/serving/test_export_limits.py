"""An export under another JAX, with a foreign program, after a kill, and with training rows."""

import importlib.util
import json
import shutil
import tarfile
import zlib

import jax
import numpy as np
import pytest
from jax import export as jax_export

import mmprompt_jax
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.exporting import export, programs
from mmprompt_jax.prediction import description
from tests import tiny
from tests.pretrained.local_hub import hub  # noqa: F401
from tests.serving.using import replace_programs
from tests.test_stored_runs import RUNS, assert_predicts


@pytest.fixture
def unreadable(exported, tmp_path):
    """An export whose programs this JAX cannot read."""
    return replace_programs(shutil.copytree(exported, tmp_path / "copy"), b"of another JAX")


def test_under_another_jax_the_model_is_rebuilt_from_the_weights(unreadable, model):
    inputs = np.zeros((64, 64, 3), np.uint8), "rain on the farm"
    rebuilt = mmprompt_jax.load(unreadable).predict(*inputs)
    np.testing.assert_allclose(
        rebuilt.probabilities, model.predict(*inputs).probabilities, atol=1e-5
    )


def test_without_the_whole_package_the_error_names_both_versions(unreadable, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: name != "flax" and find_spec(name)
    )
    with pytest.raises(UserError, match=rf"JAX 0\.4\.1, and JAX {jax.__version__}.*requirements"):
        mmprompt_jax.load(unreadable)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for name in ("runs.tar.xz", "runs-0.2.0.tar.xz"):
        with tarfile.open(tiny.ROOT / "tests/stored" / name) as archive:
            archive.extractall(folder, filter="data")
    for path in folder.rglob("config.json"):
        path.write_bytes(path.read_bytes().replace(b"@ROOT@", bytes(folder)))
    return folder


def test_format_1_is_rebuilt_once_it_is_told_what_it_did_not_store(stored):
    folder = replace_programs(stored / "0.2.0/vilt_export", b"of another JAX")
    config = json.loads((stored / "0.2.0/vilt/config.json").read_text())["config"]
    with pytest.raises(UserError, match=r"Add --config\.backbone\.name=FOLDER"):
        mmprompt_jax.load(folder)
    overrides = {"backbone.name": config["backbone"]["name"]}
    with pytest.raises(UserError, match="does not store the settings of its methods"):
        mmprompt_jax.load(folder, overrides)
    overrides |= {f"prompt.{key}": value for key, value in config["prompt"].items()}
    with pytest.raises(UserError, match="does not fit its weights, as at prompts/joint"):
        mmprompt_jax.load(folder, overrides | {"prompt.length": 3})
    assert_predicts(folder, RUNS["0.2.0/vilt_export"], stored, overrides=overrides)


@pytest.mark.slow
def test_format_1_of_a_recipe_is_rebuilt_with_the_hub_models_on_its_card(stored, hub):  # noqa: F811
    folder = stored / "0.2.0/fast_export"
    backbone = json.loads((stored / "0.2.0/fast/config.json").read_text())["config"]["backbone"]
    card = (folder / "README.md").read_text()
    for kind in "text", "image", "audio":
        path = type(folder)(backbone[kind])
        hub.push(f"lab/{path.name}", path)
        card = card.replace(f"    {path.name}: ", f"    lab/{path.name}: ")
    (folder / "README.md").write_text(card)
    manifest = json.loads((folder / "export.json").read_text())
    manifest["crc32"]["README.md"] = zlib.crc32(card.encode())
    (folder / "export.json").write_text(json.dumps(manifest))
    assert_predicts(replace_programs(folder, b"of another JAX"), RUNS["0.2.0/fast_export"], stored)


def test_a_program_with_a_foreign_custom_call_is_refused(exported, tmp_path):
    def calls_out(x):
        return jax.ffi.ffi_call("some_library", jax.typeof(x))(x)

    unchecked = [jax_export.DisabledSafetyCheck.custom_call("some_library")]
    program = jax_export.export(jax.jit(calls_out), disabled_checks=unchecked)(np.float32(0))
    folder = replace_programs(shutil.copytree(exported, tmp_path / "copy"), program.serialize())
    with pytest.raises(UserError, match="has the custom call some_library"):
        mmprompt_jax.load(folder)


def test_a_killed_export_can_be_repeated(finished_run, model, tmp_path, monkeypatch):
    output, killed = tmp_path / "export", tmp_path / "killed"
    monkeypatch.setattr(description, "MAX_LENGTHS", 1)

    def copy_and_stop(*_):
        shutil.copytree(output, killed)  # A kill at this moment would leave just these files.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(programs, "program", copy_and_stop)
        export.export(finished_run, output)
    (killed / "notes.txt").write_text("The user's.")
    with pytest.raises(UserError, match="replaces nothing"):
        export.export(finished_run, killed)
    (killed / "notes.txt").unlink()
    (killed / ".0123abcd.partial").write_bytes(b"half a file")

    assert export.export(finished_run, killed).difference < 1e-5
    listed = json.loads((killed / "export.json").read_text())["crc32"]
    assert {path.name for path in killed.iterdir()} == {"export.json", *listed}


def test_a_models_own_folder_is_not_taken_for_a_leftover(finished_run, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"The user's.")
    with pytest.raises(UserError, match="replaces nothing"):
        export.export(finished_run, tmp_path)


def test_kernel_experts_are_exported_only_if_their_rows_may_be_kept(stored, tmp_path, capsys):
    flags = f"--workdir={stored / '0.2.0/fast'}", f"--output={tmp_path / 'out'}"
    assert main.run(["export", *flags]) == 1
    error = capsys.readouterr().err
    assert "Kernel experts: each input's vector" in error
    assert "--config.head.kernel=false" in error and "--keep-rows" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["ragpt", "aoept"])
def test_other_methods_with_a_memory_are_refused_too(finished_run, tmp_path, method):
    run = shutil.copytree(finished_run, tmp_path / "run")
    manifest = json.loads((run / "config.json").read_text())
    manifest["config"][method]["enabled"] = True
    (run / "config.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"(?s)hold training rows.*--config.{method}.enabled=false"):
        export.export(run, tmp_path / "out")
