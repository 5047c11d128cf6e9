"""What this machine remembers about each cluster and its latest job."""

import dataclasses
import json
import os
import pathlib
import re

from data_pipelines.errors import UserError, suggest

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Slice:
    """A Cloud TPU slice. Its queued resource and its node both have the cluster's name."""

    project: str
    zone: str
    internal_ip: bool = False
    spot: bool = False
    # The flags that request it. Empty for a slice made elsewhere, which is never deleted.
    request: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Job:
    """All that is needed to start a job again, except its code."""

    arguments: list[str]  # Those of `mmprompt`, from `train` or `sweep` on.
    workdir: str
    sent_config: str = ""  # Where the config is in the code sent; "" for a shipped name.
    shared_paths: dict[str, str] = dataclasses.field(default_factory=dict)  # By their flags.
    data_path: str = ""
    environment: list[str] = dataclasses.field(default_factory=list)  # NAME=VALUE or NAME.
    python: str = ""  # An interpreter on the hosts that has the dependencies; "" installs them.
    coordinator: str = ""
    split_grid: bool = False


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A TPU slice, or else a list of SSH hosts."""

    name: str
    accelerator: str  # The package extra to install, or "cpu".
    worker_count: int = 1  # For a slice, known once it has been ready.
    hosts: list[str] = dataclasses.field(default_factory=list)
    slice: Slice | None = None
    job: Job | None = None


def _folder() -> pathlib.Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return pathlib.Path(state).expanduser() / "mmprompt" / "clusters"


def _path(name: str, suffix: str = ".json") -> pathlib.Path:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,58}[a-z0-9])?", name):
        raise UserError(
            f"{name!r} cannot name a cluster: use up to 60 lower-case letters, digits and hyphens, "
            "starting with a letter."
        )
    return _folder() / f"{name}{suffix}"


def _write(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def check_unused(name: str) -> None:
    if _path(name).exists():
        raise UserError(f"There is already a cluster {name}: see `cluster status {name}`.")


def load(name: str) -> Cluster:
    path = _path(name)
    if not path.exists():
        advice = suggest(name, names()) or "Make one with `cluster create` or `cluster add`."
        raise UserError(f"There is no cluster {name}. {advice}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"format version {version}, not {FORMAT_VERSION}")
        fields["slice"] = fields["slice"] and Slice(**fields["slice"])
        fields["job"] = fields["job"] and Job(**fields["job"])
        return Cluster(**fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a cluster record that can be read ({error}).") from error


def save(cluster: Cluster) -> None:
    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(cluster)}
    _write(_path(cluster.name), json.dumps(fields, indent=2).encode())


def save_code(name: str, archive: bytes) -> None:
    """Keeps the code that a job started with, so that later edits never reach its resumed run."""
    _write(_path(name, ".zip"), archive)


def load_code(name: str) -> bytes:
    try:
        return _path(name, ".zip").read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is gone: use `cluster start` again.") from error


def forget(name: str) -> None:
    _path(name).unlink(missing_ok=True)
    _path(name, ".zip").unlink(missing_ok=True)
