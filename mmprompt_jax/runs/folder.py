"""The files of a run, and the manifest that says what it is. Quick to import."""

import dataclasses
import json
import os
import uuid
from typing import Any

from etils import epath

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, schema

FORMAT_VERSION = 1

MANIFEST = "config.json"
RESULTS = "results.json"
HISTORY = "history.json"
TOKENIZER = "tokenizer.json"
CHECKPOINTS = "checkpoints"
BACKBONE = "backbone"  # Only in imported runs.

# What these hold is checked by fingerprint, so where it is kept may change.
PATH_KEYS = (
    "data.path",
    "backbone.name",
    "backbone.text",
    "backbone.image",
    "backbone.tokenizer",
    "missing.tables",
)
_OTHER_FREE_KEYS = ("data.cache_dir", "data.workers", "train.test")


@dataclasses.dataclass(frozen=True)
class Manifest:
    settings: Settings
    task: Task
    modalities: tuple[str, ...]
    backbone_fingerprint: str
    data_fingerprint: str | None  # None for an imported run, as is the next.
    trained_cases: tuple[str, ...] | None

    @property
    def untrained_cases(self) -> list[str]:
        names = missing.case_names(self.modalities)
        return [name for name in names if name not in (self.trained_cases or names)]


def may_change(key: str) -> bool:
    """Whether a setting can differ between launches of one run."""
    return key.startswith("runtime.") or key in PATH_KEYS + _OTHER_FREE_KEYS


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

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def write_bytes(self, name: str, data: bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_local:  # An object store already behaves so.
            target.write_bytes(data)
            return
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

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
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.path / MANIFEST} is damaged: {error!r}.") from None

    def has_checkpoint(self) -> bool:
        folder = self.path / CHECKPOINTS
        return folder.exists() and any(entry.name.isdigit() for entry in folder.iterdir())

    def check_usable(self, settings: Settings) -> Manifest | None:
        """Returns the manifest of a run to go on with, or None if there is nothing to lose."""
        if self.is_local and self.path.is_file():
            raise UserError(f"The workdir {self.path} is a file.")
        if not self.has(MANIFEST):
            for name in filter(self.has, (RESULTS, HISTORY, TOKENIZER, CHECKPOINTS, BACKBONE)):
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


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
