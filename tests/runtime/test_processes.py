import contextlib
import os
import socket
import types
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.checkpoints import Checkpoints, Progress
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import mesh, processes
from mmprompt_jax.training import job
from tests import bucket as buckets
from tests import forks, tiny


@pytest.fixture
def starts(monkeypatch):
    """Returns how JAX would be initialised under some variables, without letting it happen."""
    for name in list(os.environ):
        if name.startswith(("TPU_", "SLURM_", "MMPROMPT_COORD", "MMPROMPT_PROC", "JAX_COORD")):
            monkeypatch.delenv(name)

    def start(platforms="cpu", processes_seen=0, **variables):
        """`processes_seen` is what JAX reports if a device has been used already."""
        calls = []
        fake = types.SimpleNamespace(
            config=types.SimpleNamespace(
                values={"jax_platforms": platforms}, update=lambda *_: None
            ),
            distributed=types.SimpleNamespace(
                is_initialized=bool, initialize=lambda *_, **keywords: calls.append(keywords)
            ),
            process_count=lambda: processes_seen,
        )
        monkeypatch.setattr(processes, "jax", fake)
        monkeypatch.setattr(processes, "backends_are_initialized", lambda: processes_seen > 0)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        processes.start(RuntimeSettings(compilation_cache=False))
        return calls

    return start


def joining(coordinator, count="2", number="0"):
    names = "MMPROMPT_COORDINATOR", "MMPROMPT_PROCESS_COUNT", "MMPROMPT_PROCESS_ID"
    return dict(zip(names, (coordinator, count, number), strict=True))


@pytest.mark.parametrize(
    ("platforms", "variables", "joins"),
    [
        (None, {}, False),
        ("cuda", {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8"}, False),  # In sbatch, without srun.
        (None, {"SLURM_STEP_NUM_TASKS": "1"}, False),
        (None, {"SLURM_STEP_NUM_TASKS": "8"}, True),
        ("tpu,cpu", {}, True),
        ("tpu,cpu", {"TPU_SKIP_MDS_QUERY": "1"}, False),
        ("tpu,cpu", {"TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        ("tpu,cpu", {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ("tpu", {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True),
        ("cpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, False),
    ],
)
def test_only_a_pod_or_a_slurm_step_looks_for_peers(starts, platforms, variables, joins):
    assert len(starts(platforms, **variables)) == joins


def test_a_device_may_have_been_used_on_one_tpu_vm_but_not_on_several_hosts(starts):
    assert starts("tpu,cpu", processes_seen=1) == []
    for settings in {"processes_seen": 4}, {"processes_seen": 1, "SLURM_STEP_NUM_TASKS": "2"}:
        with pytest.raises(UserError, match=r"Call jax.distributed.initialize\(\) before"):
            starts("tpu,cpu", **settings)


def test_jax_itself_agrees_that_a_tpu_vm_in_use_is_not_joined(monkeypatch):
    jax.devices()
    monkeypatch.setattr(processes, "_may_be_tpu_pod", lambda: True)
    processes.start(RuntimeSettings())
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize(
    ("platform", "count", "cached"), [("gpu", 1, True), ("gpu", 2, False), ("tpu", 2, True)]
)
def test_gpu_processes_that_autotune_together_use_no_cache(monkeypatch, platform, count, cached):
    fake = mock.MagicMock(default_backend=lambda: platform, process_count=lambda: count)
    monkeypatch.setattr(processes, "jax", fake)
    processes.use_compilation_cache(RuntimeSettings())
    fake.config.update.assert_called_with("jax_enable_compilation_cache", cached)


def test_a_bucket_that_wants_a_login_is_explained_without_a_traceback(table, tmp_path):
    with buckets.serve() as bucket:
        bucket.is_private = True
        arguments = table, f"{buckets.URL}/run", {}, [buckets.sign_in_anonymously]
        fork = forks.Fork(tmp_path / "log", forks.train, *arguments, env=bucket.env).ends_with(1)
    assert "gcloud auth application-default login" in fork.output
    assert "Anonymous caller" in fork.output and "Traceback" not in fork.output


@pytest.mark.parametrize(
    ("host", "resolved", "bound"),
    [
        ("10.0.0.5", "10.0.0.5", "10.0.0.5"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        ("localhost", "127.0.0.1", "localhost"),
        ("gpu1", "10.0.0.5", "gpu1"),
        ("gpu1", "127.0.1.1", "0.0.0.0"),
    ],
)
def test_the_coordinator_listens_where_others_reach_it(starts, monkeypatch, host, resolved, bound):
    probe = mock.MagicMock()
    probe.__enter__.return_value.getsockname.return_value = resolved, 1234
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: probe)
    [call] = starts(**joining(f"{host}:1234"))
    assert call["coordinator_bind_address"] == f"{bound}:1234"


def test_mistakes_in_the_variables_are_named(starts):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for variables, message in [
            (joining("127.0.0.1"), "must be ADDRESS:PORT"),
            (joining(address, count="two"), "as numbers"),
            (joining(address, number="2"), "is 2, but 2 processes"),
            (joining(address), "cannot listen on .* in use"),
        ]:
            with pytest.raises(UserError, match=message):
                starts(**variables)


def test_two_hosts_share_results_failures_and_damage(table, tmp_path):
    pair = forks.hosts(tmp_path / "log", cooperate, [(table, tmp_path)] * 2, devices=1)
    for host in pair:
        notes = dict(host.ends_with(0).notes)
        assert notes["gathered"] == ["", "é" * 3000]
        assert notes["leader"] == 0
        assert notes["busy"] == ["Busy", "In use."]
        assert notes["polled"] == [[False, False], [True, False], [False, True]]
        assert notes["resumed"] == [1, [1.0] * 4]
        assert notes["unshared"][1].startswith("Not every host sees")
        assert notes["unlike"][1] == "Processes 0 and 1 differ in seed."


def cooperate(table, folder):
    processes.start(RuntimeSettings())
    number = jax.process_index()

    def note_failure(name, function, *arguments):
        with pytest.raises(UserError) as caught:
            function(*arguments)
        forks.note(name, [caught.type.__name__, str(caught.value)])

    forks.note("gathered", processes.gather("é" * 3000 * number))
    forks.note("leader", processes.from_leader(lambda: number))
    note_failure("busy", processes.on_leader, mock.Mock(side_effect=lock.Busy("In use.")))

    poll = processes.Poll(mesh.make_mesh())
    forks.note("polled", [poll(number == 1, False), poll(False, number == 0), poll(False, False)])
    with pytest.raises(OSError, match="Only here"), processes.unshared_errors():
        raise UserError("Only here.")

    def state(step):
        return mesh.place_state({"w": np.full(4, step, np.float32)}, mesh.make_mesh())

    with contextlib.closing(Checkpoints(RunFolder(folder / "saved"), writable=True)) as saved:
        for step in 1, 2:
            saved.save(state(step), state(step), Progress(step))
    restore = ocp.PyTreeCheckpointHandler.restore

    def fail_on_one_host(handler, path, **keywords):  # As when only its own shard is damaged.
        if number == 1 and path.parent.name == "2":
            raise ValueError("unreadable")
        return restore(handler, path, **keywords)

    with mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", fail_on_one_host):
        saved = Checkpoints(RunFolder(folder / "saved"), writable=True)
        params, _, progress = saved.resume(state(0), state(0))
    forks.note("resumed", [progress.step, np.asarray(params["w"]).tolist()])

    note_failure("unshared", job.train, tiny.config(table), folder / f"own-disk-{number}")
    note_failure("unlike", job.train, tiny.config(table, seed=number), folder / "shared")
