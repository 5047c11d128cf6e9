"""Tables in LaTeX: quick checks of the source, and slow ones by pdflatex, where it is installed."""

import random
import re
import shutil
import string
import subprocess

import pytest

import mmprompt_jax
from mmprompt_jax.config import files
from mmprompt_jax.reporting import bootstrap, latex, latex_text, sweep_figures
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.reporting.report_table import Emphasis, ReportTable
from tests import tiny
from tests.reporting import made_up

GRIDS = [
    *(f"ablations/{path.stem}" for path in sorted((files.SHIPPED / "ablations").glob("*.py"))),
    "methods/compare",
    "methods/ragpt",
    "recipes/posters",
    "qap/grids/modalities",
]
needs_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")


@pytest.fixture
def tables_only(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 100)
    monkeypatch.setattr(sweep_figures, "robustness_curves", lambda groups, names: [])
    monkeypatch.setattr(Figure, "render", lambda figure: {"png": b""})


def numbered_table(row_count, column_count):
    """Returns a table whose cells say where they stand."""
    header = ["Name", *(f"Column {column}" for column in range(column_count))]
    rows = [
        [f"Row {row}", *(f"{row}.{column} ± 1.00" for column in range(column_count))]
        for row in range(row_count)
    ]
    return ReportTable("numbers", "Numbers", "A caption.", header, rows, label_columns=1)


def random_table(seed):
    """Returns a table of any shape, with words of any length from any of the ASCII signs."""
    rng = random.Random(seed)

    def text(most_words, longest_word):
        alphabet = rng.choice([string.ascii_lowercase, string.printable + "λΔé²±†"])
        lengths = [rng.randint(1, longest_word) for _ in range(rng.randint(1, most_words))]
        return " ".join("".join(rng.choices(alphabet, k=length)) for length in lengths)

    labels = rng.randint(1, 6)
    numbers = rng.choice([0, 1, 3, 8, 21])
    size = rng.choice([(1, 8), (3, 12), (8, 60)])
    rows = []
    for _ in range(rng.choice([1, 5, 70])):
        scores = [f"{rng.gauss(0, 50):.2f} ± {rng.random():.2f}" for _ in range(numbers)]
        rows.append([text(*size) for _ in range(labels)] + scores)
    return ReportTable(
        "random",
        text(5, 90),
        text(60, 12),
        [text(3, 10) for _ in rows[0]],
        rows,
        labels,
        notes=[text(9, 9)],
        emphases={(0, labels + column): Emphasis(True, "†") for column in range(numbers)},
        section_columns=[0] if labels > 1 and seed % 2 else [],
    )


def compile_article(folder, sources, options):
    """Returns the log of pdflatex for an article that holds these tables, with booktabs alone."""
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    body = "\\clearpage\n".join(sources)
    (folder / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-interaction=batchmode", "-no-shell-escape", "paper.tex"]
    finished = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    log = (folder / "paper.log").read_text(errors="replace")
    assert finished.returncode == 0, re.findall("^!.*", log, re.MULTILINE)
    return log


def assert_fits(folder, sources):
    for options in ("10pt", "11pt", "12pt", "twocolumn"):
        log = compile_article(folder, sources, options)
        assert not re.findall("Overfull.*|Float too large.*|Missing character.*", log), options
    labels = re.findall(r"\\newlabel\{(.*?)\}\{\{(\d+)\}", (folder / "paper.aux").read_text())
    assert [int(number) for number in dict(labels).values()] == list(range(1, len(sources) + 1))


def assert_report_fits(workdir):
    """Writes a report, checks all its tables, and returns their names."""
    mmprompt_jax.report(workdir)
    paths = sorted(workdir.glob("tables/*.tex"))
    assert len(paths) >= 3
    assert_fits(workdir, [path.read_text() for path in paths])
    return [path.stem for path in paths]


@pytest.mark.parametrize(("row_count", "column_count"), [(3, 2), (3, 20), (150, 2), (90, 9)])
def test_a_divided_table_has_each_cell_once_in_its_row_and_under_its_heading(
    row_count, column_count
):
    source = latex.source(numbered_table(row_count, column_count), "my run/1")
    found = []
    for tabular in re.findall(r"\\toprule\n(.*?)\\bottomrule", source, re.DOTALL):
        header, body = tabular.split("\\midrule\n")
        columns = re.findall(r"\d+", header)
        for line in body.splitlines():
            row = re.match(r"Row (\d+)", line)[1]
            cells = re.findall(r"& (\d+)\.(\d+)", line)
            assert cells == [(row, column) for column in columns]
            found += cells
    assert len(found) == len(set(found)) == row_count * column_count
    assert re.findall(r"\\label\{(.*)\}", source) == ["tab:my-run-1"]
    assert ("(continued)" in source) == (row_count > 3)
    assert (source.count(r"\toprule") == 1) == ((row_count, column_count) == (3, 2))


def test_sections_become_headings_and_a_lone_one_goes_into_the_caption():
    rows = [["Films", "a", "-1.00"], ["Memes", "b", "2.00"], ["Films", "c", "3.00"]]
    header = ["Data", "Method", "Score"]

    def source_of(rows):
        table = ReportTable("t", "T", "Said.", header, rows, 2, ["a\n\\b"], section_columns=[0])
        return latex.source(table, "t")

    body = source_of(rows).partition(r"\midrule")[2]
    assert re.findall(r"Films|Memes|\w & \S+", body) == [
        *("Films", "a & $-$1.00", "c & 3.00"),
        *("Memes", "b & 2.00"),
    ]
    assert r"\caption{T. Data: Films. Said.}" in source_of(rows[::2])
    assert "\n% a \\b\n" in source_of(rows)


@pytest.mark.parametrize("seed", range(20))
def test_wrapped_lines_fit_and_lose_no_character(seed):
    rng = random.Random(seed)
    text = latex_text.tidy("".join(rng.choices(string.printable + "    ", k=200)))
    line_width = rng.uniform(1.2, 30)
    lines = latex_text.wrap(text, line_width)
    assert max(map(latex_text.width, lines)) <= line_width
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")


@pytest.mark.slow
@needs_pdflatex
@pytest.mark.parametrize("grid", GRIDS)
def test_every_table_of_a_shipped_grid_fits_an_article(grid, table, tmp_path, tables_only):
    # This grid reads the backbone's depth, so it needs one that is on the disk.
    overrides = {"backbone.name": str(table / "backbone")} if grid.endswith("figure6") else {}
    sweep = made_up.sweep(grid, tmp_path / "sweep", overrides, {"seed": [0, 1]})
    assert_report_fits(tmp_path / "sweep")
    (sweep.runs[-1].folder.path / "results.json").unlink()
    assert "unfinished" in assert_report_fits(tmp_path / "sweep")


@pytest.mark.slow
@needs_pdflatex
@pytest.mark.parametrize("more_axes", [{}, {"data.folds": [3], "data.fold": [0, 1, 2]}])
def test_the_example_method_against_two_baselines_fits_an_article(more_axes, tmp_path, tables_only):
    example = shutil.copytree(tiny.ROOT / "examples/new_method", tmp_path / "example")
    with open(example / "config.py", "a") as config:
        config.write(
            "def sweep(config, add):\n"
            "    for kind, length in ('none', 0), ('attention', 0), ('none', 2):\n"
            "        add({'prompt.kind': kind, 'input_prompt.length': length})\n"
        )
    axes = {"missing.rate": [0.3, 0.7], "seed": [0, 1], **more_axes}
    made_up.sweep(example / "config.py", tmp_path / "sweep", axes=axes)
    assert "against_baseline" in assert_report_fits(tmp_path / "sweep")
    assert "Input-dependent" in (tmp_path / "sweep/tables/scores.tex").read_text()


@pytest.mark.slow
@needs_pdflatex
def test_every_table_of_a_single_run_fits_an_article(finished_run, tmp_path, tables_only):
    assert "confusion" in assert_report_fits(shutil.copytree(finished_run, tmp_path / "run"))


@pytest.mark.slow
@needs_pdflatex
def test_tables_of_any_shape_and_text_fit_an_article(tmp_path):
    tables = [*map(random_table, range(40)), numbered_table(3000, 2)]
    assert_fits(tmp_path, [latex.source(table, str(n)) for n, table in enumerate(tables)])


@pytest.mark.slow
@needs_pdflatex
def test_the_check_notices_a_table_that_does_not_fit(tmp_path):
    source = latex.source(numbered_table(3, 6), "wide").replace(r"\frenchspacing", r"\large")
    with pytest.raises(AssertionError, match="Overfull"):
        assert_fits(tmp_path, [source])
