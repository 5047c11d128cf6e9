"""Creates, inspects and deletes Cloud TPU slices as queued resources, through `gcloud`."""

import dataclasses
import json
from typing import Any

from data_pipelines.errors import UserError
from mmprompt_jax.cluster import known_clusters
from mmprompt_jax.cluster.known_clusters import Cluster, Slice
from mmprompt_jax.cluster.shell import CommandError, Shell

RUNTIME_VERSIONS = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}

_PHASES = {
    "ACTIVE": "ready",
    "READY": "ready",
    "FAILED": "failed",
    "DELETING": "deleted",
    "STOPPED": "stopped",
    "STOPPING": "stopped",
    "PREEMPTED": "preempted",
    "SUSPENDED": "preempted",
    "SUSPENDING": "preempted",
    "TERMINATED": "preempted",
}


@dataclasses.dataclass(frozen=True)
class SliceState:
    phase: str  # pending, ready, preempted, stopped, failed or deleted.
    reported: str  # The state in the service's own words, or ABSENT.
    cause: str = ""
    worker_count: int = 0
    spot: bool = False

    def __str__(self) -> str:
        return f"{self.phase} ({self.reported}{self.cause and ': '}{self.cause})"


def request_flags(accelerator_type: str, runtime_version: str | None) -> list[str]:
    generation = accelerator_type.partition("-")[0]
    if not runtime_version and generation not in RUNTIME_VERSIONS:
        raise UserError(
            f"No runtime version is known for --tpu={accelerator_type}. Types look like v6e-16 and "
            f"start with {', '.join(RUNTIME_VERSIONS)}; for another, give --runtime-version."
        )
    return [
        f"--accelerator-type={accelerator_type}",
        f"--runtime-version={runtime_version or RUNTIME_VERSIONS[generation]}",
    ]


def _gcloud(cluster: Cluster, *words: str) -> list[str]:
    assert cluster.slice
    track = ["alpha"] if "--autocheckpoint-enabled" in words else []  # No other has this flag.
    place = [f"--project={cluster.slice.project}", f"--zone={cluster.slice.zone}"]
    return ["gcloud", *track, "compute", "tpus", *words, *place, "--quiet"]


def ssh_command(cluster: Cluster, worker: int, options: list[str], command: str) -> list[str]:
    flags = ["--internal-ip"] if cluster.slice and cluster.slice.internal_ip else []
    flags += [f"--ssh-flag={option}" for option in options]
    ssh = _gcloud(cluster, "tpu-vm", "ssh", cluster.name)
    return [*ssh, *flags, f"--worker={worker}", f"--command={command}"]


def _find(shell: Shell, cluster: Cluster, group: str) -> dict[str, Any] | None:
    # `describe` would fail in the same way for an absent slice as for a lost connection.
    output = shell.run(_gcloud(cluster, group, "list", "--format=json"))
    try:
        listed = json.loads(output or "[]")
    except ValueError:
        raise CommandError(f"gcloud answered with {output[:200]!r}, which is not JSON.") from None
    return next((item for item in listed if item["name"].split("/")[-1] == cluster.name), None)


def inspect(shell: Shell, cluster: Cluster) -> SliceState:
    assert cluster.slice
    request = _find(shell, cluster, "queued-resources") if cluster.slice.request else None
    if request and (state := request["state"])["state"] != "ACTIVE":
        phase = _PHASES.get(state["state"], "pending")
        if phase == "preempted" and state.get("stateInitiator") == "USER":
            phase = "deleted"
        cause = state.get("failedData", {}).get("error", {}).get("message", "")
        return SliceState(phase, state["state"], cause)
    node = _find(shell, cluster, "tpu-vm")
    if shell.dry_run:
        return SliceState("ready", "READY", worker_count=cluster.worker_count)
    if not node:  # The two lists need not change at the same moment.
        return SliceState("pending", "ACTIVE") if request else SliceState("deleted", "ABSENT")
    if node["state"] == "READY" and node.get("health") == "UNHEALTHY_MAINTENANCE":
        return SliceState("pending", node["health"])
    networks = len(node.get("networkConfigs", [])) or 1  # A worker has an endpoint in each.
    scheduling = node.get("schedulingConfig", {})
    return SliceState(
        _PHASES.get(node["state"], "pending"),
        node["state"],
        worker_count=len(node.get("networkEndpoints", [])) // networks,
        spot=bool(scheduling.get("spot") or scheduling.get("preemptible")),
    )


def describe(cluster: Cluster) -> str:
    assert cluster.slice
    kind = cluster.slice.request[0].partition("=")[2] if cluster.slice.request else "TPU"
    return (
        f"{'spot ' if cluster.slice.spot else ''}{kind} slice {cluster.name} "
        f"in {cluster.slice.zone} of project {cluster.slice.project}"
    )


def request(shell: Shell, cluster: Cluster) -> None:
    assert cluster.slice
    flags = [f"--node-id={cluster.name}", *cluster.slice.request]
    flags += ["--spot"] if cluster.slice.spot else []
    shell.run(_gcloud(cluster, "queued-resources", "create", cluster.name, *flags))


def delete(shell: Shell, cluster: Cluster) -> None:
    """Deletes the queued resource and its VMs, if it still exists."""
    if _find(shell, cluster, "queued-resources") or shell.dry_run:
        shell.run(_gcloud(cluster, "queued-resources", "delete", cluster.name, "--force"))


def create(shell: Shell, cluster: Cluster) -> None:
    if inspect(shell, cluster).reported != "ABSENT" and not shell.dry_run:
        raise UserError(
            f"A TPU named {cluster.name} already exists there. Use it with `cluster add "
            f"{cluster.name} --project=... --zone=...`, or choose another name."
        )
    shell.confirm(f"Create the {describe(cluster)}? It is billed until you delete it.")
    if not shell.dry_run:  # First, so that an interruption leaves no billed slice unlisted.
        known_clusters.save(cluster)
    try:
        request(shell, cluster)
    except CommandError:
        if inspect(shell, cluster).reported == "ABSENT":
            known_clusters.forget(cluster.name)
        raise


def adopt(shell: Shell, name: str, tpu_slice: Slice) -> Cluster:
    """Returns the record of a slice that was made elsewhere."""
    cluster = Cluster(name, "tpu", slice=tpu_slice)
    state = inspect(shell, cluster)
    if state.phase != "ready":
        raise UserError(f"No TPU named {name} is ready in {tpu_slice.zone} ({state.reported}).")
    tpu_slice = dataclasses.replace(tpu_slice, spot=state.spot)
    return dataclasses.replace(cluster, worker_count=state.worker_count, slice=tpu_slice)


def wait_while(shell: Shell, cluster: Cluster, *passing: str) -> SliceState:
    """Returns the first state whose phase and reported name are not among `passing`."""
    announced = None
    while (state := inspect(shell, cluster)).phase in passing or state.reported in passing:
        if state != announced:
            shell.say(f"The slice is {state}. Waiting; Ctrl-C leaves it as it is.")
            announced = state
        shell.pause()
    return state


def wait_until_ready(shell: Shell, cluster: Cluster) -> Cluster:
    """Returns the cluster with its number of workers, and records that number."""
    if not cluster.slice:
        return cluster
    state = wait_while(shell, cluster, "pending")
    if state.phase != "ready":
        raise UserError(
            f"The {describe(cluster)} is {state}. `cluster resubmit {cluster.name}` requests it "
            f"again, and `cluster delete {cluster.name}` gives it up."
        )
    cluster = dataclasses.replace(cluster, worker_count=state.worker_count)
    if not shell.dry_run:
        known_clusters.save(cluster)
    return cluster


def replace_if_lost(shell: Shell, cluster: Cluster) -> None:
    """Requests a slice anew, since one that was preempted cannot be restarted."""
    if not cluster.slice:
        return
    state = inspect(shell, cluster)
    if shell.dry_run and cluster.slice.request:
        print("# The next three commands run only if the slice is lost.")
    elif state.phase in ("ready", "pending"):
        return
    elif not cluster.slice.request:
        raise UserError(f"The {describe(cluster)} is {state}. Restore it the way it was made.")
    shell.confirm(f"The {describe(cluster)} is {state}. Delete it and create a new, billed one?")
    if not shell.dry_run:
        wait_while(shell, cluster, "SUSPENDING", "DELETING")
    delete(shell, cluster)
    request(shell, cluster)
