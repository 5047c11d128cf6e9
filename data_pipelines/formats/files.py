"""Reading users' files, on a disk or in a bucket."""

import contextlib
import hashlib
import io
import json
import logging
import os
from collections.abc import Iterator
from typing import Any, TextIO

import charset_normalizer
import fsspec
from etils import epath

from data_pipelines.errors import UserError

Location = str | os.PathLike[str]

_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SET_ENCODING = "Save it as UTF-8, or name its encoding in data.encoding."


def is_local(path: Location) -> bool:
    return "://" not in os.fspath(path)


def resolve(path: Location) -> epath.Path:
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else path)


def encoding_of(path: epath.Path) -> str:
    match = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_USUAL_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_SET_ENCODING}")
    if match.encoding == "cp1252":  # The one choice that the bytes cannot prove.
        logging.getLogger(__name__).info("Reading %s as Windows-1252 (data.encoding).", path)
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str = "") -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(path.open("rb"), encoding or encoding_of(path)) as text:
            yield text
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding} text. {_SET_ENCODING}") from error


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    """Turns a failure to read the file into a message for the user."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_json_object(path: epath.Path) -> dict[str, Any]:
    try:
        with reading(path):
            content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object, in braces.")
    return content


def digest(path: Location) -> bytes | None:
    """Returns a hash of the content, or None if the file cannot be read."""
    if is_local(path) and not os.path.isfile(path):
        return None
    try:
        with epath.Path(path).open("rb") as file:
            content = hashlib.sha256()
            while block := file.read(2**20):
                content.update(block)
            return content.digest()
    except OSError:
        return None


def stamp(path: Location) -> str:
    """Returns something that changes whenever the file does, without reading the file."""
    try:
        if is_local(path):
            # The change time catches a replacement that keeps the size and modification time.
            status = os.stat(path)
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        info = _file_system(path).info(os.fspath(path))
        return " ".join(str(info.get(key)) for key in ("size", "mtime", "generation", "created"))
    except (OSError, ValueError):
        return "absent"


def read_range(path: Location, start: int, length: int) -> bytes:
    if not is_local(path):
        # One request for these bytes alone; an opened file would fetch megabytes ahead.
        return _file_system(path).cat_file(os.fspath(path), start, start + length)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def _file_system(path: Location) -> fsspec.AbstractFileSystem:
    protocol = os.fspath(path).partition("://")[0]
    return fsspec.filesystem("gcs" if protocol == "gs" else protocol)  # As epath names it.
