import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmprompt_jax.cli import main
from mmprompt_jax.config import files, sections, to_settings
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.experiments import grid, sweep_file, workers
from mmprompt_jax.experiments.runner import Sweep
from tests import tiny

# Cells and runs, on a backbone of two layers.
SIZES = {
    "table1": (9, 9),
    "figure4": (63, 57),
    "figure5a": (21, 3),
    "figure5b": (21, 3),
    "figure5c": (21, 3),
    "figure6": (3, 3),
    "figure7": (8, 8),
    "finetuning": (4, 4),
}


def sweep_of(config, workdir, overrides=None, axes=None, shard="0/1"):
    return Sweep.create(grid.expand(config, overrides, axes), workdir, shard)


@pytest.mark.parametrize("name", sorted(x.stem for x in (files.SHIPPED / "ablations").glob("*.py")))
def test_every_shipped_grid_takes_other_data_and_another_backbone(name, table, tmp_path):
    mine = {"data.name": "table", "data.path": str(table), "backbone.name": str(table / "backbone")}
    sweep = sweep_of(f"ablations/{name}", tmp_path, mine)
    sweep.validate(Resources())
    assert (len(sweep.grid.cells), len(sweep.shard_runs)) == SIZES[name]
    assert {run.settings.data.max_text_length for run in sweep.shard_runs} == {128}


def test_table_1_lists_27_cells_for_each_seed_and_writes_nothing(tmp_path, capsys):
    flags = ["--config=ablations/table1", f"--workdir={tmp_path}/new", "--seeds=0,1", "--dry-run"]
    assert main.run(["sweep", *flags]) == 0
    *cells, total = capsys.readouterr().out.splitlines()
    assert (len(set(cells)), total) == (54, "54 cells in 54 runs.")
    assert cells[1] == "new      data.name=mmimdb missing.type=text prompt.kind=none seed=1"
    assert not (tmp_path / "new").exists()


def test_table_1_gives_each_dataset_its_folder_and_the_settings_of_its_own_config(tmp_path):
    folders = {"mmimdb": tmp_path / "mmimdb", "food101": tmp_path, "hateful_memes": tmp_path}
    folders["mmimdb"].mkdir()
    for cell in grid.expand("ablations/table1", {"data.path": str(tmp_path)}).cells:
        name, kind = cell.axes["data.name"], cell.axes["missing.type"]
        changes = {f"missing.{split}.type": kind for split in ("train", "val", "test")}
        changes |= {"data.path": str(folders[name]), "prompt.kind": cell.axes["prompt.kind"]}
        assert cell.settings == to_settings(files.load_config(name, changes))


def test_layer_ranges_follow_the_backbones_depth(tmp_path):
    deep = tiny.write_backbone(tmp_path / "backbone", num_hidden_layers=12)
    cells = grid.expand("ablations/figure6", {"backbone.name": str(deep)}).cells
    ranges = [(cell.settings.prompt.first_layer, cell.settings.prompt.last_layer) for cell in cells]
    assert ranges == [(a, b) for a in (0, 3, 6, 9) for b in (2, 5, 8, 11) if a < b]


def test_an_override_narrows_an_axis_and_wins_over_a_default():
    mine = {"data.name": "food101", "missing.train.type": "image", "data.max_text_length": 40}
    cells = grid.expand("ablations/table1", mine, {"prompt.kind": ["input", "none"]}).cells
    assert [list(cell.axes.values()) for cell in cells] == [
        ["food101", "image", "input", 0],
        ["food101", "image", "none", 0],
    ]
    assert {cell.settings.data.max_text_length for cell in cells} == {40}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=ablations/figure4 --config.missing.test.rate=0.2", "no cell with missing.test"),
        ("--config=demo --config.seed=1 --seeds=0,1", "seed is given twice"),
        ("--config=demo --sweep.missing.rate=0,1 --config.missing.val.rate=0", "given twice"),
        ("--config=demo --sweep.prompt.lenght=1,2", "Did you mean 'prompt.length'"),
        ("--config=demo --seeds=0,,1", "seed must be a whole number"),
        ("--config=demo --sweep.head.enlarged=false,true", "In the cell head.enlarged=True"),
        ("--config=demo", "nothing to sweep"),
        ("--config=demo --folds=1", "at least 2 folds, not 1"),
        ("--config=demo --folds=3 --config.data.folds=3", "either --folds or data.folds"),
        ("--config=demo --folds=3 --config.train.test=false", "folds need train.test=true"),
        (
            "--config=mmimdb --folds=3 --config.missing.tables=masks",
            "cannot be used with data.folds",
        ),
        ("--config=demo --seeds=0 --shard=2/2", "I from 0 to N-1"),
    ],
)
def test_a_mistaken_command_is_refused(flags, message, tmp_path, capsys):
    assert main.run(["sweep", f"--workdir={tmp_path}", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_cells_share_a_run_only_if_they_train_the_same_model(tmp_path):
    axes = {"seed": [0, 1], "prompt.kind": ["none", "input"], "prompt.length": [2, 4]}
    sweep = sweep_of("demo", tmp_path, axes=axes | {"missing.test.rate": [0, 1]})
    models = ["prompt.kind=none", *(f"prompt.kind=input,prompt.length={n}" for n in (2, 4))]
    assert len(sweep.runs) == 16
    assert [run.name for run in sweep.shard_runs] == [
        f"{x},seed={n}" for x in models for n in (0, 1)
    ]


@settings(max_examples=15)
@given(st.lists(st.text(max_size=300), min_size=1, max_size=3, unique=True))
def test_any_values_give_distinct_folders_inside_the_workdir(tmp_path_factory, values):
    workdir = tmp_path_factory.getbasetemp() / "never-made"
    runs = sweep_of("demo", workdir, axes={"data.columns.text": values}).shard_runs
    assert len({run.name for run in runs}) == len(values)
    for run in runs:
        assert str(run.folder.path.parent) == str(workdir)
        assert re.fullmatch(r"[\w.,=+-]{1,255}", run.name, re.ASCII)


def test_numpy_arrays_give_the_same_sweep_as_lists(tmp_path):
    arrays = {"prompt.length": 2 ** np.arange(2), "missing.rate": np.linspace(0, 1, 2)}
    sweep = sweep_of("demo", tmp_path, axes=arrays)
    plain = sweep_of("demo", tmp_path, axes={"prompt.length": [1, 2], "missing.rate": [0.0, 1.0]})
    assert [run.name for run in sweep.runs] == [run.name for run in plain.runs]
    sweep_file.write(sweep.workdir, sweep.grid, [run.folder for run in sweep.runs])
    assert sweep_file.read(sweep.workdir)[0] == plain.grid


def test_shards_take_each_run_once(tmp_path):
    figure = grid.expand("ablations/figure5a", axes={"seed": [0, 1, 2]})
    shards = [Sweep.create(figure, tmp_path, f"{number}/4").shard_runs for number in range(4)]
    assert list(map(len, shards)) == [3, 2, 2, 2]
    assert len({run.settings for shard in shards for run in shard}) == 9


@pytest.mark.parametrize(
    ("array", "expected"),
    [((0, 0, 7, 1, 8), (0, 8)), ((5, 1, 7, 2, 4), (2, 4)), ((3, 0, 7, 1, 3), (0, 1))],
)
def test_a_slurm_array_task_knows_its_shard(array, expected, monkeypatch):
    for name, value in zip(("ID", "MIN", "MAX", "STEP", "COUNT"), array, strict=True):
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert workers.shard_of(None) == expected
    assert workers.shard_of("1/2") == (1, 2)


@pytest.mark.parametrize(("name", "count"), [("methods", 6), ("posters", 12)])
def test_compared_methods_have_the_same_encoders_masks_and_thresholds(name, count, tmp_path):
    runs = [run.settings for run in sweep_of(f"recipes/{name}", tmp_path).runs]
    assert len({tuple(sections.titles(x)) for x in runs}) == len(runs) == count
    masks = {(x.missing.train, x.missing.val, x.missing.test, x.seed) for x in runs}
    assert len(masks) == len({(x.data, x.backbone, x.calibration) for x in runs}) == 1


def test_the_compared_recipe_is_the_shipped_one(tmp_path):
    compared = sweep_of("recipes/posters", tmp_path).runs[-1].settings
    protocol = {f"missing.{x}.rate": 0.7 for x in ("train", "val", "test")}
    protocol |= {"data.max_text_length": 48, "data.image_size": 84, "train.metric": "macro_ap"}
    assert compared == to_settings(files.load_config("recipes/fast", protocol))


def test_folds_repeat_every_cell_of_a_configs_own_grid(tmp_path, capsys):
    flags = ["--config=ablations/table1", f"--workdir={tmp_path}", "--seeds=0,1", "--dry-run"]
    assert main.run(["sweep", *flags, "--config.data.name=mmimdb", "--folds=2"]) == 0
    *cells, total = capsys.readouterr().out.splitlines()
    assert total == "36 cells in 36 runs."
    assert [line.partition("prompt.kind=none ")[2] for line in cells[:4]] == [
        f"data.fold={fold} seed={seed}" for seed in (0, 1) for fold in (0, 1)
    ]


def test_a_cell_is_repeated_for_its_own_number_of_folds_unless_one_is_chosen():
    def folds_of(**arguments):
        cells = grid.expand("demo", **arguments).cells
        return [(cell.settings.data.folds, cell.settings.data.fold) for cell in cells]

    assert folds_of(folds=2) == folds_of(overrides={"data.folds": 2}) == [(2, 0), (2, 1)]
    assert folds_of(folds=3, overrides={"data.fold": 1}) == [(3, 1)]
    assert folds_of(axes={"data.folds": [0, 2]}) == [(0, 0), (2, 0), (2, 1)]
