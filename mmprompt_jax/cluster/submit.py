"""Starts a job on every worker, and starts it again after a preemption."""

import base64
import contextlib
import dataclasses
import uuid

from data_pipelines.errors import UserError
from mmprompt_jax.cluster import jobs, known_clusters, tpu, watch
from mmprompt_jax.cluster.known_clusters import Cluster, Job
from mmprompt_jax.cluster.remote import Workers
from mmprompt_jax.cluster.shell import PATIENCE, CommandError, Shell, last_lines

_SECONDS_TO_SAVE = 180


def _check_free(workers: Workers) -> None:
    # Worker 0 goes alone, because gcloud's first connection makes and uploads an SSH key.
    replies = [workers.call(0, "status")]
    replies += workers.each(lambda index: workers.call(index, "status"), workers.indices[1:])
    states, name = {reply.get("state") for reply in replies}, workers.cluster.name
    if "running" in states:
        raise UserError(f"A job is still running on {name}. End it with `cluster stop {name}`.")
    if "installing" in states:
        raise CommandError(f"An earlier installation is still running on {name}.")


def _check_storage(workers: Workers, job: Job) -> None:
    """Finds paths that would fail the job or lose its results, before the long installation."""
    if job.data_path and not jobs.is_remote(job.data_path):
        reply = workers.call(0, "exists", job.data_path)
        if reply.get("exists") is False:
            raise UserError(
                f"data.path {job.data_path} does not exist on {workers.label(0)}. Data is not "
                "sent: put it in a gs:// bucket or on the hosts."
            )
    flags = {path: flag for flag, path in job.shared_paths.items() if not jobs.is_remote(path)}
    if not flags:
        return
    marker = f".mmprompt-probe-{uuid.uuid4().hex}"
    others = workers.indices[1:]
    try:
        on_home_disk = workers.call(0, "mark", *flags, marker=marker).get("on_home_disk", [])
        replies = workers.each(lambda i: workers.call(i, "look", *flags, marker=marker), others)
    finally:
        with contextlib.suppress(CommandError):
            workers.call(0, "unmark", *flags, marker=marker)
    for index, reply in zip(others, replies, strict=True):
        if unseen := reply.get("unseen"):
            raise UserError(
                f"{workers.label(index).capitalize()} does not see what worker 0 writes to "
                f"{' and '.join(unseen)}. Set {' and '.join(flags[path] for path in unseen)} to "
                "a gs:// path or to a folder that every host mounts."
            )
    if workers.cluster.slice and workers.cluster.slice.spot and job.workdir in on_home_disk:
        raise UserError(
            f"--workdir={job.workdir} is on the disk of a spot VM, so a preemption would take its "
            "checkpoints along. Use a gs:// path."
        )


def _coordinator(workers: Workers, job: Job) -> str:
    if job.coordinator or job.split_grid or workers.cluster.worker_count == 1:
        return job.coordinator
    if workers.cluster.slice:
        return "auto"
    return workers.call(0, "address").get("address", "ADDRESS:PORT")


def start(shell: Shell, cluster: Cluster, job: Job, code: bytes) -> None:
    """Checks the workers, sends `code`, installs what it needs and leaves `job` running."""
    environment = jobs.resolve_environment(job.environment)
    cluster = tpu.wait_until_ready(shell, cluster)
    if cluster.slice and job.split_grid and cluster.worker_count > 1:
        raise UserError(
            "The hosts of a TPU slice work as one. Without --split-grid, each cell of the sweep "
            "runs over all of them."
        )
    workers, count = Workers(shell, cluster), cluster.worker_count
    _check_free(workers)
    _check_storage(workers, job)
    if not shell.dry_run:
        known_clusters.save_code(cluster.name, code)
        known_clusters.save(dataclasses.replace(cluster, job=job))
    shell.say(f"Sending the code to {count} worker{'s' * (count > 1)} and installing it.")
    archive = base64.b64encode(code).decode()
    workers.each(lambda index: workers.call(index, "install", archive=archive, python=job.python))
    coordinator = _coordinator(workers, job)

    def start_one(index: int) -> None:
        command = jobs.worker_command(job, workers.folder(index), index, count)
        variables = environment | jobs.process_environment(coordinator, index, count)
        workers.call(index, "start", *command, environment=variables)

    try:
        workers.each(start_one)
    except CommandError:
        watch.signal_all(workers, "KILL", for_good=False)  # They would wait for the absent one.
        raise
    shell.say(f"Started. Watch it with `cluster logs {cluster.name} --follow`.")


def _stored_code(cluster: Cluster) -> bytes:
    """Also checks all else that this machine must supply, before anything is billed."""
    if not cluster.job:
        raise UserError(f"No job has been started on {cluster.name}.")
    jobs.resolve_environment(cluster.job.environment)
    return known_clusters.load_code(cluster.name)


def resubmit(shell: Shell, cluster: Cluster) -> None:
    """Starts the latest job again with the code it had, on a new slice if the old one is lost."""
    code = _stored_code(cluster) if cluster.job or not cluster.slice else None
    tpu.replace_if_lost(shell, cluster)
    if code:
        _restart(shell, cluster, code, unattended=False)
    else:
        tpu.wait_until_ready(shell, cluster)
        shell.say(f"The slice is ready. Give it a job with `cluster start {cluster.name}`.")


def _restart(shell: Shell, cluster: Cluster, code: bytes, unattended: bool) -> None:
    workers = Workers(shell, tpu.wait_until_ready(shell, cluster))
    reports = watch.survey(workers)
    states = {entry.state for entry in reports}
    if unattended and (states == {"finished"} or "stopped" in states):
        return
    assert cluster.job
    lost_a_peer = states & {"preempted", "failed", "idle"} and not cluster.job.split_grid
    if "running" in states and lost_a_peer:
        # The survivors may be saving a checkpoint, or waiting for a peer that will never answer.
        try:
            watch.stop(workers, force=False, timeout=_SECONDS_TO_SAVE, for_good=False)
        except UserError:
            watch.stop(workers, force=True, timeout=_SECONDS_TO_SAVE, for_good=False)
    start(shell, workers.cluster, cluster.job, code)


def _resubmit_unattended(shell: Shell, name: str, code: bytes) -> None:
    """Outlasts errors that pass, which would leave a new slice billed and idle."""
    try:
        shell.insist(lambda: tpu.replace_if_lost(shell, known_clusters.load(name)))
        shell.insist(lambda: _restart(shell, known_clusters.load(name), code, unattended=True))
    except UserError as error:
        # It was preempted again meanwhile, or it started although the answer was lost.
        state, _ = _observe(shell, known_clusters.load(name))
        if isinstance(error, CommandError) or state not in ("preempted", "running"):
            raise
        shell.say(str(error))


def _observe(shell: Shell, cluster: Cluster) -> tuple[str, str]:
    """Returns the job's state, and the words that go with it."""
    workers = Workers(shell, cluster)
    if cluster.slice:
        try:
            found = tpu.inspect(shell, cluster)
        except CommandError as error:
            return "unreachable", str(error)
        if found.phase != "ready":
            state = {"pending": "unreachable", "preempted": "preempted"}.get(found.phase, "gone")
            return state, f"The {tpu.describe(cluster)} is {found}."
    reports = watch.survey(workers)
    match state := watch.job_state(workers, reports):
        case "failed":
            return state, watch.first_failure(workers, reports)
        case "unreachable":
            return state, watch.first_unreachable(reports)
        case "finished":  # On a pod, the process that prints need not be on worker 0.
            return state, last_lines(max((entry.log for entry in reports), key=len))
        case "idle":
            return state, "The job was not started on every worker."
    return state, f"The job was {state}."


def wait(shell: Shell, name: str, resubmissions: int) -> None:
    """Returns when the job has finished. Only a preemption is resubmitted, never a failure."""
    cluster = known_clusters.load(name)
    if resubmissions and cluster.job:
        _stored_code(cluster)
    if resubmissions and cluster.slice:
        shell.confirm(
            f"Replace the {tpu.describe(cluster)} with a new, billed one after each of up to "
            f"{resubmissions} preemptions?"
        )
        shell = dataclasses.replace(shell, assume_yes=True)
    try:
        _follow(shell, name, resubmissions)
    finally:
        if cluster.slice and name in known_clusters.names():
            shell.say(f"A slice is billed until it is deleted: `cluster delete {name}`.")


def _follow(shell: Shell, name: str, resubmissions: int) -> None:
    unanswered = 0
    while (cluster := known_clusters.load(name)).job:  # Another terminal may have deleted it.
        state, words = _observe(shell, cluster)
        unanswered = unanswered + 1 if state == "unreachable" else 0
        if state == "finished" or shell.dry_run:
            shell.say(f"{words}\nFinished. The results are in {cluster.job.workdir}".lstrip("\n"))
            return
        if state == "preempted" and resubmissions:
            resubmissions -= 1
            shell.say(f"{words} Resubmitting.")
            _resubmit_unattended(shell, name, _stored_code(cluster))
        elif state in ("preempted", "stopped", "idle"):
            raise UserError(f"{words} `cluster resubmit {name}` resumes it.")
        elif state in ("failed", "gone") or unanswered > PATIENCE:
            raise UserError(words)
        elif unanswered == 1:
            shell.say(f"{words}\nTrying again.")
        shell.pause()
    raise UserError(f"No job has been started on {name}.")
