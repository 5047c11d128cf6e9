"""Reads the workers' states and logs, says what they mean for the job, and stops it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence

from data_pipelines.errors import UserError
from mmprompt_jax.cluster.remote import Workers
from mmprompt_jax.cluster.shell import CommandError, last_lines

ACTIVE = ("running", "installing")
# An earlier state explains the later ones: workers fail when a peer is taken away.
STATES = ("stopped", "unreachable", "preempted", "failed", *ACTIVE, "idle", "finished")


@dataclasses.dataclass(frozen=True)
class Report:
    """One worker's account of the job."""

    index: int
    state: str = "idle"  # One of STATES.
    exit_code: int | None = None  # Negative for a signal.
    ended: float | None = None
    log: str = ""  # For an unreachable worker, the reason.
    log_offset: int = 0


def report(workers: Workers, index: int, log_offset: int = 0) -> Report:
    try:
        return Report(index, **workers.call(index, "status", log_offset=log_offset))
    except CommandError as error:
        return Report(index, "unreachable", log=str(error), log_offset=log_offset)


def survey(workers: Workers) -> list[Report]:
    return workers.each(lambda index: report(workers, index))


def job_state(workers: Workers, reports: Sequence[Report]) -> str:
    independent = workers.cluster.job and workers.cluster.job.split_grid
    order = (*ACTIVE, *STATES) if independent else STATES
    return min((report.state for report in reports), key=order.index)


def first_failure(workers: Workers, reports: Sequence[Report]) -> str:
    """Quotes the worker that failed first, since the others only say that they lost it."""
    failed = [report for report in reports if report.state == "failed"]
    first = min(failed, key=lambda report: report.ended or math.inf)
    code = first.exit_code or 0
    how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
    if code == -9:
        how += ", as happens when a host runs out of memory"
    label = workers.label(first.index)
    return f"The job failed first on {label}, which {how}:\n{last_lines(first.log)}"


def first_unreachable(reports: Sequence[Report]) -> str:
    return next((report.log for report in reports if report.state == "unreachable"), "")


def table(workers: Workers, reports: Sequence[Report]) -> str:
    from data_pipelines.formats import text_table  # Not for `--help`.

    rows = [[workers.label(r.index), r.state, last_lines(r.log, 1).strip()[:100]] for r in reports]
    return text_table.plain([["worker", "state", "last line"], *rows], labels=3)


def print_logs(workers: Workers, indices: Sequence[int], line_count: int, follow: bool) -> None:
    """Prints the end of each log, and with `follow` all that is added until the job ends."""
    offsets = dict.fromkeys(indices, 0)
    is_first = True
    while True:
        reports = workers.each(lambda index: report(workers, index, offsets[index]), indices)
        for entry in reports:
            lines = entry.log.splitlines() if entry.state != "unreachable" else []
            for line in lines[-line_count:] if is_first else lines:
                print(f"[{entry.index}] {line}" if len(indices) > 1 else line, flush=True)
            offsets[entry.index] = entry.log_offset
        if not (follow and any(entry.state in ACTIVE for entry in reports)):
            break
        is_first = False
        workers.shell.pause()
    if reason := first_unreachable(reports):
        raise CommandError(reason)


def signal_all(workers: Workers, signal_name: str, for_good: bool) -> None:
    """Signals the workers that can be reached."""

    def signal_one(index: int) -> None:
        with contextlib.suppress(CommandError):
            workers.call(index, "stop", signal_name, for_good=for_good)

    workers.each(signal_one)


def stop(workers: Workers, force: bool, timeout: float, for_good: bool = True) -> None:
    """Ends the job: after it has saved a checkpoint or, with `force`, at once."""
    signal_all(workers, "KILL" if force else "TERM", for_good)
    deadline = time.monotonic() + timeout
    while True:
        reports = survey(workers)
        if not (running := [workers.label(r.index) for r in reports if r.state == "running"]):
            break
        if time.monotonic() > deadline:
            raise UserError(
                f"After {timeout:g} s the job is still running on {', '.join(running)}. "
                f"`cluster stop {workers.cluster.name} --force` kills it; saved checkpoints stay."
            )
        time.sleep(min(workers.shell.poll_seconds, 1))
    if reason := first_unreachable(reports):
        raise CommandError(f"The job may still run on a worker that gave no answer. {reason}")
