"""Opens sound and video files with PyAV, which is allowed to read nothing but the file itself."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import types
from collections.abc import Iterator, Mapping
from typing import IO, Any, Literal

from etils import epath, epy

from data_pipelines.errors import UserError

with epy.lazy_imports():  # An export without sound or video does without the package.
    import av

MediaSource = str | os.PathLike[str] | bytes

MAX_PIXELS = 36_000_000  # Of one frame; 8K has 33 to 35 million.
# These formats hold no media, only the names of other files and addresses.
_LISTS = {"concat", "dash", "hls", "imf", "lavfi", "rtp", "rtsp", "sap", "sdp", "vobsub"}
_UNSTATED_SIZE = 0x7F000000  # A program that writes to a pipe states this or more.
_MP3_HEADER = re.compile(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")
_CUT_SHORT = "is cut short"


class Refused(Exception):
    """Its text follows the name of the file."""


class Track:
    """The sound or the pictures of a file: the track marked as default, or else the first."""

    def __init__(
        self, file: IO[bytes], container: av.container.InputContainer, stream: Any
    ) -> None:
        self._file, self._container, self.stream = file, container, stream
        self.decoder = stream.codec_context
        if self.decoder is None:
            raise Refused("is in a codec that PyAV cannot decode")
        self.decoder.thread_count = 1  # Rows are decoded side by side.
        # Video decoders mark damaged frames, and "explode" would fail sound ones after a skip.
        checks = "crccheck+explode" if stream.type == "audio" else "crccheck"
        self.decoder.options = {"err_detect": checks, "max_pixels": str(MAX_PIXELS)}

    def packets(self) -> Iterator[Any]:
        """Yields them undecoded. After the last, it refuses a file that should have gone on."""
        end, step, is_empty = 0.0, 0.0, True
        last: dict[int, float] = {}
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pts is not None:
                time = float(packet.pts * packet.time_base)
                end = max(end, time + float((packet.duration or 0) * packet.time_base))
                if not packet.duration:  # Then the last one may last as long as any before it.
                    step = max(step, time - last.get(packet.stream_index, time))
                last[packet.stream_index] = time
            if packet.stream_index == self.stream.index:
                is_empty = False
                yield packet
        self.check_length(end + step, {"matroska,webm": 0.1})
        if is_empty and self.stream.frames:
            raise Refused(f"{_CUT_SHORT}, or refers to other files, which are not read")
        size = self._file.seek(0, os.SEEK_END)
        if any(x.pos + x.size > size for x in self.stream.index_entries[-1:]):
            raise Refused(_CUT_SHORT)

    def check_length(self, seconds: float, slack: Mapping[str, float]) -> None:
        """`slack` names the formats to check: for many, FFmpeg's duration is a guess."""
        stated = (self._container.duration or 0) / av.time_base
        if seconds + slack.get(self._container.format.name, math.inf) < stated:
            raise Refused(f"is damaged or cut short: it has {seconds:.2f} s of {stated:.2f}")


@contextlib.contextmanager
def track(source: MediaSource, kind: Literal["audio", "video"]) -> Iterator[Track | None]:
    """Gives None for a file with only the other kind. Any failure within becomes a `UserError`."""
    if not isinstance(source, str | bytes | os.PathLike):
        raise UserError(f"the {kind} must be a file's path or bytes, not {type(source).__name__}")
    name = f"the {kind}" if isinstance(source, bytes) else f"the {kind} {source!s}"
    try:
        with _opened(source) as file, _container(file) as container:
            streams = [*container.streams.audio, *container.streams.video]
            if not streams:
                raise Refused("is damaged, or holds neither sound nor video")
            covers = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
            own = [x for x in streams if x.type == kind and not x.disposition & covers]
            own.sort(key=lambda x: not x.disposition & av.stream.Disposition.default)
            yield Track(file, container, own[0]) if own else None
        return
    except Refused as error:
        cause = str(error)
    except av.FFmpegError:
        cause = "is damaged, and cannot be decoded"
    except FileNotFoundError:
        cause = "does not exist"
    except (OSError, ValueError) as error:
        cause = f"cannot be read ({getattr(error, 'strerror', None) or error})"
    raise UserError(f"{name} {cause}")


def _opened(source: MediaSource) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if os.path.exists(source) and not os.path.isfile(source):  # A pipe would be waited for.
        raise Refused("is not a file")
    return epath.Path(source).open("rb")


def _options() -> dict[str, str]:
    return {
        "format_whitelist": ",".join(sorted(av.formats_available - _LISTS)),
        "protocol_whitelist": "none",  # Stops the references that any other format may hold.
        "max_pixels": str(MAX_PIXELS),  # Opening a file already decodes a little of it.
    }


def _container(file: IO[bytes]) -> av.container.InputContainer:
    size = file.seek(0, os.SEEK_END)
    if not size:
        raise Refused("is empty")
    if _lacks_its_end(file, size):
        raise Refused(_CUT_SHORT)
    file.seek(0)

    def seek(offset: int, whence: int) -> int:
        """FFmpeg tries places before the start, and expects a status, not an exception."""
        place = offset + (0, file.tell(), size)[whence]
        return file.seek(min(place, size)) if place >= 0 else -1

    # Without a name, only the content decides the format: a path and its bytes are read alike.
    nameless: Any = types.SimpleNamespace(read=file.read, seek=seek, tell=file.tell)
    try:
        return av.open(nameless, "r", options=_options(), metadata_errors="replace")
    except av.FFmpegError:
        raise Refused("is damaged, or is no sound or video file (playlists are not read)") from None


def _lacks_its_end(file: IO[bytes], size: int) -> bool:
    """FFmpeg takes what is left of a WAV, AVI, AIFF, Ogg or MP3 file for the whole of it."""
    file.seek(0)
    head = file.read(10)
    if head[:4] in (b"RIFF", b"FORM"):
        stated = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        return size < stated < _UNSTATED_SIZE  # Some programs count these 8 bytes, and some do not.
    if head[:4] == b"OggS":
        file.seek(max(size - 2**16, 0))
        page = file.read().rpartition(b"OggS\0")[2]
        return len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
    tags = 10 + sum(x << 7 * n for n, x in enumerate(head[:5:-1])) if head[:3] == b"ID3" else 0
    file.seek(tags)
    header = _MP3_HEADER.match(file.read(64))
    return header is not None and size < int.from_bytes(header[1], "big")
