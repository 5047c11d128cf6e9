"""Whole runs on several devices and processes, against the same run on one device."""

import collections
import signal

import pytest

import mmprompt_jax
from tests import forks, probes, tiny
from tests.probes import LONG


@pytest.mark.long
def test_four_devices_match_one_and_exchange_only_gradients(table, undisturbed, tmp_path):
    workdir, watch = tmp_path / "run", [probes.watch_devices]
    fork = forks.Fork(tmp_path / "log", forks.train, table, workdir, LONG, watch, devices=4)
    fork.ends_with(0)

    probes.assert_alike(workdir, undisturbed)
    results = probes.read(workdir, "results")
    assert results["devices"] == 4
    assert results["counts"]["test"]["all"] == 17
    gradients_and_loss = results["parameters"]["trainable"] + 1
    assert fork.noted("accumulate") == [{"all-reduce": gradients_and_loss}]
    assert fork.noted("update") == [{}]
    assert fork.noted("contacted") == []


@pytest.mark.long
def test_a_run_moves_from_one_device_to_four_with_fsdp_and_back(
    table, undisturbed, tmp_path, monkeypatch
):
    workdir, config = tmp_path / "run", tiny.config(table, **LONG)
    with monkeypatch.context() as patches, pytest.raises(mmprompt_jax.Stopped, match="step 2"):
        probes.signal_at(signal.SIGTERM, 1, patches.setattr)
        mmprompt_jax.train(config, workdir)

    arguments = table, workdir, LONG | {"runtime__fsdp": 2}, [probes.watch_devices]
    stop = probes.signal_at, signal.SIGTERM, 21
    fork = forks.Fork(tmp_path / "log", forks.train, *arguments, stop, devices=4).ends_with(143)
    results = mmprompt_jax.train(config, workdir)

    assert "Resuming after step 2 " in fork.output and "Running on 4 x" in fork.output
    assert (results["resumed_from_step"], results["devices"]) == (22, 1)
    probes.assert_alike(workdir, undisturbed)
    [frozen] = fork.noted("frozen")
    assert frozen["on_a_device"] < 0.51 * frozen["whole"]


@pytest.mark.long
def test_two_hosts_fine_tune_with_fsdp_and_each_reads_only_its_rows(table, tmp_path):
    workdir, shallow = tmp_path / "run", tiny.write_backbone(tmp_path / "vilt", num_hidden_layers=1)
    tuned = LONG | {"backbone__trainable": True, "backbone__name": str(shallow)}
    changes = tuned | {"runtime__fsdp": 4, "data__cache_dir": tmp_path / "prepared"}
    arguments = table, workdir, changes, [probes.watch_devices], [probes.watch_files]
    leader, follower = forks.hosts(tmp_path / "log", forks.train, [arguments] * 2)
    mmprompt_jax.train(tiny.config(table, **tuned), tmp_path / "alone")
    leader.ends_with(0), follower.ends_with(0)

    probes.assert_alike(workdir, tmp_path / "alone")
    [params], [optimizer] = follower.noted("params"), follower.noted("optimizer")
    backbone = probes.read(workdir, "results")["parameters"]["backbone"]
    assert params["whole"] - params["on_a_device"] > 0.98 * backbone * 3 / 4
    # Both of Adam's moments are split like their parameters.
    assert optimizer["whole"] - optimizer["on_a_device"] == 2 * (
        params["whole"] - params["on_a_device"]
    )

    reads = [[n for size, n in host.noted("read") if size == 44] for host in (leader, follower)]
    assert collections.Counter(reads[0] + reads[1]) == dict.fromkeys(range(44), 4)
    assert min(map(len, reads)) >= 4 * 20
    assert (len(leader.noted("prepared")), len(follower.noted("prepared"))) == (1, 0)
    assert "results.json" in leader.noted("wrote") and follower.noted("wrote") == []
    assert [line for line in follower.output.splitlines() if "[Gloo]" not in line] == []

    # Its checkpoint was written in quarters, by two processes.
    scores = mmprompt_jax.evaluate(workdir, "val")["val"]
    assert scores == probes.read(workdir, "results")["val"]
