"""Stands in for `gcloud` and `ssh`, without leaving this machine.

A host is a folder under `homes`. The parsers accept only the flags that the real programs document.
"""

import argparse
import json
import os
import shutil
import subprocess

GCLOUD_FLAGS = {  # A trailing "=" takes a value, and "!" is required.
    "queued-resources create": "node-id=! accelerator-type=! runtime-version=! spot reserved",
    "queued-resources delete": "force",
    "queued-resources list": "format=!",
    "tpu-vm list": "format=!",
    "tpu-vm ssh": "worker= command= ssh-flag= internal-ip",
}
INHERITED = "PATH STAND_IN_ROOT NO_GCE_CHECK TPU_SKIP_MDS_QUERY JAX_PLATFORMS HF_HUB_OFFLINE"


class Failure(Exception):
    """What a program prints before it ends with an error."""


class Cloud:
    def __init__(self, root):
        self.root = root
        self.slices, self.node = {}, {}  # Queued resources' states, and more fields of each node.
        self.outcome, self.refusal = {"state": "ACTIVE"}, ""  # What becomes of a request.
        self.down = set()  # Hosts.
        self.fails_once = set()  # Commands such as `tpu-vm list`, or ACTION-HOST.

    def run(self, command, input, capture_output):
        """Takes the place of `subprocess.run`."""
        with (self.root / "calls").open("a") as calls:
            calls.write(json.dumps(command) + "\n")
        try:
            output = {"ssh": self.ssh, "gcloud": self.gcloud}[command[0]](command[1:], input)
        except Failure as failure:
            return subprocess.CompletedProcess(command, 255, b"", str(failure).encode())
        return subprocess.CompletedProcess(command, 0, output.encode(), b"")

    def check(self, call):
        if call in self.fails_once:
            self.fails_once.remove(call)
            raise Failure("The connection was lost.")

    def log_in(self, host, command, stdin):
        """As sshd does: hands the command to a shell in the home folder."""
        if host in self.down:
            raise Failure(f"ssh: connect to host {host} port 22: Connection refused")
        self.check(f"{command.split()[2]}-{host}")
        home = self.root / "homes" / host
        home.mkdir(parents=True, exist_ok=True)
        env = {name: os.environ[name] for name in INHERITED.split()}
        env.update(HOME=str(home), SSH_CONNECTION="127.0.0.1 50000 127.0.0.1 22")
        output = subprocess.check_output(["/bin/sh", "-c", command], input=stdin, cwd=home, env=env)
        return "Welcome! A login script prints this." + output.decode()

    def ssh(self, arguments, stdin):
        parser = argparse.ArgumentParser()
        parser.add_argument("-T", action="store_true")
        parser.add_argument("-o", action="append")
        parser.add_argument("host")
        parser.add_argument("words", nargs="+")
        args = parser.parse_args(arguments)
        return self.log_in(args.host.rpartition("@")[2], " ".join(args.words), stdin)

    def gcloud(self, arguments, stdin):
        command, args = parse_gcloud(arguments)
        self.check(command)
        slices, place = self.slices, f"projects/{args.project}/locations/{args.zone}"
        active = [name for name, state in slices.items() if state["state"] == "ACTIVE"]
        if command == "tpu-vm ssh":
            if args.name not in active:
                raise Failure("ERROR: (gcloud.compute.tpus.tpu-vm.ssh) NOT_FOUND")
            return self.log_in(f"{args.name}-{args.worker}", args.command, stdin)
        if command == "tpu-vm list":
            node = {"state": "READY", "networkEndpoints": [{}] * 2, **self.node}
            return json.dumps([{"name": f"{place}/nodes/{name}", **node} for name in active])
        if command == "queued-resources list":
            listed = json.dumps(
                [{"name": f"{place}/queuedResources/{n}", "state": s} for n, s in slices.items()]
            )
            following = {
                "WAITING_FOR_RESOURCES": self.outcome,
                "SUSPENDING": {"state": "SUSPENDED"},
            }
            for state in slices.values():
                state.update(following.get(state["state"], {}))
            return listed
        if command == "queued-resources create":
            if args.name in slices or self.refusal:
                raise Failure(f"ERROR: {self.refusal or 'ALREADY_EXISTS'}")
            slices[args.name] = {"state": "WAITING_FOR_RESOURCES"}
            return ""
        state = slices[args.name]["state"]
        if state == "SUSPENDING" or (state == "ACTIVE" and not args.force):
            raise Failure(f"ERROR: cannot delete a queued resource that is {state}")
        del slices[args.name]
        for home in self.root.glob(f"homes/{args.name}-*"):
            shutil.rmtree(home)
        return ""


def parse_gcloud(arguments):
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
    return command, parser.parse_args(arguments[4:])
