"""The manual's links, files, keys and printed code, and the pages that the source names."""

import pathlib
import re

import jax
import pytest

from mmprompt_jax.config import load_config, schema, to_settings
from mmprompt_jax.engine.assemble import count_params
from mmprompt_jax.planning.assumed import AssumedResources
from mmprompt_jax.planning.planned_setup import PlannedSetup
from mmprompt_jax.planning.target import Target

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]  # That also names what is gone.
SOURCES = ("mmprompt_jax", "data_pipelines", "configs", "benchmarks", "examples", "deploy")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings}


def links(page):
    return [x for x in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in x]


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert set(PAGES[2:]) - linked == set()


def test_the_source_names_only_pages_that_exist():
    paths = [x for folder in SOURCES for x in (ROOT / folder).rglob("*")]
    texts = [x.read_text() for x in paths if x.suffix in (".py", ".jinja", ".sbatch")]
    named = {x for text in texts for x in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert named
    assert [link for link in named if not resolves(link, PAGES[0])] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_exists(page):
    paths = [path.as_posix() for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", prose(page))
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_key_that_a_page_names_exists(page):
    keys = list(schema.keys())
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    pattern = rf"(?:`|--config\.|--sweep\.)((?:{sections})\.[a-z_0-9.]*[a-z0-9])[`=]"
    named = set(re.findall(pattern, page.read_text()))
    groups_of_keys = {key.rpartition(".")[0] for key in keys}
    # Two axes of a sweep that move all three splits, a function, and two files of a run.
    not_keys = {"missing.type", "missing.rate", "missing.hide", "calibration.json", "head.json"}
    unknown = named - set(keys) - groups_of_keys - not_keys
    assert [name for name in unknown if not name.endswith(".py")] == []


def test_the_readme_names_functions_and_classes_in_the_files_that_define_them():
    rows = re.findall(r"(?m)^\| \[\S+\]\((\S+\.py)\) \| (.+)", prose(ROOT / "README.md"))
    assert len(rows) == 6
    for path, description in rows:
        defined = re.findall(r"(?m)^(?:def|class) (\w+)", (ROOT / path).read_text())
        assert set(re.findall(r"`(\w+)`", description)) <= set(defined), path


def test_the_printed_orbax_recipe_is_the_tested_example():
    (printed,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text())
    example = (ROOT / "examples/load_with_orbax.py").read_text()
    assert [part for part in printed.split("\n\n") if part.strip() not in example] == []


def test_the_walk_through_a_step_has_the_sizes_of_the_real_model():
    settings = to_settings(load_config("mmimdb"))
    model = PlannedSetup(settings, AssumedResources(), Target.parse("h200")).engine.model
    params = jax.eval_shape(model.initialise, jax.random.key(0))
    page = (ROOT / "docs/training-step.md").read_text()
    assert f"one parameter of shape {list(params['prompts']['joint'].shape)}" in page
    for name, tree in params.items():
        assert f"| `{name}` | {count_params(tree):,} |" in page
