"""Finds, opens and hashes users' files, on a disk or in a bucket."""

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

import fsspec
from etils import epath

from data_pipelines.errors import UserError

Location = str | os.PathLike[str]

_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_SAMPLE_BYTES = 2**18  # The most that an encoding is detected from.
_ESCAPE = b"\x1b"  # ISO-2022 uses only ASCII bytes, and switches alphabets with this one.
_FROM_FIRST_ODD_BYTE = re.compile(b"[\x1b\x80-\xff].*\n?")  # To the end of its line.
_FEW_ACCENTS = 3  # Counts different bytes.
_SET_ENCODING = "Mend it, or name the right encoding in data.encoding."


def is_local(path: Location) -> bool:
    """Returns whether a path is on a disk, and not a URL such as gs://bucket/file."""
    return "://" not in os.fspath(path)


def resolve(path: Location) -> epath.Path:
    """Returns a local path as an absolute one with ~ expanded, and a URL as it is."""
    return epath.Path(os.path.abspath(os.path.expanduser(path)) if is_local(path) else path)


def unpacked(path: epath.Path) -> epath.Path:
    """Returns a path without its compression suffix: train.csv for train.csv.gz."""
    return path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path


def visible(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder in order, without the ~$ and ._ files that Excel and macOS leave behind."""
    with reading(folder):
        paths = sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []
    return [path for path in paths if not path.name.startswith((".", "~", "__MACOSX"))]


@contextlib.contextmanager
def _open_unpacked(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a file for reading bytes, and decompresses it if its suffix says so."""
    unpack = _UNPACKERS.get(path.suffix.lower(), contextlib.nullcontext)
    with reading(path), path.open("rb") as packed, unpack(packed) as file:
        yield file


def encoding_of(path: epath.Path) -> str:
    """Returns the name of a text file's encoding, as detected from a bounded sample of it."""
    import chardet  # Only tables of text need it.

    sample = _encoding_sample(path)
    era = chardet.EncodingEra.MODERN_WEB  # The older ones often win on a short file.
    encoding = chardet.detect(sample, encoding_era=era, max_bytes=_SAMPLE_BYTES)["encoding"]
    if not encoding or (encoding == "ascii" and len(sample) > _SAMPLE_BYTES):
        encoding = "utf-8"
    # A few lone accents say too little for a guess, and Western ones are the commonest.
    accents = set(sample.translate(None, bytes(range(128))))
    is_unsure = 0 < len(accents) <= _FEW_ACCENTS and not re.search(b"[\x80-\xff]{2}", sample)
    return "Windows-1252" if is_unsure and not encoding.lower().startswith("utf") else encoding


def _encoding_sample(path: epath.Path) -> bytes:
    """Returns a short file whole, and of a long one the first passages that are not plain ASCII.

    ASCII says nothing about the encoding, and a table's first accent may be in its last row. So
    such stretches are passed over block by block, and reading stops once the sample is full.
    """
    with _open_unpacked(path) as file:
        block = file.read(_SAMPLE_BYTES + 1)
        is_utf_16 = b"\0" in block  # Or UTF-32. Both show from the start.
        if len(block) <= _SAMPLE_BYTES or is_utf_16:
            return block
        sample = b""
        while block and len(sample) <= _SAMPLE_BYTES:
            block += file.readline(_SAMPLE_BYTES)  # So that it does not end within a character.
            if not block.isascii() or _ESCAPE in block:
                sample += b"".join(_FROM_FIRST_ODD_BYTE.findall(block))
            block = file.read(_SAMPLE_BYTES)
        return sample


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str = "", errors: str = "strict") -> Iterator[TextIO]:
    """Opens a file, which may be compressed, as text without any byte order mark.

    Args:
        path: The file.
        encoding: The file's encoding, or nothing to have it detected.
        errors: What to do with bytes that the encoding lacks, as for `open`.
    """
    encoding = encoding or encoding_of(path)
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with _open_unpacked(path) as file, io.TextIOWrapper(file, codec, errors) as text:
            yield text
    except UnicodeError:
        raise UserError(f"{path} is not valid {encoding} text. {_SET_ENCODING}") from None


def require_decoded(text: str, where: str, encoding: str) -> None:
    """Raises a `UserError` at `where` if the text has bytes that could not be decoded.

    It is for text read with "surrogateescape", which puts off the failure until the row is known.
    """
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
    """Returns the JSON object in a file, and raises a `UserError` for anything else."""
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
    """Returns `length` bytes of a file, from the offset `start`."""
    if not is_local(path):
        # One request for these bytes alone; an opened file would fetch megabytes ahead.
        return _file_system(path).cat_file(os.fspath(path), start, start + length)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def _file_system(path: Location) -> fsspec.AbstractFileSystem:
    """Returns the fsspec file system that serves a URL."""
    protocol = os.fspath(path).partition("://")[0]
    return fsspec.filesystem("gcs" if protocol == "gs" else protocol)  # As epath names it.
