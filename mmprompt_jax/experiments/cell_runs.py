"""Gives each cell of a grid its run. Cells that would train the same model share one."""

import dataclasses
import hashlib
import re
from collections.abc import Hashable, Sequence
from typing import Any

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, schema, sections, user_code
from mmprompt_jax.config.settings import CalibrationSettings
from mmprompt_jax.experiments.grid import Cell, keys_of
from mmprompt_jax.runs.folder import (
    FAILURE,
    MANIFEST,
    RESULTS,
    Manifest,
    RunFolder,
    may_change,
    with_absolute_paths,
)

# Limits in characters on a run's folder name, which file systems keep under 256.
_LONGEST_VALUE = 48
_LONGEST_NAME = 200


@dataclasses.dataclass(frozen=True)
class Run:
    """Holds one run of a sweep: its folder, which may not exist yet, and its settings."""

    folder: RunFolder
    settings: Settings

    @property
    def name(self) -> str:
        return self.folder.path.name

    def is_done(self) -> bool:
        """Returns whether the folder has all the results that the settings ask for."""
        results = self.folder.read_current(RESULTS)
        if not results or (self.settings.train.test and "test" not in results):
            return False
        trained = self.folder.read_manifest().settings
        is_stale = bool(edited_files(trained, self.settings))
        return trained.calibration == self.settings.calibration and not is_stale

    def edited_files(self) -> str:
        """Returns the names of the user's files whose edits make the folder's run stale, or ""."""
        if not self.folder.has(MANIFEST):
            return ""
        return edited_files(self.folder.read_manifest().settings, self.settings)

    def manifest_to_resume(self) -> Manifest | None:
        """Returns the manifest of the folder's run, or None if training would start afresh.

        Raises:
          UserError: If the folder holds something else, which is not a stale run.
        """
        return None if self.edited_files() else self.folder.check_usable(self.settings)


def state_of(folder: RunFolder) -> str:
    """Returns "finished", "failed", "started" or "new", by the files in a run's folder."""
    if folder.has(RESULTS):
        return "finished"
    if folder.has(FAILURE):
        return "failed"
    return "started" if folder.has(MANIFEST) else "new"


def edited_files(trained: Settings, requested: Settings) -> str:
    """Returns the names of the files whose code has changed since a run was trained, or "".

    A class of the user's counts only if it takes part in the run, or would do so now.
    """
    trained_sections = {section.name: section for section in sections.user_sections(trained)}
    names = []
    for section in sections.user_sections(requested):
        former = trained_sections.get(section.name)
        if former and (former.title or section.title):
            names.append(user_code.changed_files(former.sha256, section.sha256))
    return ", ".join(dict.fromkeys(filter(None, names)))


def training_values(settings: Settings) -> dict[str, Any]:
    """Returns the settings by dotted key, without those that cannot change what is trained.

    The hashes and the title that describe the user's code are left out too. See `edited_files`.
    """
    irrelevant_prefixes = ["missing.test.", "calibration."]
    for split in ("train", "val"):
        if getattr(settings.missing, split).rate == 0:
            irrelevant_prefixes.append(f"missing.{split}.type")
    irrelevant_keys = sections.idle_keys(settings)
    for section in sections.user_sections(settings):
        irrelevant_keys |= {f"{section.name}.sha256", f"{section.name}.title"}
    return {
        key: value
        for key, value in schema.values_of(settings).items()
        if key not in irrelevant_keys and not key.startswith(tuple(irrelevant_prefixes))
    }


def data_and_backbone(settings: Settings) -> Hashable:
    """Returns a key that is equal for runs that read the same data with the same backbone."""
    backbone = settings.backbone
    model_names = (backbone.name, backbone.text, backbone.image, backbone.audio)
    user_sections = [
        section
        for section in sections.user_sections(settings)
        if section.use in (*model_names, settings.data.name)
    ]
    return settings.data, *model_names, *user_sections


def existing_runs(workdir: RunFolder) -> list[RunFolder]:
    """Returns the folders of the runs that have been started in a sweep's folder."""
    names = sorted(name for name in workdir.names_in() if "seed=" in name)
    folders = (RunFolder(workdir.path / name) for name in names)
    return [folder for folder in folders if folder.has(MANIFEST)]


def assign(cells: Sequence[Cell], workdir: RunFolder) -> list[Run]:
    """Returns each cell's run, which is the same for cells that train the same model.

    A run that already exists is found by its settings and not by its name. So a grid can gain an
    axis, which lengthens the names, and still keep its finished runs. Nothing is written.
    """
    cell_settings = [with_absolute_paths(cell.settings) for cell in cells]
    varied_keys = _varied_keys(cell_settings) | {axis for cell in cells for axis in cell.axes}
    identities = [_identity(settings, varied_keys) for settings in cell_settings]

    existing: dict[Hashable, Run] = {}
    for folder in existing_runs(workdir):
        stored_settings = folder.read_manifest().settings
        identity = _identity(stored_settings, varied_keys)
        if identity not in existing or folder.has(RESULTS):  # Of two, a finished one is preferred.
            existing[identity] = Run(folder, stored_settings)

    names_in_use = {existing[identity].name for identity in identities if identity in existing}
    runs: dict[Hashable, Run] = {}
    for cell, settings, identity in zip(cells, cell_settings, identities, strict=True):
        if identity in runs:
            continue
        if identity in existing:
            runs[identity] = _resumed(existing[identity], settings)
            continue
        name = _folder_name(cell)
        if name in names_in_use:
            name += f",{_short_hash(identity)}"
        names_in_use.add(name)
        runs[identity] = Run(RunFolder(workdir.path / name), settings)
        _check_folder(runs[identity])

    for settings, identity in zip(cell_settings, identities, strict=True):
        runs[identity] = _also_calibrated(runs[identity], settings.calibration)
    return [runs[identity] for identity in identities]


def in_working_order(runs: Sequence[Run]) -> list[Run]:
    """Returns each run once, in an order that lets a run reuse what the one before it loaded.

    Runs with the same data and backbone are neighbours, and among them those with the same model.
    """
    first_seen: dict[Hashable, int] = {}

    def sort_key(run: Run) -> list[int]:
        """Numbers the run's data and backbone, and its model, in the order of first appearance."""
        inputs = data_and_backbone(run.settings)
        model = inputs, run.settings.backbone, run.settings.sections
        return [first_seen.setdefault(key, len(first_seen)) for key in (inputs, model)]

    distinct_runs = {run.name: run for run in runs}.values()
    return sorted(distinct_runs, key=sort_key)


def _varied_keys(cell_settings: Sequence[Settings]) -> set[str]:
    """Returns the keys whose value is not the same in all these settings."""
    first, *others = map(schema.values_of, cell_settings)
    return {key for key in first if any(other.get(key) != first[key] for other in others)}


def _identity(settings: Settings, varied_keys: set[str]) -> Hashable:
    """Returns a key that is equal for settings that can share one run.

    A setting that may change when a run resumes, such as `runtime.precision`, sets runs apart only
    if the grid varies it.
    """
    return tuple(
        (key, value)
        for key, value in training_values(settings).items()
        if key in varied_keys or not may_change(key)
    )


def _resumed(run: Run, requested: Settings) -> Run:
    """Returns an existing run with the requested values of the keys that may change on resuming.

    It also gets the requested sections of the user's, since only the present code can be imported.
    """
    user_prefixes = tuple(f"{section.name}." for section in sections.user_sections(requested))
    values = {
        key: value
        for key, value in schema.values_of(run.settings).items()
        if not key.startswith(user_prefixes)
    }
    for key, value in schema.values_of(requested).items():
        if may_change(key) or key.startswith(user_prefixes):
            values[key] = value
    return Run(run.folder, schema.to_settings(values))


def _also_calibrated(run: Run, requested: CalibrationSettings) -> Run:
    """Returns the run with each requested kind of calibration turned on, besides those it has."""
    turned_on = {name: True for name, is_on in vars(requested).items() if is_on}
    calibration = dataclasses.replace(run.settings.calibration, **turned_on)
    return Run(run.folder, dataclasses.replace(run.settings, calibration=calibration))


def _check_folder(run: Run) -> None:
    """Raises an error if a new run's folder already holds something else."""
    try:
        run.manifest_to_resume()
    except UserError as error:
        raise UserError(f"{error}\nTo compare both in one sweep, use --sweep.KEY=V1,V2.") from None


def _folder_name(cell: Cell) -> str:
    """Returns a name such as "prompt.kind=input,seed=0", of the axes that affect training."""
    training_keys = training_values(cell.settings).keys()
    name = ",".join(
        f"{axis}={_safe_in_name(value)}"
        for axis, value in cell.axes.items()
        if training_keys & keys_of(axis)
    )
    return name if len(name) <= _LONGEST_NAME else f"{_short_hash(name)}-{name[-_LONGEST_NAME:]}"


def _safe_in_name(value: Any) -> str:
    """Returns a value as short ASCII text. If that alters it, a hash keeps it apart from others."""
    text = str(value)
    safe_text = re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[-_LONGEST_VALUE:]
    return text if safe_text == text else f"{safe_text}-{_short_hash(text)}"


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
