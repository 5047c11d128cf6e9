"""Runs that are killed. MMPROMPT_TEST_KILLS=20 makes the first test as long as it should be."""

import os
import random
import signal

import mmprompt_jax
from tests import bucket as buckets
from tests import forks, probes, tiny
from tests.probes import LONG

KILLS = int(os.environ.get("MMPROMPT_TEST_KILLS", "3"))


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


def test_two_hosts_in_a_bucket_survive_sigterm_and_the_death_of_one(table, undisturbed, tmp_path):
    with buckets.serve() as bucket:
        for path in filter(os.path.isfile, table.rglob("*")):
            bucket.put(f"table/{path.relative_to(table)}", path.read_bytes())
        places = {"data__path": f"{buckets.URL}/table", "data__cache_dir": f"{buckets.URL}/cache"}
        common = table, f"{buckets.URL}/my run", LONG | places | {"runtime__checkpoint_steps": 20}
        common += [buckets.sign_in_anonymously], [probes.hurry_lease]

        def launch(name, *fate_of_follower):
            each = [common, (*common, *fate_of_follower)]
            return forks.hosts(tmp_path / name, forks.train, each, env=bucket.env)

        # One host's signal stops both at one step, and no step is lost.
        for host in launch("stopped", [probes.signal_at, signal.SIGTERM, 7]):
            assert "Stopped after step 9." in host.ends_with(143).output
        assert "my run/.lock" not in bucket.objects

        leader, follower = launch("killed", [probes.signal_at, signal.SIGKILL, 11])
        follower.ends_with(-signal.SIGKILL)
        assert leader.wait() not in (0, 143) and "Resuming after step 9 " in leader.output

        for host in launch("finished"):
            host.ends_with(0)

    for key, data in bucket.objects.items():
        if key.startswith("my run/") and key.count("/") == 1:
            (tmp_path / key.partition("/")[2]).write_bytes(data)
    probes.assert_alike(tmp_path, undisturbed)
    results = probes.read(tmp_path, "results")
    assert (results["devices"], results["resumed_from_step"]) == (4, 9)
    assert sum(key.endswith("/manifest.json") for key in bucket.objects) == 1
    kept = {key.split("/")[2] for key in bucket.objects if key.startswith("my run/checkpoints/")}
    assert "9" not in kept and kept >= {"20", "24", str(results["best_step"])}
