"""Runs and sweeps whose config names a class of the user's."""

import shutil

import pytest

import mmprompt_jax
from mmprompt_jax import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import sections, to_settings, user_code
from mmprompt_jax.reporting import report
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.runs import trained
from tests import tiny
from tests.reporting import made_up


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Made up with the example's method, which is then as unknown as in a new process."""
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})
    mine = shutil.copytree(tiny.ROOT / "examples/new_method", tmp_path / "mine")
    with (mine / "method.py").open("a") as file:
        file.write(f"\nopen({str(tmp_path / 'imported')!r}, 'w').close()\n")
    axes = {"input_prompt.length": [0, 4]}
    made = made_up.sweep(str(mine / "config.py"), tmp_path / "sweep", axes=axes)
    monkeypatch.setattr(user_code, "_classes", {})
    (tmp_path / "imported").unlink()
    return made


def test_a_runs_code_is_imported_only_when_trusted(sweep, tmp_path, capsys):
    folder = sweep.runs[1].folder
    for command in ["evaluate"], ["predict", "--text=a"]:
        assert main.run([*command, f"--workdir={folder.path}"]) == 1
        assert "give --trust-code" in capsys.readouterr().err
    for workdir in folder.path, sweep.workdir.path:
        assert "Input-dependent prompt" in mmprompt_jax.report(workdir).read_text()
    assert not (tmp_path / "imported").exists()

    moved = (tmp_path / "mine").rename(tmp_path / "moved")
    flags = [f"--workdir={folder.path}", f"--config.input_prompt.folder={moved}", "--trust-code"]
    assert main.run(["predict", "--text=a", *flags]) == 1
    assert "has no checkpoint" in capsys.readouterr().err and (tmp_path / "imported").exists()
    with pytest.raises(UserError, match=r"input_prompt\.length is part of the trained model"):
        trained.read_manifest(
            folder, {"input_prompt.folder": moved, "input_prompt.length": 2}, True
        )


def test_output_does_not_replace_a_runs_code(sweep, tmp_path, capsys):
    flags = [f"--workdir={sweep.runs[1].folder.path}", f"--output={tmp_path}/mine/method.py"]
    assert main.run(["evaluate", "--trust-code", *flags]) == 1
    assert "--output would overwrite an input" in capsys.readouterr().err


def test_edited_code_is_refused_by_the_name_of_its_file(sweep, tmp_path):
    folder, config = sweep.runs[1].folder, str(tmp_path / "mine/config.py")
    with (tmp_path / "mine/method.py").open("a") as file:
        file.write("EDITED = True\n")
    with pytest.raises(UserError, match=r"method\.py in .* is not as it was"):
        mmprompt_jax.load(folder.path, trust_code=True)
    with pytest.raises(UserError, match=r"settings:\n  method\.py has been edited\n"):
        mmprompt_jax.train(
            mmprompt_jax.load_config(config, {"input_prompt.length": 4}), folder.path
        )
    baseline = to_settings(mmprompt_jax.load_config(config, {"input_prompt.length": 0}))
    assert sweep.runs[0].folder.check_usable(baseline) is not None
    with pytest.raises(UserError, match=r"input_prompt\.length: 4 there, absent here"):
        folder.check_usable(to_settings(mmprompt_jax.load_config("demo")))


def test_a_run_opens_and_resumes_after_a_comment_is_added_to_its_code(sweep, tmp_path):
    folder, config = sweep.runs[1].folder, str(tmp_path / "mine/config.py")
    with (tmp_path / "mine/method.py").open("a") as file:
        file.write("# A comment.\n")
    stored = trained.read_manifest(folder, {}, trust_code=True).settings
    assert [name for name, _ in sections.methods(stored)] == ["input_prompt"]
    requested = to_settings(mmprompt_jax.load_config(config, {"input_prompt.length": 4}))
    assert folder.check_usable(requested) is not None


def test_a_users_method_is_compared_with_the_run_in_which_it_is_off(sweep):
    off, on = (run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs)
    parts = {part.name: part for part in report.of_sweep(sweep.workdir).parts}
    (row,) = parts["against_baseline"].rows
    assert (row[0], row[2], row[-1]) == (
        "Input-dependent prompt",
        f"{100 * (on - off):+z.2f}",
        "No prompts",
    )
    assert ["input_prompt.length", "0, 4"] in parts["settings"].rows
    assert ["prompt.kind", "none"] in parts["settings"].rows
