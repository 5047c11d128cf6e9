"""Makes sound and video files."""

import io
from fractions import Fraction

import av
import numpy as np


def chord(seconds, rate):
    time = np.arange(round(seconds * rate)) / rate
    return sum(0.2 * np.sin(2 * np.pi * hertz * time) for hertz in (220, 1370, 3100))


def numbered(count, height=32, width=48):
    """Frame n is grey, of level 4n."""
    return [np.full((height, width, 3), 4 * n % 256, np.uint8) for n in range(count)]


def numbers_of(frames):
    return np.rint(frames.mean((1, 2, 3)) / 4).astype(int).tolist()


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def write(container, *tracks, piped=False, **options):
    """A track is a function of the output, which adds a stream and returns its packets."""
    file = Pipe() if piped else io.BytesIO()
    with av.open(file, "w", container, container_options=options) as output:
        packets = [track(output) for track in tracks]
        for each in packets:
            output.mux(list(each))
    return file.getvalue()


def sound(samples, rate=16_000, codec="pcm_s16le", layout="mono", default=False):
    """Takes [samples] for all channels alike, or [samples, channels]."""

    def add(output):
        stream = output.add_stream(codec, rate=rate, layout=layout)
        if default:
            stream.disposition = av.stream.Disposition.default
        shape = len(samples), stream.layout.nb_channels
        values = np.broadcast_to(np.reshape(samples, (len(samples), -1)), shape)
        frame = av.AudioFrame.from_ndarray(values.astype("f").reshape(1, -1), "flt", layout)
        frame.rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        return (packet for x in (frame, None) for packet in stream.encode(x))

    return add


def pictures(frames, codec="libx264", rate=10, ticks=None, pixels="yuv420p", edit=None, **options):
    def add(output):
        stream = output.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixels
        stream.codec_context.thread_count = 1
        if edit:
            edit(stream)

        def packets():
            for tick, values in zip(ticks or range(len(frames)), frames, strict=True):
                frame = av.VideoFrame.from_ndarray(
                    values, "rgba" if values.shape[2] == 4 else "rgb24"
                )
                frame.pts, frame.time_base = tick, 1 / Fraction(rate)
                yield from stream.encode(frame)
            yield from stream.encode()

        return packets()

    return add
