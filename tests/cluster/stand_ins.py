"""Stands in for `uv` or a job's Python on a host. The first argument says which."""

import json
import os
import pathlib
import signal
import sys
import time

ROOT = pathlib.Path(os.environ["STAND_IN_ROOT"])


def uv(arguments):
    if arguments[0] == "venv":
        folder = pathlib.Path(arguments[-1], "bin")
        folder.mkdir(parents=True)
        (folder / "python").symlink_to(ROOT / "bin" / "job")
    elif (ROOT / "no-packages").exists():
        sys.exit("error: Failed to fetch the package index")
    else:
        while (ROOT / "slow-packages").exists():
            time.sleep(0.01)


def job(arguments):
    """Records how it was started, then ends as the file $STAND_IN_ROOT/end-HOST says."""
    if arguments[0] == "-c":
        return
    host = pathlib.Path.cwd().name
    ignores_sigterm = "IGNORE_SIGTERM" in os.environ
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignores_sigterm else lambda *_: sys.exit(143))
    print(f"training on {host}")
    started = {"arguments": arguments, "environment": dict(os.environ), "pid": os.getpid()}
    (ROOT / f"partial-{host}").write_text(json.dumps(started))
    (ROOT / f"partial-{host}").replace(ROOT / f"started-{host}")
    end, deadline = ROOT / f"end-{host}", time.monotonic() + 300
    while not end.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    exit_code, message = json.loads(end.read_text())
    print(message, file=sys.stderr)
    sys.exit(exit_code)


if __name__ == "__main__":
    with (ROOT / "calls").open("a") as calls:
        calls.write(json.dumps(sys.argv[1:]) + "\n")
    {"uv": uv, "job": job}[sys.argv[1]](sys.argv[2:])
