"""Calls the actions of `worker.py` on a cluster's hosts, several hosts at a time."""

import concurrent.futures
import dataclasses
import json
import pathlib
import shlex
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from mmprompt_jax.cluster import tpu, worker
from mmprompt_jax.cluster.known_clusters import Cluster
from mmprompt_jax.cluster.shell import CommandError, Shell

Reply = dict[str, Any]
T = TypeVar("T")

_PARALLEL_CALLS = 16  # Each gcloud is a Python process of its own.
_SSH = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=30"]


@dataclasses.dataclass(frozen=True)
class Workers:
    shell: Shell
    cluster: Cluster

    @property
    def indices(self) -> range:
        return range(self.cluster.worker_count)

    def label(self, index: int) -> str:
        return f"worker {index}" + (f" ({self.cluster.hosts[index]})" if self.cluster.hosts else "")

    def folder(self, index: int) -> str:
        # One for each worker, since hosts may share a home folder.
        return f".mmprompt/{self.cluster.name}/worker-{index}"

    def call(self, index: int, action: str, *arguments: str, **options: Any) -> Reply:
        """Returns the action's reply, which in a dry run is empty."""
        remote_command = shlex.join(["python3", "-", action, self.folder(index), *arguments])
        if self.cluster.slice:
            command = tpu.ssh_command(self.cluster, index, remote_command)
        else:
            command = [*_SSH, "--", self.cluster.hosts[index], remote_command]
        program = pathlib.Path(worker.__file__).read_bytes()
        program += f"\nmain({json.dumps(options)!r})\n".encode()
        try:
            output = self.shell.run(command, stdin=program)
        except CommandError as error:
            raise CommandError(f"On {self.label(index)}, {error}") from None
        if self.shell.dry_run:
            return {}
        replies = [line for line in output.splitlines() if line.startswith(worker.REPLY_PREFIX)]
        if not replies:
            raise CommandError(f"No reply came from {self.label(index)}: {output[-200:]!r}")
        reply = json.loads(replies[-1].removeprefix(worker.REPLY_PREFIX))
        if "error" in reply:
            raise CommandError(f"On {self.label(index)}, {reply['error']}")
        return reply

    def each(self, task: Callable[[int], T], indices: Iterable[int] | None = None) -> list[T]:
        """Runs `task` for every worker, and only then raises the lowest-numbered one's error."""
        threads = 1 if self.shell.dry_run else _PARALLEL_CALLS
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        try:
            futures = [pool.submit(task, i) for i in (self.indices if indices is None else indices)]
            concurrent.futures.wait(futures)
        finally:
            pool.shutdown(cancel_futures=True)  # After Ctrl-C, no further host is called.
        return [future.result() for future in futures]
