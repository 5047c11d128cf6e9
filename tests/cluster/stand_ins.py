"""Stands in for `gcloud`, `ssh`, `uv` and a job's Python, without leaving this machine.

The first argument says which. A host is a folder under $STAND_IN_ROOT/homes, and the cloud is
$STAND_IN_ROOT/cloud.json. The parsers accept only the flags that the real programs document.
"""

import argparse
import json
import os
import pathlib
import signal
import sys
import time

ROOT = pathlib.Path(os.environ["STAND_IN_ROOT"])
CLOUD = ROOT / "cloud.json"


def fails_once(name):
    """A file `fail-NAME` makes one call fail."""
    try:
        (ROOT / f"fail-{name}").unlink()
    except FileNotFoundError:
        return False
    return True


def log_in(host, words):
    """As sshd does: joins the words, and hands them to a shell in the home folder."""
    action = " ".join(words).split()[2]
    if (ROOT / f"down-{host}").exists() or fails_once(f"{action}-{host}"):
        print(f"ssh: connect to host {host} port 22: Connection refused", file=sys.stderr)
        sys.exit(255)
    home = ROOT / "homes" / host
    home.mkdir(parents=True, exist_ok=True)
    os.chdir(home)
    print("Welcome! A login script prints this.", end="", flush=True)
    kept = ["PATH", "STAND_IN_ROOT", "NO_GCE_CHECK", "TPU_SKIP_MDS_QUERY", "JAX_PLATFORMS"]
    environment = {name: os.environ[name] for name in [*kept, "HF_HUB_OFFLINE"]}
    environment.update(HOME=str(home), SSH_CONNECTION="127.0.0.1 50000 127.0.0.1 22")
    os.execve("/bin/sh", ["sh", "-c", " ".join(words)], environment)


def ssh(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("-T", action="store_true")
    parser.add_argument("-o", action="append")
    parser.add_argument("host")
    parser.add_argument("words", nargs="+")
    args = parser.parse_args(arguments)
    log_in(args.host.rpartition("@")[2], args.words)


GCLOUD_FLAGS = {  # A trailing "=" takes a value, and "!" is required.
    "queued-resources create": "node-id=! accelerator-type=! runtime-version=! spot reserved",
    "queued-resources delete": "force",
    "queued-resources list": "format=!",
    "tpu-vm list": "format=!",
    "tpu-vm ssh": "worker= command= ssh-flag= internal-ip",
}


def gcloud(arguments):
    alpha = arguments[0] == "alpha"
    arguments = arguments[alpha:]
    assert arguments[:2] == ["compute", "tpus"]
    command = " ".join(arguments[2:4])
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if not command.endswith("list"):
        parser.add_argument("name")
    flags = f"project=! zone=! quiet {GCLOUD_FLAGS[command]}" + " autocheckpoint-enabled" * alpha
    for flag in flags.split():
        action = "store" if "=" in flag else "store_true"
        parser.add_argument(f"--{flag.rstrip('=!')}", action=action, required="!" in flag)
    args = parser.parse_args(arguments[4:])
    if fails_once(command):
        sys.exit("ERROR: (gcloud) UNAVAILABLE: The service is currently unavailable.")
    cloud = json.loads(CLOUD.read_text())
    slices, place = cloud["slices"], f"projects/{args.project}/locations/{args.zone}"

    if command == "queued-resources list":
        listed = [{"name": f"{place}/queuedResources/{n}", "state": s} for n, s in slices.items()]
        print(json.dumps(listed))
        for state in slices.values():
            if state["state"] == "WAITING_FOR_RESOURCES":
                state.update(cloud["outcome"])
            elif state["state"] == "SUSPENDING":
                state["state"] = "SUSPENDED"
    elif command == "tpu-vm list":
        node = {"state": "READY", "networkEndpoints": [{}] * 2, **cloud["node"]}
        active = [name for name, state in slices.items() if state["state"] == "ACTIVE"]
        print(json.dumps([{"name": f"{place}/nodes/{name}", **node} for name in active]))
    elif command == "tpu-vm ssh":
        if slices.get(args.name, {}).get("state") != "ACTIVE":
            sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.ssh) NOT_FOUND")
        log_in(f"{args.name}-{args.worker}", args.command.split(" "))
    elif command == "queued-resources create":
        if args.name in slices or cloud["refusal"]:
            sys.exit(f"ERROR: {cloud['refusal'] or 'ALREADY_EXISTS'}")
        slices[args.name] = {"state": "WAITING_FOR_RESOURCES"}
    elif command == "queued-resources delete":
        state = slices.pop(args.name)["state"]
        if state == "SUSPENDING" or (state == "ACTIVE" and not args.force):
            sys.exit(f"ERROR: cannot delete a queued resource that is {state}")
        for home in ROOT.glob(f"homes/{args.name}-*"):
            home.rename(ROOT / f"deleted-{os.getpid()}-{home.name}")
    if cloud != json.loads(CLOUD.read_text()):
        CLOUD.write_text(json.dumps(cloud))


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
    {"gcloud": gcloud, "ssh": ssh, "uv": uv, "job": job}[sys.argv[1]](sys.argv[2:])
