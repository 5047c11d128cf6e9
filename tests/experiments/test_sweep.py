import dataclasses
import gc
import json
import shutil
import signal
import sys

import jax
import numpy as np
import pytest

import mmprompt_jax
from data_pipelines.dataset import DataRules
from data_pipelines.errors import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.experiments import grid
from mmprompt_jax.experiments.runner import Sweep
from mmprompt_jax.reporting import report
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest, RunFolder
from mmprompt_jax.training import job
from tests import forks, probes, tiny
from tests.reporting import made_up

AXES = {"missing.test.type": ["text", "image"], "seed": [0, 1]}


def arguments(table, workdir, *extra):
    axes = [f"--sweep.{axis}={','.join(map(str, values))}" for axis, values in AXES.items()]
    return ["sweep", f"--workdir={workdir}", *tiny.flags(table), *axes, *extra]


def sweep(table, workdir, axes=AXES, **changes):
    return mmprompt_jax.sweep("table", workdir, tiny.overrides(table, **changes), axes)


def tables(workdir):
    """Returns the columns of the report's tables, but for the one of wall-clock time."""
    parts = report.of_sweep(RunFolder(workdir)).parts
    return {
        (part.name, part.caption, heading): [row[column] for row in part.rows]
        for part in parts
        if isinstance(part, ReportTable)
        for column, heading in enumerate(part.header)
        if heading != "Minutes"
    }


def logits(workdir):
    return CaseLogits.load(RunFolder(workdir), "test").logits


@pytest.fixture(scope="module")
def undisturbed(table, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    assert sweep(table, workdir).trained == ["seed=0", "seed=1"]
    return workdir


@pytest.fixture
def copy(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "copy")


def test_a_cell_is_an_ordinary_run_scored_at_its_own_test_rule(undisturbed, finished_run):
    np.testing.assert_array_equal(logits(undisturbed / "seed=0"), logits(finished_run))
    cell = report.of_sweep(RunFolder(undisturbed)).cells[2]
    assert cell.cell.axes == {"missing.test.type": "image", "seed": 0}
    direct = mmprompt_jax.evaluate(finished_run, overrides={"missing.test.type": "image"})
    assert cell.summary["scores"] == direct["test"]


@pytest.mark.slow
def test_real_folds_score_every_labelled_row_once(table, tmp_path):
    outcome = mmprompt_jax.sweep("table", tmp_path, tiny.overrides(table), folds=2)
    assert outcome.trained == ["data.fold=0,seed=0", "data.fold=1,seed=0"]
    *folds, pooled = report.of_sweep(RunFolder(tmp_path)).cells
    sizes = {"train": 44, "val": 13, "test": 17}
    ids = [f"{split}{number}" for split, size in sizes.items() for number in range(size)]
    assert sorted(pooled.logits().index.ids) == sorted(ids)
    stored = [fold.results_json for fold in folds]
    right = sum(results["test"]["all"] * results["counts"]["test"]["all"] for results in stored)
    assert pooled.summary["scores"]["all"] == pytest.approx(right / len(ids))


def test_a_dry_run_refuses_a_metric_that_the_task_lacks(table, tmp_path, capsys):
    flags = arguments(table, tmp_path / "new", "--dry-run")
    assert main.run([*flags, "--sweep.train.metric=macro_ap,loss"]) == 0
    assert main.run([*flags, "--sweep.train.metric=macro_ap,mae"]) != 0
    assert "train.metric=mae does not suit a single_label task" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def killed_sweep(flags):
    probes.signal_at(signal.SIGKILL, 10)
    sys.argv[1:] = flags
    main.main()


@pytest.mark.long
def test_a_sweep_that_is_killed_and_stopped_ends_with_the_same_tables(
    table, undisturbed, tmp_path, monkeypatch
):
    workdir = tmp_path / "sweep"
    flags = arguments(table, workdir)
    forks.Fork(tmp_path / "log", killed_sweep, flags).ends_with(-signal.SIGKILL)
    with monkeypatch.context() as patch:
        probes.signal_at(signal.SIGTERM, 10, patch.setattr)
        assert main.run(flags) == 143
    assert not (workdir / "seed=1").exists()

    assert main.run(flags) == 0
    assert json.loads((workdir / "seed=0/results.json").read_text())["resumed_from_step"] >= 10
    assert tables(workdir) == tables(undisturbed)
    for name in ("seed=0", "seed=1"):
        np.testing.assert_array_equal(logits(workdir / name), logits(undisturbed / name))


def test_a_finished_sweep_trains_nothing(table, copy, monkeypatch):
    monkeypatch.delattr(job, "train")
    outcome = sweep(table, copy)
    assert (outcome.skipped, outcome.trained, outcome.failed) == (["seed=0", "seed=1"], [], {})


def test_a_new_axis_trains_only_new_cells_which_add_no_arrays_and_no_compiling(
    table, copy, monkeypatch
):
    compiles, seen, train = [], [], job.train

    def watched(settings, workdir, resources):
        results = train(settings, workdir, resources)
        gc.collect()
        seen.append((resources, len(jax.live_arrays()), len(compiles)))
        return results

    def listen(event, seconds, **_):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    monkeypatch.setattr(job, "train", watched)
    jax.monitoring.register_event_duration_secs_listener(listen)
    outcome = sweep(table, copy, {"prompt.kind": ["input"], "seed": [0, 1, 2, 3]})
    assert outcome.skipped == ["seed=0", "seed=1"]
    assert outcome.trained == ["prompt.kind=input,seed=2", "prompt.kind=input,seed=3"]
    assert seen[0] == seen[1]
    jax.jit(lambda x: x)(0)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == seen[1][2] + 1  # The listener does hear.


def test_a_failed_run_does_not_stop_the_rest_and_is_tried_again(
    table, tmp_path, monkeypatch, capsys
):
    train = job.train

    def failing(settings, *others):
        return train(settings, *others) if settings.seed else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(job, "train", failing)
        assert main.run(arguments(table, tmp_path)) == 1
    assert "1 trained, 0 already finished, 1 failed:\n  seed=0: Zero" in capsys.readouterr().err
    assert sweep(table, tmp_path).trained == ["seed=0"]
    assert not (tmp_path / "seed=0/failure.json").exists()


def test_a_run_that_another_worker_holds_is_left_to_it(table, copy):
    shutil.rmtree(copy / "seed=1")
    with lock.hold(RunFolder(copy / "seed=1")):
        outcome = sweep(table, copy)
    assert (outcome.elsewhere, outcome.trained, outcome.failed) == (["seed=1"], [], {})


def test_an_impossible_cell_is_refused_before_the_first_starts(table, tmp_path):
    with pytest.raises(UserError, match=r"In the cell prompt\.last_layer=2 seed=0"):
        sweep(table, tmp_path, {"prompt.last_layer": [0, 2]})
    assert not list(tmp_path.iterdir())


def test_changed_settings_data_or_backbone_never_pass_as_current(table, copy, tmp_path):
    with pytest.raises(UserError, match=r"train\.epochs: 2 there, 3 here"):
        sweep(table, copy, train__epochs=3)

    moved = shutil.copytree(table, tmp_path / "moved")
    assert len(sweep(moved, copy).skipped) == 2
    other = tiny.write_backbone(tmp_path / "backbone", num_hidden_layers=1)
    with pytest.raises(UserError, match="The backbone has changed"):
        sweep(moved, copy, backbone__name=str(other))
    (moved / "test.csv").write_text((moved / "test.csv").read_text().replace(",dawn", ",farm", 1))
    with pytest.raises(UserError, match="The data has changed"):
        sweep(moved, copy, {"seed": [0, 1, 2]})
    assert not (copy / "seed=2").exists()


def test_each_gpu_gets_a_worker_with_the_same_command(table, tmp_path, monkeypatch):
    python = tmp_path / "python"
    script = f'echo "$@" > {tmp_path}/gpu-$CUDA_VISIBLE_DEVICES; [ $CUDA_VISIBLE_DEVICES = 4 ]'
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    flags = arguments(table, tmp_path / "sweep", "--folds=2")
    assert main.run([*flags, "--gpus=0"]) == 0
    assert main.run([*flags, "--gpus=0,2"]) == 1  # The second worker fails.
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == ["gpu-4", "gpu-6"]
    assert sorted((tmp_path / "gpu-6").read_text().split()) == sorted(
        ["-m", "mmprompt_jax", *flags]
    )


def test_a_setting_of_a_method_that_is_off_makes_no_new_run(tmp_path):
    axes = {"lora.alpha": [4.0, 8.0], "prompt.pool_size": [10, 20], "lora.rank": [0, 2]}
    runs = Sweep.create(grid.expand("demo", axes=axes), tmp_path, None).shard_runs
    assert sorted(run.name for run in runs) == [
        "lora.alpha=4.0,lora.rank=2,seed=0",
        "lora.alpha=8.0,lora.rank=2,seed=0",
        "lora.rank=0,seed=0",
    ]


def test_the_prompts_learning_rate_makes_no_new_run_without_a_method(tmp_path):
    axes = {"prompt.kind": ["none", "input"], "optimizer.prompts.learning_rate": [0.1, 0.2]}
    runs = Sweep.create(grid.expand("table", axes=axes), tmp_path, None).runs
    assert runs[0] == runs[1] and len({run.name for run in runs}) == 3


def test_cells_that_differ_only_in_calibration_share_a_run_that_is_not_retrained(
    table, copy, monkeypatch
):
    monkeypatch.delattr(job.loop, "fit")
    axes = {"calibration.temperatures": [False, True]}
    assert sweep(table, copy, axes).trained == ["seed=0"]
    assert sweep(table, copy, axes).skipped == sweep(table, copy, {"seed": [0]}).skipped
    assert (copy / "seed=0/calibration.json").exists()
    sweep(table, copy, axes)
    plain, fitted = report.of_sweep(RunFolder(copy)).cells
    # A temperature changes no decision among classes.
    assert (plain.calibrated_score, fitted.calibrated_score) == (
        None,
        plain.summary["scores"]["all"],
    )

    mmprompt_jax.train(tiny.config(table, missing__test__type="text"), copy / "seed=0")
    assert mmprompt_jax.load(copy / "seed=0").run.calibration is None


def test_no_new_run_is_put_beside_one_that_keeps_former_rules(table, tmp_path):
    lone = {"data__path": str(table / "train.csv")}
    made = Sweep.create(
        grid.expand("table", tiny.overrides(table, **lone), {"seed": [0]}), tmp_path, None
    )
    (run,), resources = made.runs, Resources()
    pretrained = resources.pretrained(run.settings)
    former = dataclasses.replace(pretrained.preprocessor(pretrained.tokenizer), rules=DataRules())
    data = resources.dataset(run.settings.data, former)
    made_up.finish(run)
    fingerprints = pretrained.fingerprint, data.fingerprint
    run.folder.write_manifest(
        Manifest(run.settings, data.task, data.modalities, *fingerprints, None)
    )
    assert sweep(table, tmp_path, {"seed": [0]}, **lone).skipped == ["seed=0"]
    with pytest.raises(UserError, match="an earlier release's rules for the data"):
        sweep(table, tmp_path, {"seed": [0, 1]}, **lone)
    assert not (tmp_path / "seed=1").exists()


def test_new_runs_take_over_the_rules_of_the_second_release(table, tmp_path, monkeypatch):
    (run,) = Sweep.create(
        grid.expand("table", tiny.overrides(table), {"seed": [0]}), tmp_path, None
    ).runs
    resources = Resources()
    resources.data_rules = DataRules(2)
    made_up.finish(run)
    run.folder.write_manifest(mmprompt_jax.Setup(run.settings, resources).manifest)
    versions = []

    def record_version(settings, workdir, resources):
        versions.append(mmprompt_jax.Setup(settings, resources).manifest.data_rules.version)
        return {}

    monkeypatch.setattr("mmprompt_jax.training.job.train", record_version)
    sweep(table, tmp_path, {"seed": [0, 1]})
    sweep(table, tmp_path / "apart", {"seed": [1]})
    assert versions == [2, 3]
