"""Writes an export's files to a folder, and keeps it free of anything but that one export."""

import contextlib
import dataclasses
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from data_pipelines import atomic
from data_pipelines.errors import UserError
from mmprompt_jax.prediction import export_format, reserved_paths
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.folder import RunFolder

# Only an export in progress leaves such files: its lock, a draft, or a program.
_SIGN_OF_EXPORTING = re.compile(
    rf"{re.escape(lock.LOCK)}|\.[0-9a-f]+{re.escape(atomic.DRAFT_SUFFIX)}"
    r"|(forward|tower|reuse)-\d+-\d+\.jaxexport"
)
# An export has these too, but so may the folder of any model.
_COMMON_NAMES = (
    export_format.WEIGHTS,
    export_format.ARCHITECTURE,
    export_format.STATISTICS,
    export_format.CARD,
    export_format.REQUIREMENTS,
    *(
        graph + suffix
        for graph in (export_format.GRAPH, export_format.REUSE_GRAPH)
        for suffix in ("", export_format.DATA_SUFFIX)
    ),
)
_NUMBERED_NAME = re.compile(r"tokenizer(-\d+)?\.json|LICENSE-\d+\.txt")


@dataclasses.dataclass
class Draft:
    """Is an export in the making. It counts as one only once `finish` has written its manifest."""

    folder: RunFolder
    entries: dict[str, Any]  # Those of the manifest, but for the checksums.
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)

    def write(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Writes each file, given its name and its content."""
        for name, content in files:
            self.checksums[name] = zlib.crc32(content)
            self.folder.write_bytes(name, content)

    def open(self) -> export_format.Export:
        """Opens what has been written so far, as its user will."""
        return export_format.Export(self.folder, self._manifest())

    def finish(self) -> None:
        """Writes the manifest."""
        self.folder.write_bytes(export_format.MANIFEST, self._manifest())

    def _manifest(self) -> bytes:
        return json.dumps(self.entries | {"crc32": self.checksums}, indent=1).encode()


def check(folder: RunFolder) -> None:
    """Raises a `UserError` unless the folder is absent, empty, or a killed export's leftovers."""
    reserved_paths.check_outside_runs(folder.path)
    names = folder.names_in()
    is_leftover = any(map(_SIGN_OF_EXPORTING.fullmatch, names)) and all(map(_is_ours, names))
    if folder.path.is_file() or (names and not is_leftover):
        raise UserError(f"{folder.path} exists, and an export replaces nothing. Name a new folder.")


@contextlib.contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    """Locks the folder and clears it of leftovers. If the block raises, its files are removed."""
    check(folder)
    is_new_folder = not folder.path.exists()
    with lock.hold(folder):
        check(folder)  # Again, now that no other export can write.
        try:
            _remove_unfinished(folder)
            yield
        except BaseException:
            with contextlib.suppress(OSError):  # It would hide the error that stopped the export.
                _remove_unfinished(folder)
                (folder.path / lock.LOCK).unlink(missing_ok=True)
                if is_new_folder:
                    folder.path.rmdir()
            raise
    (folder.path / lock.LOCK).unlink(missing_ok=True)


def _is_ours(name: str) -> bool:
    """Returns whether an unfinished export may have left a file of this name."""
    patterns = _SIGN_OF_EXPORTING, _NUMBERED_NAME
    return name in _COMMON_NAMES or any(pattern.fullmatch(name) for pattern in patterns)


def _remove_unfinished(folder: RunFolder) -> None:
    """Deletes the files of an unfinished export, but for the lock."""
    for name in folder.names_in():
        if _is_ours(name) and name != lock.LOCK:
            (folder.path / name).unlink(missing_ok=True)
