import pathlib
import shutil
import subprocess
import sys

import pytest

SCRIPT = pathlib.Path(__file__).parents[2] / "deploy" / "slurm.sbatch"


@pytest.mark.parametrize(
    "status, variables, requeued",
    [
        (0, {}, []),
        (1, {}, []),
        (143, {}, ["requeue", "7"]),
        (143, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, ["requeue", "7_0"]),
        (143, {"SLURM_RESTART_COUNT": "20"}, []),
    ],
)
def test_only_a_job_that_was_told_to_stop_is_queued_again(tmp_path, status, variables, requeued):
    for program, exit_code in [("srun", status), ("scontrol", 0)]:
        (tmp_path / program).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@"\nexit {exit_code}\n')
        (tmp_path / program).chmod(0o755)
    job = ["train", """--workdir=it's a "run" """]
    environment = {
        "PATH": str(tmp_path),
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "6",
        **variables,
    }
    done = subprocess.run(
        ["/bin/sh", SCRIPT, *job], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["--cpus-per-task=6", "mmprompt", *job, *requeued]
    assert done.returncode == status


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("minor, accepted", [(10, False), (11, True), (13, True), (14, False)])
def test_make_builds_no_environment_in_which_the_pins_fail(tmp_path, minor, accepted):
    (tmp_path / "python.py").write_text(
        f"import sys; sys.version_info = 3, {minor}, 0\n"
        "exec(sys.argv[2]) if sys.argv[1] == '-c' else open('built', 'w')"
    )
    make = ["make", "-f", SCRIPT.parents[1] / "Makefile", f"PYTHON={sys.executable} python.py"]
    done = subprocess.run([*make, ".venv/bin/python"], cwd=tmp_path, capture_output=True, text=True)
    assert (tmp_path / "built").exists() == accepted == ("is needed" not in done.stderr)
