"""Reading users' files, on a disk or in a bucket."""

import bz2
import codecs
import contextlib
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, TextIO

import chardet
import fsspec
from etils import epath

from data_pipelines.errors import UserError

Location = str | os.PathLike[str]

_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_FEW_ACCENTS = 3  # Different ones.
_SET_ENCODING = "Mend it, or name the right encoding in data.encoding."


def is_local(path: Location) -> bool:
    return "://" not in os.fspath(path)


def resolve(path: Location) -> epath.Path:
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else path)


def unpacked(path: epath.Path) -> epath.Path:
    """Returns train.csv for train.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path


def visible(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder in order, without the ~$ and ._ files that Excel and macOS leave behind."""
    with reading(folder):
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if not path.name.startswith((".", "~", "__MACOSX"))]


@contextlib.contextmanager
def _open_unpacked(path: epath.Path) -> Iterator[IO[bytes]]:
    unpack = _UNPACKERS.get(path.suffix.lower(), contextlib.nullcontext)
    with reading(path), path.open("rb") as packed, unpack(packed) as file:
        yield file


def encoding_of(path: epath.Path) -> str:
    with _open_unpacked(path) as file:
        content = file.read()
    era = chardet.EncodingEra.MODERN_WEB  # The older ones often win on a short file.
    found = chardet.detect(content, encoding_era=era, max_bytes=len(content) + 1)
    encoding = found["encoding"] or "utf-8"
    # A few lone accents say too little for a guess, and Western ones are the commonest.
    accents = set(content.translate(None, bytes(range(128))))
    is_unsure = 0 < len(accents) <= _FEW_ACCENTS and not re.search(b"[\x80-\xff]{2}", content)
    return "Windows-1252" if is_unsure and not encoding.lower().startswith("utf") else encoding


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str = "", errors: str = "strict") -> Iterator[TextIO]:
    encoding = encoding or encoding_of(path)
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with _open_unpacked(path) as file, io.TextIOWrapper(file, codec, errors) as text:
            yield text
    except UnicodeError:
        raise UserError(f"{path} is not valid {encoding} text. {_SET_ENCODING}") from None


def require_decoded(text: str, where: str, encoding: str) -> None:
    """Text opened with "surrogateescape" fails here, where its row is known."""
    if not text.isascii() and _ESCAPED_BYTE.search(text):
        raise UserError(f"{where} is not valid {encoding} text. {_SET_ENCODING}")


@contextlib.contextmanager
def reading(path: Location) -> Iterator[None]:
    """Turns a failure to read the file into a message for the user."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}.") from None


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
