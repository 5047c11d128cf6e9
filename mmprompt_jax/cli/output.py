"""Keeps `--output` off the files of any run, and off those that a command reads."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from etils import epath
from ml_collections import ConfigDict

from data_pipelines.errors import UserError
from data_pipelines.formats import files, spreadsheet
from data_pipelines.store import prepare
from mmprompt_jax.config import Settings, code, schema
from mmprompt_jax.experiments.plan import FAILURE
from mmprompt_jax.experiments.sweep_file import SWEEP
from mmprompt_jax.prediction import export_format
from mmprompt_jax.runs import folder as run_files
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runs.lock import LOCK

_OF_A_RUN = (*run_files.OWN_FILES, *run_files.REPORT_FILES, FAILURE, SWEEP, LOCK, run_files.EVENTS)
_OUR_OUTPUTS = b"id,case,prediction", b'{\n  "format_version"'


def check_place(output: str) -> list[epath.Path]:
    """Refuses a place within a run's or an export's files. Returns it, and the folders above."""
    target = files.resolve(output)
    places = [x for path in (target, _real(target)) for x in (path, *path.parents)]
    for place in places:
        if place.name in _OF_A_RUN and _holds_runs(place.parent):
            raise UserError(f"--output would overwrite {place}, which belongs to a run.")
    for place in {target, _real(target)}:
        if place.name in export_format.names_in(place.parent):
            raise UserError(f"--output would overwrite {place}, which belongs to an export.")
    return places


def check(
    output: str, folder: RunFolder, settings: Settings | None, inputs: Iterable[files.Location]
) -> None:
    """`inputs` are the files and folders that the command reads, besides the run and its data."""
    target, places = files.resolve(output), check_place(output)
    if not target.exists():
        return
    spreadsheet.check_replaceable(target)
    taken = set(map(_identity, places))
    # Any of them may be a link.
    own = [folder.path / name for name in (*_OF_A_RUN, *export_format.names_in(folder.path))]
    with files.reading(target), target.open("rb") as file:
        is_ours = file.read(100).startswith(_OUR_OUTPUTS)
    # What the run was trained on stays safe while the command reads other data.
    both = [settings, folder.read_manifest().settings] if settings else []
    named = (path for x in both for path in _named_files(x, of_rows=not is_ours))
    for path in itertools.chain(own, inputs, named):
        if (identity := _identity(path)) and identity in taken:
            raise UserError(f"--output would overwrite an input, {path}. Choose another name.")


def _named_files(settings: Settings, of_rows: bool) -> Iterator[files.Location]:
    values = schema.values_of(settings)
    yield from (values[key] for key in run_files.PATH_KEYS if values[key] and key != "data.path")
    yield from code.files_of(ConfigDict(settings.to_dict())).values()
    with contextlib.suppress(UserError):  # Predicting needs no training data.
        source = prepare.open_source(settings.data)
        yield from source.files
        for split in source.splits if of_rows else ():
            for row in source.rows(split):
                named = *row.files, *row.inputs.values()
                yield from (path for path in named if isinstance(path, str) and path)


def _holds_runs(path: epath.Path) -> bool:
    for name in run_files.MANIFEST, SWEEP:
        with contextlib.suppress(UserError, OSError):
            return bool(RunFolder(path).read_json(name))
    return False


def _real(path: epath.Path) -> epath.Path:
    return epath.Path(os.path.realpath(path)) if files.is_local(path) else path


def _identity(path: files.Location) -> object:
    """The same for every name of a file, and None if there is no such file."""
    if not files.is_local(path):
        return os.fspath(path)
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(os.path.expanduser(path))
        return status.st_dev, status.st_ino
    return None
