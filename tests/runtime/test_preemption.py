"""Runs that are killed. MMPROMPT_TEST_KILLS=20 makes the first test as long as it should be."""

import os
import random
import signal

import pytest

import mmprompt_jax
from tests import bucket as buckets
from tests import forks, probes, tiny
from tests.probes import LONG

KILLS = int(os.environ.get("MMPROMPT_TEST_KILLS", "3"))


@pytest.mark.long
def test_sigkill_at_random_moments_changes_no_bit(table, undisturbed, tmp_path):
    changes, workdir, rng = dict(LONG), tmp_path / "run", random.Random(0)
    if changes["train__epochs"] <= KILLS:  # A launch lasts for an epoch at most.
        changes["train__epochs"], undisturbed = KILLS + 1, tmp_path / "undisturbed"
        mmprompt_jax.train(tiny.config(table, **changes), undisturbed)
    changes["runtime__checkpoint_steps"] = 2

    in_saves = 0
    for number in range(KILLS):
        in_save = number % 2 == 0
        events = rng.randint(1, 2) if in_save else rng.randint(1, 5)
        kill = probes.kill_soon, workdir, in_save, events, rng.uniform(0, 0.25) * bool(number)
        fork = forks.Fork(tmp_path / f"log{number}", forks.train, table, workdir, changes, kill)
        steps = fork.ends_with(-signal.SIGKILL).noted("step")
        assert steps, "It was killed before it trained."
        unfinished = [path.name for path in probes.half_saved(workdir)]
        in_saves += any(int(name.partition(".")[0]) >= steps[0] for name in unfinished)
        print(f"Killed after steps {steps[0]} to {steps[-1]}, leaving {unfinished}")
    results = mmprompt_jax.train(tiny.config(table, **changes), workdir)

    assert in_saves >= KILLS // 4 + 1 and results["resumed_from_step"] > 0
    assert not probes.half_saved(workdir)
    probes.assert_identical(workdir, undisturbed)


def train_twice(*arguments):
    """Two launches for the price of compiling once."""
    with pytest.raises(SystemExit) as first:
        forks.train(*arguments)
    forks.note("status", first.value.code)
    forks.train(*arguments[:3])


@pytest.mark.long
def test_two_hosts_in_a_bucket_survive_sigterm_and_the_death_of_one(table, undisturbed, tmp_path):
    with buckets.serve() as bucket:
        for path in filter(os.path.isfile, table.rglob("*")):
            bucket.put(f"table/{path.relative_to(table)}", path.read_bytes())
        places = {"data__path": f"{buckets.URL}/table", "data__cache_dir": f"{buckets.URL}/cache"}
        common = table, f"{buckets.URL}/my run", LONG | places | {"runtime__checkpoint_steps": 20}
        common += [buckets.sign_in_anonymously], [probes.hurry_lease]

        fate = [probes.signal_at, signal.SIGTERM, 7], [probes.signal_at, signal.SIGKILL, 11]
        each = [common, (*common, *fate)]
        leader, follower = forks.hosts(tmp_path / "first", train_twice, each, env=bucket.env)
        follower.ends_with(-signal.SIGKILL)
        assert leader.wait() not in (0, 143) and "Resuming after step 9 " in leader.output
        # One host's SIGTERM, which came in step 8, stopped both at one step, and none was lost.
        for host in leader, follower:
            assert host.noted("status") == [143] and "Stopped after step 9." in host.output

        for host in forks.hosts(tmp_path / "last", forks.train, [common] * 2, env=bucket.env):
            host.ends_with(0)

    assert "my run/.lock" not in bucket.objects
    for key, data in bucket.objects.items():
        if key.startswith("my run/") and key.count("/") == 1:
            (tmp_path / key.partition("/")[2]).write_bytes(data)
    probes.assert_alike(tmp_path, undisturbed)
    results = probes.read(tmp_path, "results")
    assert (results["devices"], results["resumed_from_step"]) == (4, 9)
    assert sum(key.endswith("/manifest.json") for key in bucket.objects) == 1
    kept = {key.split("/")[2] for key in bucket.objects if key.startswith("my run/checkpoints/")}
    assert "9" not in kept and kept >= {"20", "24", str(results["best_step"])}
