import csv
import html
import io
import json
import re
import statistics

import pytest
from PIL import Image
from sklearn.metrics import f1_score

import mmprompt_jax
from data_pipelines.errors import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import files, load_config, to_settings
from mmprompt_jax.evaluation import robustness
from mmprompt_jax.experiments.runner import Sweep
from mmprompt_jax.reporting import bootstrap, paper, report
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from tests.reporting import made_up

KINDS = {"prompt.kind": ["none", "attention", "input"]}
ABLATIONS = sorted(path.stem for path in (files.SHIPPED / "ablations").glob("*.py"))


def parts_of(sweep: Sweep):
    """Returns the tables and the figures, each by name."""
    parts = report.of_sweep(sweep.workdir).parts
    figures = {part.name: part for part in parts if isinstance(part, Figure)}
    return {part.name: part for part in parts if not isinstance(part, Figure)}, figures


def rows_of(workdir):
    return list(csv.DictReader((workdir / "results.csv").read_text().splitlines()))


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    monkeypatch.setattr(robustness, "MASK_SEEDS", range(2))


@pytest.fixture
def unpainted(monkeypatch):
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})


@pytest.mark.parametrize("name", ABLATIONS)
def test_every_shipped_grid_has_a_table_and_a_figure(name, table, tmp_path, few_draws):
    overrides = {"backbone.name": str(table / "backbone"), "data.name": "food101"}
    sweep = made_up.sweep(f"ablations/{name}", tmp_path, overrides)
    tables, figures = parts_of(sweep)
    drawn = [series for panel in figures["scores"].panels for series in panel.series]
    assert sum(len(series.y) for series in drawn) == len(sweep.grid.cells)
    listed = [
        cell for row in tables["scores"].rows for cell in row[tables["scores"].label_columns :]
    ]
    assert sorted(filter(None, listed)) == sorted(f"{y:.2f}" for x in drawn for y in x.y)
    assert "Paper" not in tables["scores"].header
    assert Image.open(io.BytesIO(figures["scores"].render()["png"])).width > 1000


def test_table_1_has_the_papers_form_and_its_numbers(tmp_path, few_draws):
    tables, _ = parts_of(made_up.sweep("ablations/table1", tmp_path))
    scores = tables["scores"]
    methods = ["No prompts", "Paper", "Attention-level", "Paper", "Input-level", "Paper"]
    assert scores.header == ["Dataset", "Missing", "Image / text kept", "Metric", *methods]
    assert len(scores.rows) == 9 and len(tables["against_baseline"].rows) == 18
    assert scores.rows[0][:4] == ["MM-IMDb", "text", "100% / 30%", "macro-F1 (%)"]
    assert scores.rows[0][5::2] == ["35.13", "38.16", "39.22"]
    assert scores.rows[8][:4] == ["Hateful Memes", "text or image", "65% / 65%", "AUROC (%)"]
    assert scores.rows[8][5::2] == ["62.48", "64.55", "66.07"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 0.4266),
        ({"backbone.name": "/weights/vilt_200k_mlm_itm.ckpt", "prompt.last_layer": 5}, 0.4266),
        ({"prompt.kind": "none", "backbone.trainable": True}, 0.4645),
        ({"missing.train.rate": 0.3, "missing.test.rate": 0.3}, 0.484),
        ({"backbone.name": "someone/else"}, None),
        ({"backbone.text": "bert", "backbone.image": "vit"}, None),
        ({"data.name": "table"}, None),
        ({"missing.test.type": "text"}, None),
        ({"prompt.length": 8}, None),
        ({"prompt.sharing": "pool"}, None),
        ({"prompt.kind": "none", "lora.rank": 4}, None),
        ({"loss.balance": 0.5}, None),
        ({"train.batch_size": 128}, None),
        ({"data.max_text_length": 128}, None),
        ({"data.folds": 5}, None),
        ({"optimizer.head.learning_rate": 1e-3}, None),
        ({"seed": 3, "runtime.fsdp": 2, "calibration.priors": True}, 0.4266),
        ({"prompt.kind": "none", "head.enlarged": True}, None),
    ],
)
def test_the_papers_number_stands_only_beside_its_own_setting(changes, expected):
    assert paper.score(to_settings(load_config("mmimdb", changes))) == expected


def test_the_files_agree_with_the_runs(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, axes=KINDS | {"seed": [0, 1, 2]})
    page = mmprompt_jax.report(tmp_path).read_text()
    scores = [run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs]
    assert [float(row["score"]) for row in rows_of(tmp_path)] == scores
    mean, spread = statistics.mean(scores[6:]), statistics.stdev(scores[6:])
    cell = f"{100 * mean:.2f} ± {100 * spread:.2f}"
    assert cell in page
    markdown = " ".join((tmp_path / "tables/scores.md").read_text().split())
    assert f"| Input-level | accuracy (%) | {cell} |" in re.sub(r"\\?\*", "", markdown)
    latex = (tmp_path / "tables/scores.tex").read_text().replace("}", "")
    assert cell.replace(" ± ", r"$\pm$") in latex
    assert f"Input-level,accuracy (%),{cell}" in (tmp_path / "tables/scores.csv").read_text()
    assert (tmp_path / "figures/robustness.pdf").read_bytes().startswith(b"%PDF")
    assert page.count("src=") == page.count('src="data:') == 2
    written = [path for path in tmp_path.glob("*/*") if path.parent.name in ("figures", "tables")]
    links = [tmp_path / link for link in re.findall('href="(.*?)"', page)]
    assert sorted(links) == sorted([*written, tmp_path / "results.csv"]) and len(links) == 17

    tables, figures = parts_of(sweep)
    gain = 100 * (mean - statistics.mean(scores[:3]))
    assert tables["against_baseline"].rows[1][:3] == ["Input-level", "3", f"{gain:+.2f}"]
    titles = [panel.title for panel in figures["robustness"].panels]
    assert titles == ["Missing text", "Missing image", "Missing text or image"]
    for panel in figures["robustness"].panels:
        assert [x.label for x in panel.series] == ["No prompts", "Attention-level", "Input-level"]


def test_lora_is_compared_with_the_run_that_has_neither_it_nor_prompts(tmp_path):
    axes = {"prompt.kind": ["none", "attention"], "lora.rank": [0, 4]}
    sweep = made_up.sweep("demo", tmp_path, axes=axes)
    plain, *others = (run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs)
    rows = parts_of(sweep)[0]["against_baseline"].rows
    assert [row[2] for row in rows] == [f"{100 * (x - plain):+z.2f}" for x in others]

    (sweep.runs[0].folder.path / "results.json").unlink()
    assert "against_baseline" not in parts_of(sweep)[0]


def test_calibrated_scores_stand_beside_the_fixed_ones(tmp_path, unpainted):
    sweep = made_up.sweep("mmimdb", tmp_path, axes={"prompt.kind": ["none", "input"]})
    run, thresholds = sweep.runs[1], [0.8, -0.9, 0.3]
    Calibration([1.0] * 3, thresholds).save(run.folder)
    stored = CaseLogits.load(run.folder, "test")
    cases = masks.cases_of(run.settings, stored.index, ("text", "image"), "test", seed=0)
    fixed, fitted = (
        f1_score(stored.index.labels, stored.select(cases) >= cut, average="macro")
        for cut in (0, thresholds)
    )
    table = parts_of(sweep)[0]["cases"]
    plain, calibrated = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert [plain["Calibrated"], calibrated["Minutes"]] == ["\N{EN DASH}", "1.5"]
    assert calibrated["All"] == f"{100 * fixed:.2f}" != f"{100 * fitted:.2f}"
    assert calibrated["Calibrated"] == f"{100 * fitted:.2f}"
    mmprompt_jax.report(tmp_path)
    assert float(rows_of(tmp_path)[1]["calibrated_score"]) == pytest.approx(fitted)
    alone = report.of_run(run.folder, {}).parts[0]
    assert alone.rows[0][2:4] == [f"{100 * fixed:.2f}", f"{100 * fitted:.2f}"]


def test_figure_7_has_its_baselines_and_the_parameter_shares(tmp_path):
    _, figures = parts_of(made_up.sweep("ablations/figure7", tmp_path))
    (panel,) = figures["scores"].panels
    ours = [(x.label, x.form) for x in panel.series if not x.from_paper]
    assert ours == [("Input-level", "line"), ("No prompts", "level"), ("Enlarged head", "level")]
    assert panel.ticks[16] == f"16\n{100 * 2304 / 1_004_304:.2f}%"


@pytest.mark.parametrize("finished", [0, 3])
def test_an_unfinished_sweep_says_what_is_left_out(finished, tmp_path, unpainted):
    sweep = made_up.sweep("demo", tmp_path, axes=KINDS | {"seed": [0, 1]}, finished=finished)
    sweep.runs[-1].folder.write_json("failure.json", {"cause": "It diverged.", "time": 0})
    page = mmprompt_jax.report(tmp_path).read_text()
    states = ["finished"] * finished + ["new"] * (5 - finished) + ["failed"]
    assert [row["state"] for row in rows_of(tmp_path)] == states
    assert f"{finished} of 6 finished" in page and "It diverged." in page
    assert ("(1 of 2 seeds)" in page) == bool(finished)

    for run in sweep.runs:
        made_up.finish(run)
    (tmp_path / "tables/mine.md").write_text("Not the report's.")
    mmprompt_jax.report(tmp_path)
    assert not (tmp_path / "tables/unfinished.md").exists()
    assert (tmp_path / "tables/mine.md").exists()


def test_untested_runs_show_validation_scores_as_such(tmp_path):
    tables, figures = parts_of(made_up.sweep("mmimdb", tmp_path, {"train.test": False}, KINDS))
    assert all(row[-1].endswith("(validation)") for row in tables["scores"].rows)
    assert "against_baseline" not in tables and list(figures) == ["scores"]
    assert figures["scores"].panels[0].y_label == "Validation macro-F1 (%)"


def test_the_cells_of_one_grid_may_have_one_modality_or_three(tmp_path):
    axes = {"data.features": ["", "visual,audio"]}
    sweep = made_up.sweep("qap/mosei", tmp_path, {"missing.test.rate": 0.7}, axes, finished=0)
    made_up.finish(sweep.runs[0], ("text",))
    made_up.finish(sweep.runs[1], ("text", "visual", "audio"))
    tables, figures = parts_of(sweep)
    assert sum(x.startswith(("Missing", "Complete")) for x in tables["cases"].header) == 7
    assert [row[0] for row in tables["cases"].rows] == ["(none)", "visual,audio"]
    lines = {panel.title: len(panel.series) for panel in figures["robustness"].panels}
    assert lines == {
        "Missing any inputs": 2,
        "Missing text": 1,
        "Missing visual": 1,
        "Missing audio": 1,
    }
    assert Image.open(io.BytesIO(figures["robustness"].render()["png"])).height > 1000


def test_runs_of_other_data_or_settings_are_not_mixed_in(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, axes={"seed": [0, 1]})
    made_up.finish(sweep.runs[1], data="edited")
    with pytest.raises(UserError, match="The data changed between"):
        mmprompt_jax.report(tmp_path)

    path = sweep.runs[1].folder.path / "config.json"
    manifest = json.loads(path.read_text())
    manifest["config"]["train"]["epochs"] += 1
    path.write_text(json.dumps(manifest))
    tables, _ = parts_of(sweep)
    assert tables["unfinished"].rows == [
        ["seed=1", "replaced", "The run in its folder was trained with a different train.epochs."]
    ]


def test_users_text_stays_text(tmp_path, unpainted):
    text = r"=<b>&$\oops{_}$|%"
    made_up.sweep("demo", tmp_path, {"train.test": False}, {"data.columns.text": [text, "plain"]})
    page = mmprompt_jax.report(tmp_path).read_text()
    assert "<b>" not in page and html.escape(text) in page
    latex = r"=\ensuremath{<}b\ensuremath{>}\&\$\textbackslash{}oops\{\_\}\$\textbar{}\%"
    assert latex in (tmp_path / "tables/scores.tex").read_text()
    assert r"=\<b\>\&\$\\oops{\_}\$\|%" in (tmp_path / "tables/scores.md").read_text()
    assert rows_of(tmp_path)[0]["data.columns.text"] == f"'{text}"
    assert f"\n'{text}," in (tmp_path / "tables/scores.csv").read_text()


def test_a_regression_is_in_its_own_units_and_query_prompts_have_a_baseline(tmp_path):
    axes = {"query.kind": ["none", "linear"], "prompt.kind": ["none", "attention"]}
    sweep = made_up.sweep("qap/mosei", tmp_path, axes=axes, modalities=("text", "audio"))
    tables, _ = parts_of(sweep)
    errors = [run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs]
    assert [row[1:] for row in tables["scores"].rows] == [
        ["MAE (lower is better)", f"{error:.4f}"] for error in errors
    ]
    assert [row[2] for row in tables["against_baseline"].rows] == [
        f"{error - errors[0]:+.4f}" for error in errors[1:]
    ]


def test_the_recipe_is_titled_by_its_method(tmp_path):
    tables, _ = parts_of(made_up.sweep("recipes/methods", tmp_path))
    rows = [
        dict(zip(tables["against_baseline"].header, x, strict=True))
        for x in tables["against_baseline"].rows
    ]
    assert (rows[-1]["Method"], rows[-1]["Baseline"], len(rows)) == ("LoRA", "No prompts", 5)


@pytest.mark.parametrize("tested", [True, False])
def test_each_cell_of_a_shared_run_is_calibrated_by_its_own_settings(tmp_path, tested):
    axes = {"calibration.thresholds": [False, True], "calibration.temperatures": [False, True]}
    same_masks = {"missing.val.rate": 0, "missing.test.rate": 0}
    sweep = made_up.sweep("mmimdb", tmp_path, {"train.test": tested, **same_masks}, axes)
    (run,) = sweep.shard_runs
    stored = CaseLogits.load(run.folder, "test")
    stored.save(run.folder, "val")
    Calibration([1.0] * 3, [99.0] * 3).save(run.folder)  # Of both flags. It predicts no label.
    cells = report.of_sweep(sweep.workdir).cells
    plain, tempered, cut, both = (cell.calibrated_score for cell in cells)
    assert (plain, tempered, both) == (None, cells[0].summary["scores"]["all"], 0)
    pairs = zip(stored.select(stored.index.cases).T, stored.index.labels.T, strict=True)
    best = [max(f1_score(truth, x >= level) for level in x[truth]) for x, truth in pairs]
    assert cut == pytest.approx(statistics.mean(best))


def test_the_command_refuses_a_folder_of_neither_kind(tmp_path, capsys):
    assert main.run(["report", f"--workdir={tmp_path}"]) == 1
    assert "neither a run nor a sweep" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
