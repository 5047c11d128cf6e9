import pytest

import mmprompt_jax
from tests import probes, tiny


@pytest.fixture(scope="session")
def undisturbed(table, tmp_path_factory):
    """The workdir of a `probes.LONG` run on one device."""
    workdir = tmp_path_factory.mktemp("undisturbed")
    config = tiny.config(table, **probes.LONG)
    assert config.backbone.dropout > 0 and config.missing.resample
    mmprompt_jax.train(config, workdir)
    return workdir
