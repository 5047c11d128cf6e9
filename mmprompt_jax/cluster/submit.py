"""Starts a job on every worker, and starts it again after a preemption."""

import base64
import contextlib
import dataclasses
import uuid

from data_pipelines.errors import UserError
from mmprompt_jax.cluster import jobs, known_clusters, tpu, watch
from mmprompt_jax.cluster.known_clusters import Cluster, Job
from mmprompt_jax.cluster.remote import Workers
from mmprompt_jax.cluster.shell import CommandError, Shell, last_lines

# A preempted slice can refuse connections for a while before the service reports it.
_POLLS_WITHOUT_ANSWER = 30
_SECONDS_TO_SAVE = 180


def _check_free(workers: Workers) -> None:
    # Worker 0 goes alone, because gcloud's first connection makes and uploads an SSH key.
    replies = [workers.call(0, "status")]
    replies += workers.each(lambda index: workers.call(index, "status"), workers.indices[1:])
    if any(reply.get("state") == "running" for reply in replies):
        name = workers.cluster.name
        raise UserError(f"A job is still running on {name}. End it with `cluster stop {name}`.")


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
    if cluster.slice:
        cluster = tpu.wait_until_ready(shell, cluster)
        if job.split_grid and cluster.worker_count > 1:
            raise UserError(
                "The hosts of a TPU slice work as one. Without --split-grid, each cell of the "
                "sweep runs over all of them."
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
        watch.signal_all(workers, "KILL")  # The others would wait for the one that is absent.
        raise
    shell.say(f"Started. Watch it with `cluster logs {cluster.name} --follow`.")


def resubmit(shell: Shell, cluster: Cluster) -> None:
    """Starts the latest job again with the code it had, on a new slice if the old one is lost."""
    if cluster.slice:
        tpu.replace_if_lost(shell, cluster)
        cluster = tpu.wait_until_ready(shell, cluster)
    if not cluster.job:
        if not cluster.slice:
            raise UserError(f"No job has been started on {cluster.name}.")
        shell.say(f"The slice is ready. Give it a job with `cluster start {cluster.name}`.")
        return
    workers = Workers(shell, cluster)
    reports = watch.survey(workers)
    state = watch.job_state(reports, cluster.job.split_grid)
    if state in ("preempted", "failed") and any(entry.state == "running" for entry in reports):
        # The survivors may be saving a checkpoint, or waiting for a peer that will never answer.
        try:
            watch.stop(workers, force=False, timeout=_SECONDS_TO_SAVE, for_good=False)
        except UserError:
            watch.stop(workers, force=True, timeout=_SECONDS_TO_SAVE, for_good=False)
    start(shell, cluster, cluster.job, known_clusters.load_code(cluster.name))


def _observe(shell: Shell, cluster: Cluster) -> tuple[str, str]:
    """Returns the job's state, and the words that go with it."""
    assert cluster.job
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
    match state := watch.job_state(reports, cluster.job.split_grid):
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
    if resubmissions and cluster.slice:
        shell.confirm(
            f"Replace the {tpu.describe(cluster)} with a new, billed one after each of up to "
            f"{resubmissions} preemptions?"
        )
        shell = dataclasses.replace(shell, assume_yes=True)
    unanswered = 0
    while True:
        cluster = known_clusters.load(
            name
        )  # Again each time: another terminal may have deleted it.
        if not cluster.job:
            raise UserError(f"No job has been started on {name}.")
        state, words = _observe(shell, cluster)
        if shell.dry_run:
            return
        unanswered = unanswered + 1 if state == "unreachable" else 0
        if state == "finished":
            shell.say(f"{words}\nFinished. The results are in {cluster.job.workdir}".lstrip("\n"))
            if cluster.slice:
                shell.say(f"The slice is billed until it is deleted: `cluster delete {name}`.")
            return
        if state == "preempted" and resubmissions:
            resubmissions -= 1
            shell.say(f"{words} Resubmitting.")
            try:
                resubmit(shell, cluster)
            except UserError as error:
                if _observe(shell, known_clusters.load(name))[0] not in (
                    "preempted",
                    "unreachable",
                ):
                    raise
                shell.say(str(error))  # Preempted again meanwhile, which the next poll handles.
        elif state in ("preempted", "stopped", "idle"):
            raise UserError(f"{words} `cluster resubmit {name}` resumes it.")
        elif state in ("failed", "gone") or unanswered > _POLLS_WITHOUT_ANSWER:
            raise UserError(words)
        shell.pause()
