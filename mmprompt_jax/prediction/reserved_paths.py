"""Keeps any output off the names that a run, a sweep or an export uses, even before they exist."""

import contextlib
import os

from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from mmprompt_jax.prediction import export_format
from mmprompt_jax.runs import folder as run_files
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runs.lock import LOCK

NAMES_IN_A_RUN = (
    *run_files.RUN_FILES,
    *run_files.REPORT_FILES,
    run_files.EVENTS,
    run_files.FAILURE,
    run_files.SWEEP,
    LOCK,
)


def check_outside_runs(output: files.Location) -> None:
    """Raises a UserError if `output` is, or lies within, a file of any run, sweep or export."""
    target = files.resolve(output)
    for spelling in target, _follow_links(target):
        for path in spelling, *spelling.parents:
            if path.name in NAMES_IN_A_RUN and _is_run_or_sweep(path.parent):
                raise UserError(f"--output would overwrite {path}, which belongs to a run.")
        if spelling.name in export_format.names_in(spelling.parent):
            raise UserError(f"--output would overwrite {spelling}, which belongs to an export.")


def _is_run_or_sweep(folder: epath.Path) -> bool:
    """Returns whether the folder holds the manifest of a run or of a sweep."""
    for name in run_files.MANIFEST, run_files.SWEEP:
        with contextlib.suppress(UserError, OSError):
            return bool(RunFolder(folder).read_json(name))
    return False


def _follow_links(path: epath.Path) -> epath.Path:
    """Returns the path with its symbolic links resolved. A bucket has none."""
    return epath.Path(os.path.realpath(path)) if files.is_local(path) else path
