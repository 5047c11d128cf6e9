import pytest

import mmprompt_jax
from mmprompt_jax.exporting.export import export
from tests import tiny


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
def model(exported):
    return mmprompt_jax.load(exported)
