"""Sweeps that go on after the user's code has been edited. Their runs are made up."""

import hashlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmprompt_jax
from mmprompt_jax.cli import main
from mmprompt_jax.config import user_code
from mmprompt_jax.experiments import former_runs, grid, runner, sweep_file
from mmprompt_jax.experiments.cell_runs import Run
from mmprompt_jax.experiments.runner import Sweep
from mmprompt_jax.reporting import results
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.training import job
from tests import bucket as buckets
from tests import forks
from tests.reporting import made_up

METHOD = '''
from mmprompt_jax import Method


class Mine(Method):
    """Does nothing."""

    weight: float = 1.0
    title = "Mine"

    def applies(self, settings):
        return self.weight > 0
'''
CONFIG = """
from mmprompt_jax import load_config, use

def get_config():
    config = load_config("demo")
    use(config, "mine", "my_method:Mine")
    return config
"""
AXES = {"mine.weight": [0.0, 1.0]}
BASELINE = "seed=0"
MINE = "mine.weight=1.0,seed=0"


def pretend_to_train(settings, workdir, resources):
    run = Run(RunFolder(workdir), settings)
    run.folder.check_usable(settings)
    made_up.finish(run)
    run.folder.write_bytes("checkpoints/1/code", settings.mine.sha256.encode())
    return run.folder.read_json("results.json")


class Project:
    """Is a folder with a method, its config and a finished sweep."""

    def __init__(self, folder):
        self.config = str(folder / "config.py")
        self.code = folder / "my_method.py"
        self.workdir = folder / "sweep"
        self.code.write_text(METHOD)
        (folder / "config.py").write_text(CONFIG)
        assert self.sweep().trained == [BASELINE, MINE]

    def sweep(self):
        return mmprompt_jax.sweep(self.config, self.workdir, axes=AXES)

    def edit(self, old, new):
        assert old in self.code.read_text()
        self.code.write_text(self.code.read_text().replace(old, new))

    def files_in(self, name):
        folder = self.workdir / name
        paths = [path for path in folder.rglob("*") if path.is_file() and path.name != lock.LOCK]
        return {path.relative_to(folder): path.read_bytes() for path in paths}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "train", pretend_to_train)
    monkeypatch.setattr(runner.gc, "collect", lambda: 0)
    monkeypatch.setattr(Sweep, "validate", lambda *_: None)
    monkeypatch.setattr(runner, "_check_up_to_date", lambda run, *_: run.manifest_to_resume())
    return Project(tmp_path)


def test_comments_and_docstrings_make_nothing_stale(project):
    project.edit('"""Does nothing."""', "# It has no docstring now.")
    project.edit(
        "return self.weight > 0", '"""Says if it is on."""\n        return (self.weight>0)'
    )
    outcome = project.sweep()
    assert (outcome.skipped, outcome.trained, outcome.stale) == ([BASELINE, MINE], [], [])
    assert not (project.workdir / "former").exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("weight > 0", "weight > 0.5"),
        ('title = "Mine"', 'title = "Renamed"'),
        ("weight: float = 1.0", "weight: float = 1.0\n    depth: int = 2"),
    ],
)
def test_only_cells_that_use_edited_code_are_trained_again_and_nothing_is_lost(project, old, new):
    baseline, first = project.files_in(BASELINE), project.files_in(MINE)
    project.edit(old, new)
    outcome = project.sweep()
    assert (outcome.skipped, outcome.trained, outcome.failed) == ([BASELINE], [MINE], {})
    assert "1 trained (1 of them again, since their code was edited)" in str(outcome)
    second = project.files_in(MINE)
    assert project.sweep().trained == []

    project.edit(new, old)
    assert project.sweep().trained == [MINE]
    assert project.files_in(f"former/{MINE}/1") == first != second
    assert project.files_in(f"former/{MINE}/2") == second
    assert project.files_in(BASELINE) == baseline


def test_a_baseline_that_an_edit_switches_on_is_not_passed_off_as_the_method(project):
    project.edit("weight > 0", "weight >= 0")
    assert project.sweep().trained == ["mine.weight=0.0,seed=0", MINE]


def test_an_unfinished_baseline_goes_on_with_the_edited_code(project):
    (project.workdir / BASELINE / "results.json").unlink()
    project.edit("weight: float = 1.0", "weight: float = 1.0\n    depth: int = 2")
    outcome = project.sweep()
    assert (outcome.trained, outcome.stale, outcome.failed) == ([BASELINE, MINE], [MINE], {})


def test_a_dry_run_names_the_stale_cells_and_moves_nothing(project, capsys):
    before = project.files_in("")
    project.edit("weight > 0", "weight > 0.5")
    flags = [f"--config={project.config}", f"--workdir={project.workdir}", "--dry-run"]
    assert main.run(["sweep", *flags, "--sweep.mine.weight=0,1"]) == 0
    states = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:2]]
    assert states == ["finished", "stale"]
    assert project.files_in("") == before


def test_a_stale_run_that_a_job_still_holds_stays_and_is_left_out_of_the_report(project):
    before = project.files_in(MINE)
    project.edit("weight > 0", "weight > 0.5")
    with lock.hold(RunFolder(project.workdir / MINE)):
        assert project.sweep().elsewhere == [MINE]
    assert project.files_in(MINE) == before
    stored, folders = sweep_file.read(RunFolder(project.workdir))
    baseline, mine = map(results.read, stored.cells, folders)
    assert isinstance(baseline, results.FinishedCell)
    assert mine.state == "stale" and mine.cause.startswith("my_method.py has been edited")


def test_a_move_that_is_cut_short_loses_nothing(project, monkeypatch):
    before = project.files_in(MINE)
    project.edit("weight > 0", "weight > 0.5")
    rename = os.rename

    def rename_but_for_the_results(source, target):
        if os.fspath(source).endswith("results.json"):
            raise OSError("The disk is gone")
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_but_for_the_results)
        assert "The disk is gone" in project.sweep().failed[MINE]
    assert project.sweep().trained == [MINE]
    kept = project.files_in(f"former/{MINE}/1") | project.files_in(f"former/{MINE}/2")
    assert {path: kept[path] for path in before} == before


def set_aside_in_a_bucket(config):
    buckets.sign_in_anonymously()
    sweep = Sweep.create(grid.expand(config, axes=AXES), f"{buckets.URL}/sweep", None)
    former_runs.set_aside(sweep.runs[1])


@pytest.mark.slow
@pytest.mark.long
def test_a_stale_run_is_set_aside_in_a_bucket_too(project, tmp_path):
    files = project.files_in(MINE)
    project.edit("weight > 0", "weight > 0.5")
    with buckets.serve() as bucket:
        for path, content in files.items():
            bucket.put(f"sweep/{MINE}/{path}", content)
        fork = forks.Fork(tmp_path / "log", set_aside_in_a_bucket, project.config, env=bucket.env)
        fork.ends_with(0)
    assert bucket.objects == {f"sweep/former/{MINE}/1/{path}": files[path] for path in files}


def test_a_run_that_never_reached_a_checkpoint_is_not_kept(project):
    folder = RunFolder(project.workdir / MINE)
    (folder.path / "results.json").unlink()
    (folder.path / "checkpoints").rmtree()
    project.edit("weight > 0", "weight > 0.5")
    former_runs.set_aside(
        Sweep.create(grid.expand(project.config, axes=AXES), project.workdir, None).runs[1]
    )
    assert not (project.workdir / "former").exists()


def test_runs_that_stored_only_the_hash_of_the_text_are_honoured(project):
    text_hash = hashlib.sha256(METHOD.removesuffix("\n").encode()).hexdigest()
    for name in BASELINE, MINE:
        path = project.workdir / name / "config.json"
        manifest = json.loads(path.read_text())
        manifest["config"]["mine"]["sha256"] = f"my_method.py={text_hash}"
        path.write_text(json.dumps(manifest))
    assert project.sweep().skipped == [BASELINE, MINE]
    project.edit("Does nothing.", "Does little.")  # Nothing shows that this changed no code.
    outcome = project.sweep()
    assert (outcome.skipped, outcome.trained) == ([BASELINE], [MINE])


@settings(max_examples=20)
@given(
    comment=st.text(st.characters(categories=["L", "N", "P", "Zs"])),
    line=st.integers(0, METHOD.count("\n")),
)
def test_no_comment_changes_the_code_but_the_same_text_as_a_value_does(
    tmp_path_factory, comment, line
):
    folder = tmp_path_factory.getbasetemp()

    def hashes_with(statement):
        lines = METHOD.splitlines()
        lines.insert(line if statement.startswith("#") else len(lines), statement)
        (folder / "commented.py").write_text("\n".join(lines), encoding="utf-8")
        return user_code.hashes("commented:Mine", folder)

    plain = hashes_with("")
    assert user_code.changed_files(plain, hashes_with(f"# {comment}")) == ""
    assert user_code.changed_files(plain, hashes_with(f"NOTE = {comment!r}")) == "commented.py"
