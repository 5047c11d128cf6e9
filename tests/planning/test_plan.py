"""Plans of runs and sweeps, against real runs and against arithmetic done by hand."""

import dataclasses
import importlib.util
import json
import math
import re

import pytest

from data_pipelines.errors import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import load_config, to_settings
from mmprompt_jax.experiments import grid
from mmprompt_jax.planning import loading, wording
from mmprompt_jax.planning.assumed import AssumedResources
from mmprompt_jax.planning.plan import make_plan
from mmprompt_jax.planning.planned_setup import PlannedSetup
from mmprompt_jax.planning.stages import CACHING, TEST, TRAINING, VALIDATION, Scheduler
from mmprompt_jax.planning.target import Target
from mmprompt_jax.runtime.devices import DEVICES
from mmprompt_jax.training.validation import Validation
from tests import tiny

H200 = Target.parse("h200")
HAS_PLUGIN = any(map(importlib.util.find_spec, ["jax_cuda12_plugin", "jax_cuda13_plugin"]))


def plan_of(table, target=H200, **changes):
    return make_plan([grid.Cell({}, to_settings(tiny.config(table, **changes)))], target)


def setup_of(config):
    return PlannedSetup(to_settings(config), AssumedResources(), H200)


def indexes_of(run):
    return {name: split.index for name, split in run.dataset.splits.items()}


def test_the_steps_and_the_weights_are_those_of_the_real_run(table, finished_run):
    results = json.loads((finished_run / "results.json").read_text())
    plan = plan_of(table, runtime__precision="float32")
    counts = results["parameters"]
    assert plan.steps == results["steps"]
    assert plan.memory.weights == 4 * (counts["trainable"] + counts["frozen"])
    assert plan.memory.optimizer == 3 * 4 * counts["trainable"]


@pytest.mark.parametrize("times, max_steps", [(1, 0), (5, 0), (9, 0), (2, 7), (1, 1)])
def test_validations_are_counted_as_training_makes_them(table, times, max_steps):
    changes = {"train__validations_per_epoch": times, "train__max_steps": max_steps}
    run = setup_of(tiny.config(table, **changes))
    validation = Validation.__new__(Validation)
    validation._setup = run
    assert run.validations == sum(map(validation.is_due, range(1, run.steps + 1)))


@pytest.mark.parametrize(
    "name, overrides, examples",
    [
        ("mmimdb", {}, round(15_552 * 5_118 / 2_608)),
        ("mmimdb", {"data.plots": "longest"}, 15_552),
        ("food101", {}, 61_142),
        ("hateful_memes", {}, 8_500),
    ],
)
def test_the_papers_datasets_need_no_files_and_no_hub(name, overrides, examples):
    run = setup_of(load_config(name, overrides))
    assert run.steps == 20 * math.ceil(examples / 256)
    lengths = run.dataset.splits["train"].index.sizes["text"][:, 0]
    expected_mean = {"mmimdb": 105, "food101": 15, "hateful_memes": 17}[name]
    assert lengths.mean() == pytest.approx(expected_mean, abs=1)
    assert run.engine.model.module.backbone.encoders["joint"].width == 768


def test_frozen_outputs_are_computed_once_for_all_epochs_and_runs(table):
    frozen = {"prompt__kind": "none", "backbone__dropout": 0.0, "missing__resample": False}
    run = setup_of(tiny.config(table, **frozen))
    scheduler = Scheduler()
    first, second = (
        [(stage.name, stage.work.examples * stage.repeats) for stage in scheduler.stages(run)]
        for _ in range(2)
    )
    # At the end, each of the 13 validation and 17 test examples is put in three cases.
    scoring = [(VALIDATION, 2 * 13), (VALIDATION, 3 * 13), (TEST, 3 * 17)]
    assert second == [(TRAINING, 2 * 44), *scoring]
    assert first[1::2] == second
    assert first[::2] == [(CACHING, 44), (CACHING, 13), (CACHING, 2 * 13), (CACHING, 3 * 17)]


@pytest.mark.slow
def test_folds_share_their_frozen_outputs(table):
    frozen = tiny.overrides(table, prompt__kind="none", backbone__dropout=0.0)
    scheduler = Scheduler()
    cached = 0
    for cell in grid.expand("table", frozen, folds=2).cells:
        stages = scheduler.stages(PlannedSetup(cell.settings, AssumedResources(), H200))
        cached += sum(stage.work.examples for stage in stages if stage.name == CACHING)
    assert cached == 3 * (44 + 13 + 17)  # Every row is tested once, in each of the three cases.


def test_a_sweep_trains_and_compiles_equal_models_once(table):
    axes = {"missing.test.rate": [0.3, 0.5], "seed": [0, 1, 2]}
    overrides = tiny.overrides(table)
    del overrides["missing.test.rate"]
    sweep = make_plan(grid.expand("table", overrides, axes).cells, H200)
    single = plan_of(table).hours_by_part
    assert (sweep.cells, len(sweep.runs), sweep.steps) == (6, 3, 3 * 12)
    assert sweep.hours_by_part[TRAINING] == pytest.approx(3 * single[TRAINING])
    assert sweep.hours_by_part["compiling"] == pytest.approx(single["compiling"])
    assert wording.report(sweep).startswith("3 runs for 6 cells on 1 x h200.")


def test_a_papers_dataset_is_divided_into_folds_without_its_files():
    rows = sum(map(len, indexes_of(setup_of(load_config("hateful_memes"))).values()))
    held_out = []
    for cell in grid.expand("hateful_memes", folds=4).cells:
        run = setup_of(cell.settings)
        assert run.steps == 20 * math.ceil(rows * 3 / 4 * 0.9 / 256)
        held_out += list(indexes_of(run)["test"].ids)
    assert len(held_out) == len(set(held_out)) == rows


@pytest.mark.slow
def test_the_command_counts_each_fold_as_a_run(table, tmp_path):
    flags = [*tiny.flags(table), "--devices=h200", f"--output={tmp_path}/plan.json"]
    assert main.run(["plan", *flags, "--folds=2"]) == 0
    runs = json.loads((tmp_path / "plan.json").read_text())["runs"]
    steps = 2 * math.ceil(74 / 2 * 0.9 / 8)
    assert [(run["name"], run["steps"]) for run in runs] == [
        (f"data.fold={fold} seed=0", steps) for fold in range(2)
    ]


def test_a_run_that_does_not_fit_is_refused_with_remedies(table):
    needed = plan_of(table).memory.total
    hardware = dataclasses.replace(H200.hardware, memory_bytes=int(needed / 2))
    with pytest.raises(UserError, match=r"Each h200 would need .* runtime\.token_budget=\d+"):
        plan_of(table, dataclasses.replace(H200, hardware=hardware))


@pytest.mark.parametrize(
    "devices, changes, message",
    [
        ("h100-8", {"runtime__fsdp": 3}, "must divide the number of devices, 8. Choose among 1, 2"),
        ("t4", {"runtime__attention": "cudnn"}, "Ampere or later.* rules out t4"),
        ("h100", {"runtime__attention": "splash"}, "needs a TPU.* rules out h100"),
        ("v6e-12", {}, "There is no slice v6e-12"),
        ("h100", {"prompt__last_layer": 7}, "prompt.last_layer"),
        ("h100", {"calibration__thresholds": True}, "several labels"),
    ],
)
def test_what_cannot_work_is_refused(table, devices, changes, message):
    with pytest.raises(UserError, match=message):
        plan_of(table, Target.parse(devices), **changes)


def test_too_many_chips_and_a_slow_host_are_a_poor_fit(table, monkeypatch):
    (warning,) = wording.warnings(plan_of(table, Target.parse("h200-8")))
    assert "only 1 of a step's examples" in warning
    monkeypatch.setattr(loading, "MOST_EXAMPLES_PER_HOST", 2)
    plan = plan_of(table)
    assert plan.hours_by_part[TRAINING] == pytest.approx(2 * 44 / 2 / 3600)
    assert "The host cannot feed its chips" in wording.warnings(plan)[-1]


def test_plan_writes_its_figures_and_replaces_only_its_own_file(table, tmp_path, capsys):
    output = tmp_path / "plan.json"
    command = ["plan", *tiny.flags(table), "--devices=v5p-8", f"--output={output}"]
    assert main.run(command) == main.run([*command, "--seeds=0,1"]) == 0
    assert "checked against nothing" in capsys.readouterr().out
    figures = json.loads(output.read_text())
    assert (figures["format_version"], figures["chips"], figures["steps"]) == (1, 4, 2 * 12)
    assert figures["chip_hours"] == pytest.approx(4 * figures["hours"])
    assert figures["hours"] == pytest.approx(sum(run["hours"] for run in figures["runs"]))
    assert figures["memory_gb"] == pytest.approx(sum(figures["memory_gb_by_part"].values()))
    output.write_text("{}")
    assert main.run(command) == 1 and output.read_text() == "{}"


def test_a_dry_run_on_a_cpu_gives_no_hours_and_writes_no_run(table, tmp_path, capsys):
    command = ["train", *tiny.flags(table), f"--workdir={tmp_path / 'run'}"]
    assert main.run([*command, "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Steps +12, with 2 validations", printed)
    assert re.search(r"Hours +not estimated", printed)
    assert main.run([*command, "--devices=h100"]) == 1
    assert "--devices is for --dry-run" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(HAS_PLUGIN, reason="The compiler's plugin is installed.")
def test_compiling_without_the_plugin_says_what_to_install(table, capsys):
    assert main.run(["plan", *tiny.flags(table), "--devices=h100", "--compile"]) == 1
    assert "pip install 'jax[cuda13]==" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PLUGIN, reason="It needs the plugin that `make estimate` installs.")
def test_the_arithmetic_is_near_the_compilers_time_and_above_its_memory():
    cells = [grid.Cell({}, to_settings(load_config("hateful_memes")))]
    target = Target.of_spec(DEVICES["h200"])
    by_arithmetic, compiled = (make_plan(cells, target, compiles) for compiles in (False, True))
    expected_hours = compiled.hours_by_part[TRAINING]
    assert by_arithmetic.hours_by_part[TRAINING] == pytest.approx(expected_hours, rel=0.15)
    assert compiled.memory.total <= by_arithmetic.memory.total < 1.5 * compiled.memory.total
