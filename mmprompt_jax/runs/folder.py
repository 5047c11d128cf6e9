"""Reads and writes the files of a run, among them the manifest that says what the run is.

This module is quick to import, so the command line can look at a run before it loads JAX.
"""

import dataclasses
import io
import json
import os
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath
from etils.epath import backend

from data_pipelines import atomic, missing
from data_pipelines.dataset import DataRules, FeatureSpec, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from mmprompt_jax.config import Settings, schema, user_code
from mmprompt_jax.pretrained.revisions import StoredBackbone
from mmprompt_jax.tasks.scoring_rules import scored_by, with_rules_of

FORMAT_VERSION = 1

MANIFEST = "config.json"
RESULTS = "results.json"
HISTORY = "history.json"
TOKENIZER = "tokenizer.json"
CHECKPOINTS = "checkpoints"
CALIBRATION = "calibration.json"
BACKBONE = "backbone"  # Only in imported runs.
TRAINING_ROWS = "training_rows.npz"
MEMORIES = "memories.npz"  # Only where a method remembers its training rows.
LOGITS = "logits"
LABELS_TO_CHECK = "labels_to_check.csv"  # Only where there are out-of-fold predictions.
EVENTS = "tensorboard"
TRACES = f"{EVENTS}/plugins/profile"  # Where TensorBoard's profiler and XProf look.
# What is computed from the best checkpoint.
DERIVED = (RESULTS, CALIBRATION, LOGITS, LABELS_TO_CHECK)
RUN_FILES = (MANIFEST, TOKENIZER, CHECKPOINTS, BACKBONE, HISTORY, TRAINING_ROWS, MEMORIES, *DERIVED)
RECORD = "progress/metadata"  # Within a checkpoint, where Orbax puts the JSON item "progress".
FRAMES_FOLDER = re.compile("data-[0-9a-f]{12}")  # Holds the frames that `train` was given.

SWEEP = "sweep.json"
FAILURE = "failure.json"  # It lies in the folder of a run whose last attempt failed.

PAGE = "report.html"
CSV = "results.csv"
REPORTED = ".report.json"  # Lists a report's files, so that they can be told from the user's.
REPORT_FILES = (PAGE, CSV, REPORTED, "figures", "tables")

PATH_KEYS = (
    "data.path",
    "backbone.name",
    "backbone.text",
    "backbone.image",
    "backbone.audio",
    "backbone.tokenizer",
    "missing.tables",
)
CODE_FOLDER = ".folder"  # Ends the key that says where a class of the user's is.
# Calibration needs no training, and the data's fingerprint shows if it was read the same.
_FREE_ON_RESUMING = (
    "calibration.",
    "data.columns.",
    "data.encoding",
    "data.features",
    "data.max_unknown_share",
    "data.missing_markers",
    "data.task",
)


class CannotWrite(UserError, OSError):
    """Says that a file could not be written, as when the disk is full or the folder read-only."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Holds what config.json says of a run: enough to rebuild its model without its data.

    Attributes:
        settings: The config that it was trained with.
        task: The kind of task and its classes, with the run's main metric.
        modalities: The names of the inputs. Bit m of a case is set where input m is absent.
        backbone_fingerprint: A hash of the pretrained weights.
        data_fingerprint: A hash of the prepared data, or None for an imported run.
        trained_cases: The names of the cases that training saw, or None for an imported run.
        features: The sizes of any inputs that come as precomputed features.
        class_weights: The classes' factors in the training loss; empty if all are 1, or unknown.
        data_rules: How raw rows become examples, with what was fitted to the training rows.
        backbone_rules: The version of the rules by which the pretrained models' files are read.
        hub_commits: The commit of each model from the hub, by the name that the settings give it.
    """

    settings: Settings
    task: Task
    modalities: tuple[str, ...]
    backbone_fingerprint: str
    data_fingerprint: str | None
    trained_cases: tuple[str, ...] | None
    features: tuple[FeatureSpec, ...] = ()
    class_weights: tuple[float, ...] = ()
    data_rules: DataRules = dataclasses.field(default_factory=DataRules)
    backbone_rules: int = 2
    hub_commits: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        """Gives the task the metric of `train.metric`, and its benchmark's rules of scoring."""
        task = scored_by(self.task, self.settings.train.metric)
        object.__setattr__(self, "task", with_rules_of(self.settings.data.name, task))

    @property
    def backbone(self) -> StoredBackbone:
        """Returns all that is needed, beside the settings, to load the same backbone again."""
        commits = tuple(sorted(self.hub_commits.items()))
        return StoredBackbone(self.backbone_fingerprint, self.backbone_rules, commits)

    @property
    def untrained_cases(self) -> list[str]:
        """Returns the names of the cases that training is known not to have seen."""
        if not self.trained_cases:
            return []
        names = missing.case_names(self.modalities)
        return [name for name in names if name not in self.trained_cases]


def may_differ_by_host(key: str) -> bool:
    """Returns whether a setting, such as a path, may differ even between one launch's hosts."""
    return key in (*PATH_KEYS, "data.cache_dir", "data.workers") or key.endswith(CODE_FOLDER)


def may_change(key: str) -> bool:
    """Returns whether a setting may differ between launches of one run."""
    if key == "missing.tables":  # No fingerprint would notice other masks.
        return False
    return key.startswith("runtime.") or key == "train.test" or may_differ_by_host(key)


def may_change_on_resuming(key: str) -> bool:
    """Returns whether a setting may differ from a stored run's, if its data turns out the same."""
    return may_change(key) or key.startswith(_FREE_ON_RESUMING)


def differences(stored: Settings, requested: Settings) -> list[str]:
    """Returns a line for each changed setting, or edited file of code, that forbids resuming."""
    old = schema.values_of(stored)
    new = schema.values_of(requested)
    unused = user_code.unused_keys(old, new)
    lines = []
    for key in old | new:
        there = repr(old[key]) if key in old else "absent"
        here = repr(new[key]) if key in new else "absent"
        if there == here or may_change_on_resuming(key) or key in unused:
            continue
        if not key.endswith(".sha256"):
            lines.append(f"{key}: {there} there, {here} here")
        elif key in old and key in new and (edited := user_code.changed_files(old[key], new[key])):
            lines.append(f"{edited} has been edited")
    return lines


def with_absolute_paths(settings: Settings) -> Settings:
    """Returns the settings with paths made absolute, so that a run works from any directory.

    A name that is no existing path, such as a hub id, stays as it is.
    """
    values = schema.values_of(settings)
    for key, value in list(values.items()):
        if may_differ_by_host(key) and isinstance(value, str):
            path = os.path.expanduser(value)
            if os.path.exists(path):
                values[key] = os.path.abspath(path)
    if settings.train.init_from:  # Even if it has gone, which a resuming run allows.
        values["train.init_from"] = str(files.resolve(settings.train.init_from))
    return schema.to_settings(values)


class RunFolder:
    """Gives access to a workdir, on a disk or in a bucket. Names of files are relative to it."""

    def __init__(self, workdir: epath.PathLike):
        """Takes a local path or a bucket's URL, and raises a `UserError` if it is empty."""
        name = os.fspath(workdir)
        if not name:  # As an unset shell variable gives it.
            raise UserError("The workdir has no name. Name a folder, or . for the current one.")
        self.is_local = "://" not in name
        self.path = epath.Path(os.path.abspath(os.path.expanduser(name)) if self.is_local else name)
        if not self.is_local:
            _open_bucket(name)

    def has(self, name: str) -> bool:
        """Returns whether the folder holds a file or a subfolder of this name."""
        return (self.path / name).exists()

    def names_in(self, name: str = "") -> list[str]:
        """Returns the names in a subfolder, or by default in the workdir; none if it is absent."""
        try:
            return [entry.name for entry in (self.path / name).iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def write_bytes(self, name: str, data: bytes) -> None:
        """Writes a file so that a reader sees the old one or the new one, never a part."""
        target = self.path / name
        try:
            atomic.write_bytes(target, data)
        except OSError as error:
            raise CannotWrite(f"Could not write {target}: {error.strerror or error}.") from error

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Writes a JSON object, with the format's version added."""
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False)
        self.write_bytes(name, f"{text}\n".encode())

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns what `write_json` wrote, or raises if it is damaged or of another version."""
        path = self.path / name
        try:
            content = json.loads(path.read_bytes())
            version = content["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or was not written by mmprompt.") from None
        check_version(version, path)
        return content

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Writes named arrays as an .npz file, with the format's version added."""
        data = io.BytesIO()
        np.savez(data, format_version=FORMAT_VERSION, **arrays)
        self.write_bytes(name, data.getvalue())

    def read_arrays(self, name: str, remedy: str) -> dict[str, Any]:
        """Returns what `write_arrays` wrote. `remedy` tells the user how to make the file again."""
        path = self.path / name
        try:
            arrays = dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
        except (zipfile.BadZipFile, ValueError, EOFError):
            raise UserError(f"{path} is damaged. Delete it, and {remedy}.") from None
        check_version(arrays.pop("format_version"), path)
        return arrays

    def is_current(self, checkpoint_id: str) -> bool:
        """Returns whether the run's checkpoints still have the parameters with this id.

        It is also True if all checkpoints were deleted to save space, and if the id is empty, as it
        is in the oldest results.
        """
        step, _, checksum = checkpoint_id.partition(":")
        if not step:
            return True
        steps = self.checkpoint_steps()
        if not steps:
            return True
        try:
            if int(step) not in steps:
                return False
            record = json.loads((self.path / CHECKPOINTS / str(int(step)) / RECORD).read_bytes())
            return record["checksums"]["params"] == int(checksum)
        except (OSError, ValueError, KeyError, TypeError):
            return True  # Whatever reads that checkpoint reports the damage.

    def read_current(self, name: str) -> dict[str, Any] | None:
        """Returns the results or the calibration, or None if absent or of other parameters."""
        if not self.has(name):
            return None
        content = self.read_json(name)
        return content if self.is_current(content.get("checkpoint", "")) else None

    def remove_derived(self, names: tuple[str, ...] = DERIVED) -> None:
        """Deletes files whose source is about to change, and any report that was made from them."""
        self.remove_report()
        for name in filter(self.has, names):
            path = self.path / name
            for file in list(path.iterdir()) if path.is_dir() else [path]:
                file.unlink()

    def remove_events(self) -> None:
        """Deletes the TensorBoard events and the profiler's traces that training has written.

        Any that the user's own code wrote there stay. They are named after a host or a time.
        """
        for name in self.names_in(EVENTS):
            if re.fullmatch(r"events\.out\.tfevents\.\d+\.\d+", name):
                (self.path / EVENTS / name).unlink()
        for name in self.names_in(TRACES):
            if re.fullmatch(r"steps-\d+-\d+", name):
                (self.path / TRACES / name).rmtree()

    def remove_report(self) -> None:
        """Deletes the files that `report` has written, and leaves the user's files among them."""
        if not self.has(REPORTED):
            return
        written = {CSV, REPORTED, *self.read_json(REPORTED)["files"]}
        # Only names that a report can have are looked at, whatever the list says.
        candidates = [
            f"{subfolder}/{name}"
            for subfolder in ("figures", "tables")
            for name in self.names_in(subfolder)
        ]
        for name in (*candidates, PAGE, CSV, REPORTED):
            if name in written:
                (self.path / name).unlink(missing_ok=True)

    def write_manifest(self, manifest: Manifest) -> None:
        """Writes config.json, which has the settings under "config"."""
        content = dataclasses.asdict(manifest)
        del content["settings"]
        self.write_json(MANIFEST, {"config": manifest.settings.to_dict(), **content})

    def read_manifest(self) -> Manifest:
        """Returns what config.json holds. Settings that an older run lacks take their defaults."""
        if not self.has(MANIFEST):
            raise UserError(f"{self.path} is not a run: it has no {MANIFEST}.")
        content = self.read_json(MANIFEST)
        try:
            data_settings = content["config"].get("data", {})
            data_name = os.path.basename(data_settings.get("path", ""))
            if FRAMES_FOLDER.fullmatch(data_name) and self.has(data_name):
                data_settings["path"] = str(self.path / data_name)  # Frames move with their run.
            task_fields = {key: _as_tuples(value) for key, value in content["task"].items()}
            return Manifest(
                settings=schema.to_settings(content["config"]),
                task=Task(**task_fields),
                modalities=tuple(content["modalities"]),
                backbone_fingerprint=content["backbone_fingerprint"],
                data_fingerprint=content["data_fingerprint"],
                trained_cases=_as_tuples(content["trained_cases"]),
                features=tuple(map(FeatureSpec.from_json, content["features"])),
                class_weights=tuple(content.get("class_weights", ())),
                data_rules=DataRules(**content.get("data_rules", {})),
                backbone_rules=content.get("backbone_rules", Manifest.backbone_rules),
                hub_commits=dict(content.get("hub_commits", {})),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{self.path / MANIFEST} is damaged: {error!r}.") from None

    def checkpoint_steps(self) -> list[int]:
        """Returns the checkpoints' steps, newest first. In a bucket, one may be incomplete."""
        names = self.names_in(CHECKPOINTS)
        steps = [int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name)]
        return sorted(steps, reverse=True)

    def has_checkpoint(self) -> bool:
        """Returns whether the run has saved any checkpoint."""
        return bool(self.checkpoint_steps())

    def check_usable(self, settings: Settings) -> Manifest | None:
        """Checks that a run with these settings can be trained here without destroying anything.

        Returns:
            The manifest of the run to resume, or None if there is none and so nothing to lose.

        Raises:
            UserError: If the folder holds another run, or other files with a run's names.
        """
        if self.is_local and self.path.is_file():
            raise UserError(f"The workdir {self.path} is a file.")
        if not self.has(MANIFEST):
            if clashing := [name for name in RUN_FILES if self.has(name)]:
                raise UserError(
                    f"{self.path} is not a run, yet holds {clashing[0]}. Choose another workdir."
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
    """Raises unless the file at `path` has the format version that this release reads."""
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade mmprompt-jax."
        )


def root_cause(error: BaseException) -> str:
    """Returns one short line from the error at the bottom of a chain of exceptions."""
    while error.__cause__:
        error = error.__cause__
    message = str(error) or repr(error)
    # TensorStore writes: STATUS: a chain of "paths": the cause [its own details].
    line = re.split(r"\n| \[(?:source locations|\w+=)", message)[0]
    if re.match('[A-Z_]+: .*": ', line):
        line = line.rpartition(": ")[2]
    return line[:400]


def _open_bucket(url: str) -> None:
    """Checks a bucket's URL, and has every listing of it read afresh from now on."""
    # The libraries would take these characters for a pattern, or for the end of the path.
    if not re.fullmatch(r"gs://[^/][^*?#\[]*", url):
        raise UserError(f"{url} is neither a local folder nor gs://BUCKET/PATH without * ? # or [.")
    # Remembered listings would hide what TensorStore and the other hosts have written since.
    listings = backend.fsspec_backend.fs(url).dircache
    listings.use_listings_cache = False
    listings.clear()


def _as_tuples(value: Any) -> Any:
    """Returns a value from JSON with its lists, at any depth, turned into tuples."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
