"""What makes a sweep's report fit for a paper: emphasis, names, colours and captions."""

import json
import re

import numpy as np
import pytest
from matplotlib import colors

import mmprompt_jax
from data_pipelines.errors import UserError
from mmprompt_jax.cli import main
from mmprompt_jax.config import schema
from mmprompt_jax.config.settings import MissingRule
from mmprompt_jax.evaluation import robustness
from mmprompt_jax.reporting import bootstrap, page, report, styles, wording
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.runs.folder import RunFolder
from tests.reporting import made_up

KINDS = {"prompt.kind": ["none", "attention", "input"]}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    monkeypatch.setattr(robustness, "MASK_SEEDS", range(2))
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})


def parts_of(sweep, against=None, names=None):
    parts = report.of_sweep(sweep.workdir, against, names).parts
    figures = {part.name: part for part in parts if isinstance(part, Figure)}
    return {part.name: part for part in parts if not isinstance(part, Figure)}, figures


def scores_of(sweep):
    return np.array([run.folder.read_json("results.json")["test"]["all"] for run in sweep.runs])


def bold_cells(table):
    return {cell for cell, emphasis in table.emphases.items() if emphasis.bold}


def marks_of(table):
    return {cell: emphasis.mark for cell, emphasis in table.emphases.items() if emphasis.mark}


@pytest.mark.parametrize(("config", "choose"), [("demo", np.max), ("qap/mosei", np.min)])
def test_bold_is_the_best_score_among_those_under_one_missing_rule(config, choose, tmp_path):
    axes = {"missing.rate": [0.1, 0.9], "prompt.kind": ["none", "attention"], "seed": [0, 1]}
    sweep = made_up.sweep(config, tmp_path, axes=axes)
    means = scores_of(sweep).reshape(2, 2, 2).mean(axis=2)
    rows, columns = np.nonzero(means == choose(means, axis=1, keepdims=True))
    tables, _ = parts_of(sweep)
    assert bold_cells(tables["scores"]) == set(zip(rows, 2 + columns, strict=True))
    everyone = tables["cases"].header.index("All")
    in_cases = {row for row, column in bold_cells(tables["cases"]) if column == everyone}
    assert in_cases == set(2 * rows + columns)


def test_a_score_without_a_rival_is_not_bold(tmp_path):
    tables, _ = parts_of(made_up.sweep("mmimdb", tmp_path, axes={"missing.rate": [0.1, 0.9]}))
    assert not tables["scores"].emphases and "Bold" not in tables["scores"].caption


@pytest.mark.parametrize(
    ("config", "expected"), [("mmimdb", ["*", "", "†"]), ("qap/mosei", ["†", "", "*"])]
)
def test_a_gap_is_marked_if_its_interval_lies_to_one_side_of_zero(
    config, expected, tmp_path, monkeypatch
):
    intervals = iter([(0.01, 0.2), (0.0, 0.2), (-0.2, -0.01)] * 2)
    monkeypatch.setattr(
        bootstrap,
        "paired_difference",
        lambda *pairs_and_items: bootstrap.Estimate(0.1, *next(intervals), 1),
    )
    sweep = made_up.sweep(config, tmp_path, axes={"optimizer.warmup": [0.1, 0.2, 0.3, 0.4]})
    tables, _ = parts_of(sweep, against={"optimizer.warmup": 0.1})
    assert marks_of(tables["scores"]) == {(1, 2): expected[0], (3, 2): expected[2]}
    assert marks_of(tables["against_baseline"]) == {(0, 2): expected[0], (2, 2): expected[2]}
    assert "Warmup: 0.1”), and one marked † is worse" in tables["scores"].caption

    html = mmprompt_jax.report(tmp_path, against={"optimizer.warmup": 0.1}).read_text()
    best = tables["scores"].rows[min(bold_cells(tables["scores"]))[0]][2]
    assert f"<strong>{best}</strong>" in html and html.count('<span class="mark">†<') == 2
    assert f"**{best}**" in (tmp_path / "tables/scores.md").read_text()
    assert rf"\textbf{{{best}}}" in (tmp_path / "tables/scores.tex").read_text()


def test_axes_and_values_are_renamed_in_every_table_and_figure(tmp_path):
    (config := tmp_path / "grid.py").write_text(
        "from mmprompt_jax import load_config\nfrom mmprompt_jax.experiments import Layout\n"
        "LAYOUT = Layout(names={'No prompts': 'Frozen', 'Input-level': 'Lost', 'DCP': 'Absent'})\n"
        "def get_config(): return load_config('mmimdb')\n"
    )
    axes = KINDS | {"train.epochs": [1, 2], "missing.resample": [False, True]}
    sweep = made_up.sweep(config, tmp_path / "sweep", axes=axes)
    names = {
        "Input-level": "Ours",
        "train.epochs": "Passes",
        "Method": "Model",
        "New masks in each epoch: yes": "Resampled",
    }
    tables, figures = parts_of(sweep, {"method": "Frozen"}, names)
    assert tables["scores"].header[3:] == ["Frozen", "Attention-level", "Ours"]
    assert tables["cases"].header[:3] == ["Passes", "New masks in each epoch", "Model"]
    assert tables["cases"].rows[-1][:3] == ["2", "Resampled", "Ours"]
    assert {row[-1] for row in tables["against_baseline"].rows} == {"Frozen"}
    first, second = figures["scores"].panels
    assert (first.title, second.title) == ("New masks in each epoch: no", "Resampled")
    assert first.x_label == "Passes"
    assert (first.series[-1].label, first.series[-1].method) == ("Ours", "Input-level")
    assert figures["robustness_4"].title == "Robustness (Passes: 2, Resampled)"

    with pytest.raises(UserError, match=r"no axis or value 'Input' .* Did you mean 'Input-level'"):
        mmprompt_jax.report(tmp_path / "sweep", names={"Input": "Ours"})
    with pytest.raises(UserError, match="no axes to rename"):
        mmprompt_jax.report(sweep.runs[0].folder.path, names=names)


def test_the_command_renames(tmp_path, capsys):
    made_up.sweep("demo", tmp_path, {"train.test": False}, {"prompt.kind": ["none", "input"]})
    command = ["report", f"--workdir={tmp_path}"]
    assert main.run([*command, "--rename=Input-level=Ours (λ=1)", "--rename=Method=Model"]) == 0
    lines = (tmp_path / "tables/scores.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["Model", "No prompts", "Ours (λ=1)"]
    assert r"Ours ($\lambda$=1)" in (tmp_path / "tables/scores.tex").read_text()
    for wrong, said in ("Ours", "takes OLD=NEW"), ("Method=", "new name for 'Method' is empty"):
        assert main.run([*command, f"--rename={wrong}"]) == 1
        assert said in capsys.readouterr().err


def test_a_method_has_one_colour_whichever_others_a_figure_shows(tmp_path):
    axes = {"missing.rate": [0.1, 0.5, 0.9], "head.experts": [True, False]}
    axes["prompt.kind"] = ["none", "input"]
    sweep = made_up.sweep("demo", tmp_path, {"lora.rank": 4}, axes)
    (sweep.runs[0].folder.path / "results.json").unlink()  # One figure now lacks the first method.
    _, figures = parts_of(sweep)
    colours = set()
    for name in ("scores", "robustness_1", "robustness_2"):
        (legend,) = figures[name]._draw().legends
        for text, line in zip(legend.texts, legend.legend_handles, strict=True):
            colours.add((text.get_text(), line.get_color()))
    assert len(colours) == len(dict(colours)) == len(set(dict(colours).values())) == 4


def test_lines_of_one_method_have_its_hue_in_different_shades():
    alone = styles.styles_by_label({"Input-level": "Input-level"}, [])["Input-level"]
    variants = styles.styles_by_label(dict.fromkeys("abcd", "Input-level"), []).values()
    hues = [colors.rgb_to_hsv(colors.to_rgb(style["color"]))[0] for style in (alone, *variants)]
    assert hues == pytest.approx([hues[0]] * 5, abs=0.01)
    assert len({style["color"] for style in variants}) == 4
    assert len({style["marker"] for style in variants}) == 4


def test_captions_and_headings_are_in_words(tmp_path):
    axes = {"optimizer.head.learning_rate": [0.1, 0.01], "prompt.kind": ["none", "input"]}
    overrides = {"missing.test.type": "text", "calibration.thresholds": True}
    sweep = made_up.sweep("mmimdb", tmp_path, overrides, axes, finished=3)
    folder = sweep.runs[0].folder
    folder.write_json("results.json", folder.read_json("results.json") | {"cut_texts": {"test": 3}})
    tables, figures = parts_of(sweep, {"prompt.kind": "none"})
    texts = [f"{part.title} {part.caption}" for part in (*tables.values(), *figures.values())]
    texts += [heading for table in tables.values() for heading in table.header]
    texts += [series.label for series in figures["robustness"].panels[0].series]
    assert not set(re.findall(r"\w+(?:\.\w+)+", " ".join(texts))) & set(schema.keys())
    assert tables["scores"].header[0] == "Head learning rate"
    assert tables["scores"].notes == ["Texts cut to data.max_text_length: 3 in test."]
    assert wording.CURVE_MASKS_NOTE in figures["robustness"].caption

    facts = report.of_sweep(sweep.workdir).facts
    assert facts["Number of seeds"] == "1 (seed 0)"
    assert facts["Hidden inputs"] in tables["scores"].caption
    assert facts["Hidden inputs"] == (
        "In training, 70% of the complete examples lose either text or image. "
        "In testing, 70% of the complete examples lose text."
    )


@pytest.mark.parametrize(
    ("rule", "modalities", "expected"),
    [
        (("both", 0.7), "ab", "70% of the complete examples lose either a or b."),
        (("one", 0.5), "abc", "50% of the complete examples lose any one input."),
        (
            ("both", 1),
            "abc",
            "100% of the complete examples lose some of their inputs, but never all.",
        ),
        (("both", 0.1), "abcd", "10% of the complete examples lose any one input."),
        (("a", 0), "ab", "No input is hidden."),
        (("both", 0.7), "a", "No input is hidden."),
    ],
)
def test_a_missing_rule_in_words(rule, modalities, expected):
    assert wording.missing_rule_sentence(MissingRule(*rule), tuple(modalities)) == expected


def test_a_case_without_examples_gets_no_column(tmp_path):
    overrides = {f"missing.{split}.type": "audio" for split in ("val", "test")}
    overrides["missing.test.rate"] = 0.5
    sweep = made_up.sweep("qap/mosei", tmp_path, overrides, {"seed": [0]}, finished=0)
    made_up.finish(sweep.runs[0], ("text", "visual", "audio"))  # The data itself lacks some.
    header = parts_of(sweep)[0]["cases"].header
    assert header[2:-3] == ["All", "Complete", "Missing text", "Missing visual", "Missing audio"]


def test_a_table_may_link_a_further_file_or_be_only_a_remark(tmp_path):
    table = ReportTable("rows", "Rows", "Some.", ["Id"], [["1"]], 1, link="all rows.csv")
    remark = ReportTable("absent", "Absent", "Too few.", [], [], 0, notes=["Add <more>."])
    page.write(RunFolder(tmp_path), {}, [table, remark])
    html = (tmp_path / "report.html").read_text()
    assert '<a href="all%20rows.csv">all rows.csv</a>' in html and html.count("<table") == 1
    assert "Too few." in html and "<li>Add &lt;more&gt;.</li>" in html
    assert {path.stem for path in (tmp_path / "tables").iterdir()} == {"rows"}


def test_cross_validated_scores_are_called_so_and_have_their_intervals(tmp_path):
    axes = {"prompt.kind": ["none", "input"], "data.fold": [0, 1, 2]}
    sweep = made_up.sweep("demo", tmp_path, {"data.folds": 3}, axes, finished=2)
    assert not parts_of(sweep)[1]  # No method has all its folds yet.
    for run in sweep.runs:
        made_up.finish(run)
    tables, figures = parts_of(sweep)
    assert tables["scores"].header == ["Method", "Metric", "Score", "95% interval"]
    # The folds are equally large, so the pooled accuracy is the mean of theirs.
    accuracies = 100 * scores_of(sweep).reshape(2, 3).mean(axis=1)
    for row, accuracy in zip(tables["scores"].rows, accuracies, strict=True):
        low, high = json.loads(row[3])
        assert row[2] == f"{accuracy:.2f}" and low < accuracy < high
    for part in tables["scores"], tables["against_baseline"], tables["cases"], *figures.values():
        assert "held-out rows of 3 folds" in part.caption
    y_labels = {figure.panels[0].y_label for figure in figures.values()}
    assert y_labels == {"Cross-validated accuracy (%)"}


@pytest.mark.parametrize("layers", [[None, 11], [None, 3, 11]])
def test_a_setting_left_at_none_is_a_row_of_its_own_and_no_further_seed(layers, tmp_path):
    sweep = made_up.sweep("mmimdb", tmp_path, axes={"prompt.last_layer": layers, "seed": [0, 1]})
    tables, figures = parts_of(sweep)
    means = 100 * scores_of(sweep).reshape(len(layers), 2).mean(axis=1)
    rows = tables["scores"].rows
    assert [row[0] for row in rows] == ["auto", *map(str, layers[1:])]
    for row, mean in zip(rows, means, strict=True):
        assert any(cell.startswith(f"{mean:.2f} ±") for cell in row)
    assert len(figures["scores"].panels[0].series[0].x) == len(layers)


def test_a_switch_without_effect_adds_no_seed(tmp_path):
    axes = {"head.experts": [False, True], "head.kernel": [False, True]}
    tables, _ = parts_of(made_up.sweep("demo", tmp_path, {"prompt.kind": "none"}, axes))
    assert "from one seed" in tables["scores"].caption
    assert len(tables["scores"].rows) == 3


def test_captions_name_a_method_that_trained_on_hidden_inputs(tmp_path):
    sweep = made_up.sweep("demo", tmp_path, axes=KINDS)
    folder = sweep.runs[1].folder
    results = folder.read_json("results.json")
    folder.write_json("results.json", results | {"trained_on_hidden_inputs": True})
    tables, figures = parts_of(sweep)
    for part in tables["scores"], figures["scores"]:
        assert " “Attention-level” also trained on the hidden inputs." in part.caption


def test_a_caption_owns_to_resampling_in_only_some_runs(tmp_path):
    axes = {"missing.resample": [False, True]}
    tables, _ = parts_of(made_up.sweep("demo", tmp_path, {"missing.train.rate": 0.0}, axes))
    assert "no input is hidden, except that resampling" in tables["scores"].caption
