"""The part of `cluster` that runs on each host: it installs, starts, reports and stops one job.

This file travels on the standard input of `python3 -` with every call, so a host needs nothing
beforehand. It must run on the system's Python, 3.8 or later, with the standard library alone.
Paths are relative to the home folder, where SSH starts.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import hashlib
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import IO, Any

REPLY_PREFIX = "mmprompt-reply "  # Sets the reply apart from what a login script prints.
MAX_LOG_BYTES = 2**20
# Files that say why a job was ended. Each also keeps one that is being installed from starting.
STOPPED, INTERRUPTED = "stop-requested", "interrupted"


class WorkerError(Exception):
    """A failure to report to the user as it stands."""


def _lock(folder: Path, mode: int) -> IO[str]:
    """The job holds this lock while it lives. Unlike a process id, it cannot outlast a reboot."""
    lock = (folder / "lock").open("a+")
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise
    return lock


def _is_busy(folder: Path) -> bool:
    try:
        _lock(folder, fcntl.LOCK_SH).close()
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _claim(folder: Path) -> IO[str]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for _ in range(20):  # A status call holds the lock for an instant.
        with contextlib.suppress(BlockingIOError):
            return _lock(folder, fcntl.LOCK_EX)
        time.sleep(0.05)
    raise WorkerError("a job or an installation is already running here")


def _read_job(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "job.json").read_text())
    except (FileNotFoundError, ValueError):  # A host that loses power can leave it empty.
        return {}


def _write_job(folder: Path, **fields: Any) -> None:
    (folder / "job.partial").write_text(json.dumps({"format_version": 1, **fields}))
    (folder / "job.partial").replace(folder / "job.json")


def _run(*command: Any) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace").strip()
        raise WorkerError(f"`{' '.join(words)}` failed:\n{output[-3000:]}")


def _find_uv(folder: Path) -> str:
    """uv can fetch a newer Python than the host has, and needs no root."""
    own = folder / "uv" / "bin" / "uv"
    found = shutil.which("uv") or shutil.which(str(own))
    if found:
        return found
    try:
        _run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder / "uv", "uv")
    except WorkerError as error:
        raise WorkerError(f"{error}\nInstall uv or pip on the host, or pass --python.") from None
    return str(own)


def _install_dependencies(folder: Path) -> None:
    code, venv = folder / "code", folder / "venv"
    names = ["python-version", "requirements.txt", "constraints.txt"]
    wanted = hashlib.sha256(b"\0".join((code / name).read_bytes() for name in names)).hexdigest()
    if (venv / wanted).exists():
        return
    uv = _find_uv(folder)
    shutil.rmtree(venv, ignore_errors=True)
    _run(uv, "venv", "--no-project", "--python", (code / names[0]).read_text(), venv)
    _run(uv, "pip", "install", "--python", venv, "-r", code / names[1], "-c", code / names[2])
    (venv / wanted).touch()


def install(folder: Path, archive: str, python: str) -> dict[str, Any]:
    with _claim(folder):
        for name in ("job.json", STOPPED, INTERRUPTED):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "code", ignore_errors=True)
        zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).extractall(folder / "code")
        if python:
            check = "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 is needed.')"
            _run(os.path.expanduser(python), "-c", check)
        else:
            _install_dependencies(folder)
    return {}


def _supervise(folder: Path, job: subprocess.Popen[bytes], ready: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A shutdown must leave time to record the end.
    _write_job(folder, pid=job.pid)
    if (folder / STOPPED).exists():  # It came just too early to find the process id.
        job.terminate()
    os.write(ready, b"started")
    os.close(ready)
    _write_job(folder, pid=job.pid, exit_code=job.wait(), ended=time.time())


def start(folder: Path, *command: str, environment: dict[str, str]) -> dict[str, Any]:
    """Leaves the job running, under a process that records how it ends."""
    lock = _claim(folder)
    if (folder / STOPPED).exists() or (folder / INTERRUPTED).exists():
        raise WorkerError("the job was stopped before it started")
    with contextlib.suppress(FileNotFoundError):
        (folder / "job.log").replace(folder / "previous.log")
    log = (folder / "job.log").open("ab")
    code = str((folder / "code").resolve())
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [code, environment.get("PYTHONPATH")]))
    answer, ready = os.pipe()
    if os.fork() == 0:
        try:
            os.setsid()
            # SSH returns only when nothing holds its streams.
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            job = subprocess.Popen(
                [os.path.expanduser(command[0]), *command[1:]],
                env=environment,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            _supervise(folder, job, ready)
        except OSError as error:
            os.write(ready, str(error).encode())
        finally:
            os._exit(0)
    os.close(ready)
    outcome = os.read(answer, 4096).decode()
    if outcome != "started":
        raise WorkerError(f"the job did not start: {outcome}")
    return {}


def _state(folder: Path, busy: bool, job: dict[str, Any]) -> str:
    exit_code = job.get("exit_code")
    if busy and job:
        return "running"
    if exit_code == 0:
        return "finished"
    if (folder / STOPPED).exists():
        return "stopped"
    if busy:
        return "installing"
    # Without a recorded end, the host went down under the job.
    terminated = job and exit_code in (None, -signal.SIGTERM, 128 + signal.SIGTERM)
    if terminated or (folder / INTERRUPTED).exists():
        return "preempted"
    return "failed" if job else "idle"


def status(folder: Path, log_offset: int = 0) -> dict[str, Any]:
    """Reports the job's state, and its log from `log_offset` on."""
    busy = _is_busy(folder)  # First: a job that has ended has written all that is read below.
    job = _read_job(folder)
    text = b""
    with contextlib.suppress(FileNotFoundError), (folder / "job.log").open("rb") as log:
        size = log.seek(0, os.SEEK_END)
        log_offset = log.seek(max(log_offset if log_offset <= size else 0, size - MAX_LOG_BYTES))
        text = log.read()
    if busy:
        text = text[: max(text.rfind(b"\n"), text.rfind(b"\r")) + 1]
    return {
        "state": _state(folder, busy, job),
        "exit_code": job.get("exit_code"),
        "ended": job.get("ended"),
        "log": text.decode(errors="replace"),
        "log_offset": log_offset + len(text),
    }


def stop(folder: Path, signal_name: str, for_good: bool) -> dict[str, Any]:
    """Signals the job. Unless that is `for_good`, it counts as preempted afterwards."""
    busy = _is_busy(folder)
    if folder.exists() and _state(folder, busy, _read_job(folder)) not in ("finished", "failed"):
        (folder / (STOPPED if for_good else INTERRUPTED)).touch()
    job = _read_job(folder)  # After the file, which a job that starts later than this will see.
    if job and "exit_code" not in job and _is_busy(folder):
        with contextlib.suppress(ProcessLookupError):
            send = os.killpg if signal_name == "KILL" else os.kill
            send(job["pid"], signal.Signals[f"SIG{signal_name}"])
    return {}


def _lineage(path: str) -> list[Path]:
    whole = Path(os.path.abspath(os.path.expanduser(path)))
    return [folder for folder in (whole, *whole.parents) if folder.is_dir()]


def mark(_folder: Path, *paths: str, marker: str) -> dict[str, Any]:
    """Leaves a file in each path, or in its nearest parent that exists, for others to look for."""
    for path in paths:
        try:
            (_lineage(path)[0] / marker).touch()
        except OSError as error:
            raise WorkerError(f"cannot write to {path}: {error.strerror}") from None
    home_disk = Path.cwd().stat().st_dev
    return {"on_home_disk": [p for p in paths if _lineage(p)[0].stat().st_dev == home_disk]}


def look(_folder: Path, *paths: str, marker: str) -> dict[str, Any]:
    return {"unseen": [path for path in paths if not (_lineage(path)[0] / marker).exists()]}


def unmark(_folder: Path, *paths: str, marker: str) -> dict[str, Any]:
    for parent in [parent for path in paths for parent in _lineage(path)]:
        with contextlib.suppress(OSError):
            (parent / marker).unlink()
    return {}


def exists(_folder: Path, path: str) -> dict[str, Any]:
    return {"exists": os.path.exists(os.path.expanduser(path))}


def address(_folder: Path) -> dict[str, Any]:
    """Offers a free port on the interface that SSH came in by.

    The name that the user gave may be an alias, or a public address that this host cannot bind.
    """
    connection = os.environ.get("SSH_CONNECTION", "").split()
    if len(connection) != 4:
        raise WorkerError("its address is unknown: pass --coordinator=ADDRESS:PORT")
    host = connection[2]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    return {"address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}


def main(options_json: str) -> None:
    """Runs `ACTION FOLDER [ARGUMENT ...]`. Options stay off the command line, which others see."""
    action, folder, *arguments = sys.argv[1:]
    try:
        reply = globals()[action](Path(folder), *arguments, **json.loads(options_json))
    except (WorkerError, OSError) as error:
        reply = {"error": str(error)}
    print(f"\n{REPLY_PREFIX}{json.dumps(reply)}")
