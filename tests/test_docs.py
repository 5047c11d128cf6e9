"""The manual's links, and the pages that the source names."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = ("mmprompt_jax", "data_pipelines", "configs", "benchmarks", "examples", "deploy")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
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
