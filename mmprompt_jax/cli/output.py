"""Decides whether `--output` may write to a path.

There is one rule: an existing file is replaced only if it is an earlier output of `evaluate`,
`predict`, `explain`, `embed` or `plan`, and is no input. Images, features, weights and code are
never such outputs, so they are safe without being listed. The names that a run or an export uses
are refused even before those files exist.
"""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Sequence

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files, spreadsheet
from data_pipelines.store import prepare
from mmprompt_jax.config import Settings
from mmprompt_jax.prediction import prediction_files
from mmprompt_jax.prediction.reserved_paths import NAMES_IN_A_RUN, check_outside_runs
from mmprompt_jax.runs.folder import RunFolder

# How the output of the other commands than `predict` and `explain` is recognised.
_START_OF_RESULTS = b'{\n  "format_version"'
_MEMBERS_OF_EMBEDDINGS = {"ids.npy", "embeddings.npy"}


def check_file(output: str, workdir: str | None, inputs: Iterable[files.Location] = ()) -> None:
    """Raises a UserError unless `output` is a new file, or an earlier output that is no input.

    This needs no model, so a command can call it before it loads one.

    Args:
        output: The value of `--output`.
        workdir: The run or export that the command uses, if any.
        inputs: The paths on the command line that the command reads.
    """
    check_outside_runs(output)
    target = files.resolve(output)
    if not target.exists():
        return
    spreadsheet.check_replaceable(target)
    # A run's results.json looks like an output, and may be a link to a file outside the run.
    files_of_the_run = []
    if workdir is not None:
        folder = RunFolder(workdir).path
        files_of_the_run = [folder / name for name in NAMES_IN_A_RUN]
    _check_is_none_of(target, [*inputs, *files_of_the_run])
    if not _is_earlier_output(target):
        raise UserError(
            f"--output would overwrite an input or another file of yours, {target}. Only an "
            "earlier output of evaluate, predict, explain, embed or plan is replaced. Choose "
            "another name."
        )


def check_suffix(output: str, suffixes: Sequence[str]) -> None:
    """Raises a UserError if the name of `output` has a suffix, and it is none of these."""
    suffix = files.resolve(output).suffix
    if suffix and suffix.lower() not in suffixes:
        raise UserError(
            f"--output cannot be written as a {suffix} file. End its name with "
            f"{' or '.join(suffixes)}."
        )


def check_not_training_data(output: str, workdir: str, settings: Settings) -> None:
    """Raises a UserError if `output` is a table of the data in `settings`, or of the run's data.

    A table of predictions still looks like an earlier output after someone has added columns to
    it and trained on it. Opening the data may import the user's code, so call this only after
    `--trust-code` has been checked.
    """
    target = files.resolve(output)
    if not target.exists():
        return
    # What the run was trained on stays safe while the command reads other data.
    trained_on = RunFolder(workdir).read_manifest().settings.data
    for data in settings.data, trained_on:
        data_files: list[files.Location] = [data.path] if data.path else []
        with contextlib.suppress(UserError):  # Predicting needs no training data.
            data_files += prepare.open_source(data).files
        _check_is_none_of(target, data_files)


def _is_earlier_output(path: epath.Path) -> bool:
    """Returns whether the file has the form that one of the commands writes."""
    with files.reading(path), path.open("rb") as file:
        if prediction_files.holds_predictions(file):
            return True
        file.seek(0)
        start = file.read(100)
        try:
            if start.startswith(_START_OF_RESULTS):  # So do our other JSON files.
                content = json.loads(start + file.read())
                return "metric" in content or "chip_hours" in content
            with zipfile.ZipFile(file) as archive:
                return set(archive.namelist()) == _MEMBERS_OF_EMBEDDINGS
        except (ValueError, zipfile.BadZipFile):
            return False


def _check_is_none_of(target: epath.Path, inputs: Iterable[files.Location]) -> None:
    """Raises a UserError if the existing file `target` is one of `inputs`, under any name."""
    for path in inputs:
        if _is_same_file(target, path):
            raise UserError(f"--output would overwrite an input, {path}. Choose another name.")


def _is_same_file(target: epath.Path, other: files.Location) -> bool:
    """Returns whether two paths name one file, also through a symbolic or a hard link."""
    if not (files.is_local(target) and files.is_local(other)):
        return os.fspath(target) == os.fspath(other)
    try:
        return os.path.samefile(target, os.path.expanduser(other))
    except (OSError, ValueError):  # It does not exist, or is a cell's text and no path at all.
        return False
