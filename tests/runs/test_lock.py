import os
import signal
import time

import pytest

from data_pipelines.errors import UserError
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.folder import RunFolder
from tests import bucket as buckets
from tests import forks, probes


def occupy(workdir):
    """Holds the workdir, checking all the while, until it is taken away."""
    buckets.sign_in_anonymously()
    probes.hurry_lease()
    try:
        with lock.hold(RunFolder(workdir)) as check:
            forks.note("holds")
            while True:
                time.sleep(0.05)
                check()
    except lock.Busy as error:
        print(error, flush=True)


@pytest.fixture
def bucket():
    with buckets.serve() as bucket:
        yield bucket


@pytest.fixture
def start(bucket, tmp_path):
    started = []

    def start(workdir):
        started.append(forks.Fork(tmp_path / f"log{len(started)}", occupy, workdir, env=bucket.env))
        return started[-1]

    yield start
    for fork in started:
        fork.process.kill()


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_second_live_job_is_refused_but_a_killed_one_is_replaced(start, tmp_path, in_bucket):
    workdir = f"{buckets.URL if in_bucket else tmp_path}/run"
    first = start(workdir)
    first.await_note("holds")
    second = start(workdir).ends_with(0)
    assert f"Another job is running in {workdir}" in second.output and not second.noted("holds")
    assert first.process.is_alive()

    first.process.kill()
    first.wait()
    start(workdir).await_note("holds")


def test_a_job_that_stalled_finds_that_it_has_lost_the_bucket(start):
    stalled = start(f"{buckets.URL}/run")
    stalled.await_note("holds")
    os.kill(stalled.process.pid, signal.SIGSTOP)
    successor = start(f"{buckets.URL}/run")
    successor.await_note("holds")
    os.kill(stalled.process.pid, signal.SIGCONT)
    assert "Another job" in stalled.ends_with(0).output
    assert successor.process.is_alive()


def lose_a_race(workdir):
    buckets.sign_in_anonymously()
    folder, read = RunFolder(workdir), lock._Lease._read

    def read_before_a_rival_writes(lease):
        found, lock._Lease._read = read(lease), read
        folder.write_bytes(lock.LOCK, b"rival")
        return found

    lock._Lease._read = read_before_a_rival_writes
    with pytest.raises(lock.Busy), lock.hold(folder):
        pass
    with (
        pytest.raises(UserError, match="Could not use gs://absent"),
        lock.hold(RunFolder("gs://absent/run")),
    ):
        pass


def test_of_two_jobs_that_find_the_bucket_free_only_one_gets_it(bucket, tmp_path):
    forks.Fork(tmp_path / "log", lose_a_race, f"{buckets.URL}/run", env=bucket.env).ends_with(0)
    assert bucket.objects == {"run/.lock": b"rival"}


@pytest.mark.parametrize(
    "workdir", ["s3://bucket/run", "gs://", "gs://bucket/run[1]", "gs://b/a#1"]
)
def test_a_workdir_that_the_libraries_would_misread_is_refused(workdir):
    with pytest.raises(UserError, match="neither a local folder nor gs://"):
        RunFolder(workdir)
