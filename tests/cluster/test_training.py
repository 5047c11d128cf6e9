"""A real run over two hosts, from creating the slice to deleting it."""

import json
import socket
import sys

import pytest

from mmprompt_jax.cluster import bundle
from tests import probes, tiny


@pytest.mark.long
def test_two_hosts_train_one_model_in_a_workdir_with_spaces_and_quotes(world, table, monkeypatch):
    monkeypatch.setattr(bundle, "ROOT", tiny.ROOT)
    workdir = world.root / """it's a "first"  run"""
    # The devices and settings of the run in a bucket, so that only one of the two compiles.
    flags = tiny.flags(table, **probes.LONG)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    world.cluster("create", "pod", "--tpu=v6e-16", "--project=p", "--zone=z", "--yes")
    options = [f"--python={sys.executable}", f"--coordinator=127.0.0.1:{port}"]
    options += ["--env=MMPROMPT_CACHE", "--env=JAX_DISABLE_MOST_OPTIMIZATIONS", "--env=XLA_FLAGS"]
    options += ["--env=JAX_NUM_CPU_DEVICES=2", f"--env=PYTHONPATH={tiny.ROOT}/tests/on_hosts"]
    world.cluster("start", "pod", *options, "--", "train", f"--workdir={workdir}", *flags)
    output = world.cluster("wait", "pod", "--interval=1.5")
    logs = world.cluster("logs", "pod")
    world.cluster("delete", "pod", "--yes")

    assert f"Finished. The results are in {workdir}" in output
    assert "[0] Training" in logs and "[1] Training" not in logs
    results = json.loads((workdir / "results.json").read_text())
    assert (results["devices"], results["steps"]) == (4, 24)
    counts = results["counts"]["test"]
    assert counts["complete"] + counts["missing_text"] + counts["missing_image"] == 17
