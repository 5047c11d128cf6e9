import pathlib
import subprocess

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
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", **variables}
    done = subprocess.run(
        ["/bin/sh", SCRIPT, *job], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["mmprompt", *job, *requeued]
    assert done.returncode == status
