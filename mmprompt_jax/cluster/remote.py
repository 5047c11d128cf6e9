"""Calls the actions of `worker.py` on a cluster's hosts, several hosts at a time."""

import dataclasses
import json
import pathlib
import shlex
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mmprompt_jax.cluster import tpu, worker
from mmprompt_jax.cluster.known_clusters import Cluster
from mmprompt_jax.cluster.shell import CommandError, Shell

Reply = dict[str, Any]
T = TypeVar("T")

_PARALLEL_CALLS = 16  # Each gcloud is a Python process of its own.
# A dead host refuses no connection and closes none. gcloud tries to connect ten times.
_TIMEOUTS = ["-oConnectTimeout=10", "-oServerAliveInterval=30"]
QUIET_SECONDS = 45.0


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
            command = tpu.ssh_command(self.cluster, index, _TIMEOUTS, remote_command)
        else:
            host = self.cluster.hosts[index]
            command = ["ssh", "-T", "-oBatchMode=yes", *_TIMEOUTS, "--", host, remote_command]
        program = pathlib.Path(worker.__file__).read_bytes()
        program += f"\nmain({json.dumps(options)!r})\n".encode()
        delay = f"Still waiting for {self.label(index)} ({action})."
        notice = threading.Timer(QUIET_SECONDS, self.shell.say, [delay])
        notice.start()
        try:
            output = self.shell.run(command, stdin=program)
        except CommandError as error:
            raise CommandError(f"On {self.label(index)}, {error}") from None
        finally:
            notice.cancel()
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
        """Raises the lowest-numbered worker's error, once the calls under way have ended."""
        with ThreadPoolExecutor(1 if self.shell.dry_run else _PARALLEL_CALLS) as pool:
            return list(pool.map(task, self.indices if indices is None else indices))
