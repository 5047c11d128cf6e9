"""Runs a command or a server as a new process, and measures its time and its peak memory."""

import http.client
import json
import os
import pathlib
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

Command = Sequence[str | pathlib.Path]
Measurement = dict[str, Any]  # The "seconds" and the "megabytes", and whatever else it has shown.


class Failed(Exception):
    """Says that a process has failed, and what it printed."""


def run(command: Command, cache: pathlib.Path) -> Measurement:
    """Runs a command to its end. The result also has its "last_line" of output."""
    started = time.perf_counter()
    with _start(command, cache) as process:
        assert process.stdout
        output = process.stdout.read()
        megabytes = _wait_for_peak_megabytes(process)
    seconds = time.perf_counter() - started
    if process.returncode:
        raise Failed(f"{shlex.join(map(str, command))} failed:\n{output}")
    last_line = output.strip().rpartition("\n")[2]
    return {"seconds": seconds, "megabytes": megabytes, "last_line": last_line}


def serve(command: Command, cache: pathlib.Path, rows: Sequence[dict[str, Any]]) -> Measurement:
    """Starts a server, asks it for one row at a time, and stops it.

    The "seconds" are those until its first answer, and "request_ms" is the median of the requests.
    """
    started = time.perf_counter()
    with _start(command, cache) as process:
        try:
            connection = http.client.HTTPConnection("127.0.0.1", _port_once_ready(process))
            _ask(connection, rows[0])
            seconds = time.perf_counter() - started
            request_ms = 1000 * statistics.median(_ask(connection, row) for row in rows)
            connection.close()
        except BaseException:
            process.kill()
            raise
        process.terminate()
        megabytes = _wait_for_peak_megabytes(process)
    return {"seconds": seconds, "megabytes": megabytes, "request_ms": request_ms}


def _start(command: Command, cache: pathlib.Path) -> subprocess.Popen[str]:
    """Starts a process with a cache of its own, and with both outputs in one pipe."""
    environment = os.environ | {"MMPROMPT_CACHE": str(cache)}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _wait_for_peak_megabytes(process: subprocess.Popen[str]) -> float:
    """Waits for a process to end, and returns the most memory that it or a child of it held.

    Linux counts this process's own peak in, so this process must import nothing large.
    """
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _port_once_ready(server: subprocess.Popen[str]) -> int:
    """Reads a server's log until it is ready, and returns its port."""
    output = ""
    for line in server.stdout or ():
        if line.startswith("Ready at"):
            return int(line.rpartition(":")[2])
        output += line
    raise Failed(f"The server did not start:\n{output}")


def _ask(connection: http.client.HTTPConnection, row: dict[str, Any]) -> float:
    """Returns the seconds that the server takes to answer a request for one row."""
    body = json.dumps({"rows": [row]}).encode()
    started = time.perf_counter()
    connection.request("POST", "/predict", body)
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise Failed(f"The server answered {response.status}: {answer.decode()}")
    return time.perf_counter() - started
