import pytest

import mmprompt_jax
from mmprompt_jax.exporting.export import export
from tests import tiny
from tests.serving import browser


@pytest.fixture(scope="session")
def exported(finished_run, tmp_path_factory):
    """The export of `finished_run`, whose backbone has been given a licence."""
    folder = tmp_path_factory.mktemp("exported")
    backbone = tiny.write_backbone(folder / "tiny-vilt")
    (backbone / "README.md").write_text("---\ntags: [a]\nlicense: mit\n---\nlicense: not this\n")
    (backbone / "LICENSE").write_text("Permission is granted.")
    export(finished_run, folder / "export", {"backbone.name": str(backbone)})
    return folder / "export"


@pytest.fixture(scope="session")
def onnx_exported(finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx") / "export"
    export(finished_run, folder, format="onnx")
    return folder


@pytest.fixture(scope="session")
def model(exported):
    return mmprompt_jax.load(exported)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with browser.chromium(tmp_path_factory.mktemp("profile")) as process:
        yield process


@pytest.fixture
def page(chromium, tmp_path):
    """A new tab, which leaves a screenshot in the test's temporary folder."""
    tab = browser.Tab(chromium)
    yield tab
    tab.screenshot(tmp_path / "page.png")
    title = tab.value("document.title")
    tab.close()
    assert (tab.script_errors, title) == ([], "mmprompt")
