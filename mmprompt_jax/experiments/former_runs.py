"""Sets a stale run aside, so that its cell can be trained again in the same folder.

A run is stale once the user's code that it was trained with has been edited. It moves to
`former/NAME/NUMBER` in the sweep's folder, where it is still an ordinary run.
"""

import itertools
import logging

from mmprompt_jax.experiments.cell_runs import Run
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.folder import CHECKPOINTS, MANIFEST, RESULTS, CannotWrite, RunFolder

FORMER = "former"

logger = logging.getLogger(__name__)


def set_aside(run: Run) -> None:
    """Moves the files of a stale run out of its folder.

    Raises:
      lock.Busy: If another job is working in the folder.
      CannotWrite: If a file could not be moved.
    """
    folder = run.folder
    with lock.hold(folder):
        edited_files = run.edited_files()  # Another worker may have been here first.
        # A run that failed before its first checkpoint has nothing to keep, and starts afresh.
        if not (edited_files and (folder.has_checkpoint() or folder.has(RESULTS))):
            return
        destination = _next_destination(folder)
        try:
            _move_files(folder, destination)
        except OSError as error:
            raise CannotWrite(
                f"Could not move {folder.path} to {destination.path}: {error.strerror or error}."
            ) from error
    logger.info("%s has been edited. The former run is now in %s.", edited_files, destination.path)


def _next_destination(folder: RunFolder) -> RunFolder:
    """Returns a new folder for a run's files. They count from 1, so the latest is the highest."""
    parent = folder.path.parent / FORMER / folder.path.name
    number = next(number for number in itertools.count(1) if not (parent / str(number)).exists())
    return RunFolder(parent / str(number))


def _move_files(source: RunFolder, destination: RunFolder) -> None:
    """Moves all but the lock, in an order that loses nothing if the process is killed.

    The checkpoints, the results and the manifest leave last. Until then the run is still stale, and
    so the next launch moves whatever is left of it.
    """
    destination.write_bytes(MANIFEST, (source.path / MANIFEST).read_bytes())
    names = set(source.names_in()) - {lock.LOCK, MANIFEST}
    for name in sorted(names, key=lambda name: name in (CHECKPOINTS, RESULTS)):
        (source.path / name).rename(destination.path / name)
    (source.path / MANIFEST).unlink()
