"""The files of a run, and the manifest that says what it is. Quick to import."""

import dataclasses
import json
import os
import re
import uuid
from typing import Any

from etils import epath
from etils.epath import backend

from data_pipelines import missing
from data_pipelines.dataset import FeatureSpec, Task
from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, schema

FORMAT_VERSION = 1

MANIFEST = "config.json"
RESULTS = "results.json"
HISTORY = "history.json"
TOKENIZER = "tokenizer.json"
CHECKPOINTS = "checkpoints"
CALIBRATION = "calibration.json"
BACKBONE = "backbone"  # Only in imported runs.
OWN_FILES = (MANIFEST, RESULTS, HISTORY, TOKENIZER, CHECKPOINTS, CALIBRATION, BACKBONE)

PATH_KEYS = (
    "data.path",
    "backbone.name",
    "backbone.text",
    "backbone.image",
    "backbone.tokenizer",
    "missing.tables",
)
# These may differ even between the hosts of one launch.
HOST_KEYS = (*PATH_KEYS, "data.cache_dir", "data.workers")


class CannotWrite(UserError, OSError):
    """The disk is full, or the folder is read-only."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    settings: Settings
    task: Task
    modalities: tuple[str, ...]
    backbone_fingerprint: str
    data_fingerprint: str | None  # None for an imported run, as is the next.
    trained_cases: tuple[str, ...] | None
    features: tuple[FeatureSpec, ...] = ()

    @property
    def untrained_cases(self) -> list[str]:
        names = missing.case_names(self.modalities)
        return [name for name in names if name not in (self.trained_cases or names)]


def may_change(key: str) -> bool:
    """Whether a setting can differ between launches of one run."""
    if key == "missing.tables":  # No fingerprint would notice other masks.
        return False
    return key.startswith("runtime.") or key in (*HOST_KEYS, "train.test")


def differences(stored: Settings, given: Settings) -> list[str]:
    old, new = schema.values_of(stored), schema.values_of(given)
    changed = [key for key in old if old[key] != new[key] and not may_change(key)]
    return [f"{key}: {old[key]!r} there, {new[key]!r} here" for key in changed]


def with_absolute_paths(settings: Settings) -> Settings:
    """So that the run can be used from any directory. Hub ids stay as they are."""
    values = schema.values_of(settings)
    for key in (*PATH_KEYS, "data.cache_dir"):
        path = os.path.expanduser(values[key])
        if os.path.exists(path):
            values[key] = os.path.abspath(path)
    return schema.to_settings(values)


class RunFolder:
    def __init__(self, workdir: epath.PathLike):
        name = os.fspath(workdir)
        self.is_local = "://" not in name
        self.path = epath.Path(os.path.abspath(os.path.expanduser(name)) if self.is_local else name)
        if not self.is_local:
            _open_bucket(name)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def names_in(self, name: str = "") -> list[str]:
        try:
            return [entry.name for entry in (self.path / name).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def write_bytes(self, name: str, data: bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        target = self.path / name
        try:
            if self.is_local:
                _replace_file(target, data)
            else:  # An object store already behaves so.
                target.write_bytes(data)
        except OSError as error:
            raise CannotWrite(f"Could not write {target}: {error.strerror or error}.") from error

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
        self.write_bytes(name, f"{text}\n".encode())

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or was not written by mmprompt.") from None
        check_version(version, path)
        return content

    def write_manifest(self, manifest: Manifest) -> None:
        content = dataclasses.asdict(manifest)
        self.write_json(MANIFEST, {"config": content.pop("settings"), **content})

    def read_manifest(self) -> Manifest:
        if not self.has(MANIFEST):
            raise UserError(f"{self.path} is not a run: it has no {MANIFEST}.")
        content = self.read_json(MANIFEST)
        try:
            task, trained = content["task"], content["trained_cases"]
            return Manifest(
                settings=schema.to_settings(content["config"]),
                task=Task(**{key: _tuples(value) for key, value in task.items()}),
                modalities=tuple(content["modalities"]),
                backbone_fingerprint=content["backbone_fingerprint"],
                data_fingerprint=content["data_fingerprint"],
                trained_cases=_tuples(trained),
                features=tuple(map(FeatureSpec.from_json, content["features"])),
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / MANIFEST} is damaged: {error!r}.") from None

    def checkpoint_steps(self) -> list[int]:
        """Newest first. In a bucket, one of them may still be being written."""
        steps = (name for name in self.names_in(CHECKPOINTS) if re.fullmatch("0|[1-9][0-9]*", name))
        return sorted(map(int, steps), reverse=True)

    def has_checkpoint(self) -> bool:
        return bool(self.checkpoint_steps())

    def check_usable(self, settings: Settings) -> Manifest | None:
        """Returns the manifest of a run to go on with, or None if there is nothing to lose."""
        if self.is_local and self.path.is_file():
            raise UserError(f"The workdir {self.path} is a file.")
        if not self.has(MANIFEST):
            for name in filter(self.has, OWN_FILES):
                raise UserError(
                    f"{self.path} is not a run, yet holds {name}. Choose another workdir."
                )
            return None
        manifest = self.read_manifest()
        if not (self.has_checkpoint() or self.has(RESULTS)):
            return None
        if manifest.data_fingerprint is None:
            raise UserError(f"{self.path} holds an imported run. Choose another workdir.")
        if changed := differences(manifest.settings, settings):
            raise UserError(
                f"{self.path} holds a run with other settings:\n  "
                + "\n  ".join(changed)
                + "\nRepeat those to resume it, or choose another workdir."
            )
        return manifest


def check_version(version: Any, path: epath.Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade mmprompt-jax."
        )


def root_cause(error: BaseException) -> str:
    """One line. TensorStore puts the cause after a chain of paths, and before its own details."""
    while error.__cause__:
        error = error.__cause__
    line = re.split(r"\n| \[(?:source locations|\w+=)", str(error) or repr(error))[0]
    return (line.rpartition(": ")[2] if re.match('[A-Z_]+: .*": ', line) else line)[:400]


def _open_bucket(url: str) -> None:
    # The libraries would take these characters for a pattern, or for the end of the path.
    if not re.fullmatch(r"gs://[^/][^*?#\[]*", url):
        raise UserError(f"{url} is neither a local folder nor gs://BUCKET/PATH without * ? # or [.")
    # Remembered listings would hide what TensorStore and the other hosts have written since.
    listings = backend.fsspec_backend.fs(url).dircache
    listings.use_listings_cache = False
    listings.clear()


def _replace_file(target: epath.Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)  # A preempted machine may lose its power.
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
