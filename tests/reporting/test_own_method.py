"""A method of the user's is reported as one more method, beside its baselines."""

import pytest

from mmprompt_jax.reporting import bootstrap, report, sweep_figures
from mmprompt_jax.reporting.figures import Figure
from tests import tiny
from tests.reporting import made_up

EXAMPLE = tiny.ROOT / "examples/new_method"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    monkeypatch.setattr(sweep_figures, "robustness_curves", lambda *_: [])


def only_panel(sweep):
    (figure,) = (part for part in report.of_sweep(sweep.workdir).parts if isinstance(part, Figure))
    (panel,) = figure.panels
    return panel


def per_cent(runs):
    return [100 * run.folder.read_json("results.json")["test"]["all"] for run in runs]


def test_the_example_against_two_baselines_gives_one_figure_with_three_lines(tmp_path):
    sweep = made_up.sweep(str(EXAMPLE / "compare.py"), tmp_path)
    lines = only_panel(sweep).series
    assert [line.label for line in lines] == ["No prompts", "Attention-level", "Self-distillation"]
    for number, line in enumerate(lines):
        assert (line.form, list(line.x)) == ("line", [0.3, 0.5, 0.7])
        assert list(line.y) == pytest.approx(per_cent(sweep.runs[number::3]))


def test_a_switch_on_the_command_line_is_no_axis_and_its_baseline_counts_once(tmp_path):
    axes = {"input_prompt.length": [0, 4], "input_prompt.hidden": [8, 16]}
    sweep = made_up.sweep(str(EXAMPLE / "config.py"), tmp_path, axes=axes)
    mine, baseline = only_panel(sweep).series
    assert (list(mine.x), baseline.form) == ([8, 16], "level")
    assert [*baseline.y, *mine.y] == pytest.approx(per_cent(sweep.shard_runs))


def test_several_values_of_a_switch_run_along_the_figure_above_a_level_baseline(tmp_path):
    axes = {"input_prompt.length": [0, 2, 4]}
    mine, baseline = only_panel(
        made_up.sweep(str(EXAMPLE / "config.py"), tmp_path, axes=axes)
    ).series
    assert (mine.label, list(mine.x)) == ("Input-dependent prompt", [2, 4])
    assert (baseline.label, baseline.form) == ("No prompts", "level")
