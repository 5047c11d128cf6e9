"""Splits a sweep among workers: shards, Slurm array tasks, or one process for each GPU."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence

from data_pipelines.errors import UserError
from mmprompt_jax.errors import Stopped


def shard_of(text: str | None) -> tuple[int, int]:
    """Returns this worker's number and the count of workers, from `I/N` or else from Slurm."""
    if text is None:
        return _slurm_shard()
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard takes I/N, with I from 0 to N-1, not {text!r}.")
    return int(match[1]), int(match[2])


def _slurm_shard() -> tuple[int, int]:
    task, low, high, step, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 1))
        for name in ("ID", "MIN", "MAX", "STEP", "COUNT")
    )
    tasks = range(low, high + 1, step)
    # A task of an array like 0,3,7 cannot know its place, and takes whatever no other has locked.
    return (tasks.index(task), count) if len(tasks) == count and task in tasks else (0, 1)


def run_on_gpus(gpus: str, arguments: Sequence[str]) -> int:
    """Runs one `mmprompt` on each GPU, and returns 1 if any of them failed."""
    numbers = gpus.split(",")
    if not all(map(str.isdecimal, numbers)) or len(set(numbers)) < len(numbers):
        raise UserError(f"--gpus takes distinct numbers, as in --gpus=0,1,2,3, not {gpus!r}.")
    # Numbers count among the GPUs that this process was given, as they do in CUDA.
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        given = visible.split(",") if visible else []
        if max(map(int, numbers)) >= len(given):
            raise UserError(f"--gpus={gpus} is more than CUDA_VISIBLE_DEVICES={visible} allows.")
        numbers = [given[int(number)] for number in numbers]

    command = [sys.executable, "-m", "mmprompt_jax", *arguments]
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # A checkout need not be installed.
    workers = [
        subprocess.Popen(command, env={**os.environ, **path, "CUDA_VISIBLE_DEVICES": gpu})
        for gpu in numbers
    ]
    stops = []

    def stop(number: int, _: object) -> None:
        stops.append(number)
        for worker in workers:
            worker.terminate()

    former = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    statuses = [worker.wait() for worker in workers]
    for number, handler in former.items():
        signal.signal(number, handler)
    if stops or {128 + signal.SIGTERM, -signal.SIGTERM} & set(statuses):
        raise Stopped("Stopped. The same command resumes the sweep.")
    return int(any(statuses))
