import http.server
import os
import threading

import av
import numpy as np
import pytest

from data_pipelines.errors import UserError
from data_pipelines.formats import media
from data_pipelines.modalities import audio, images, video
from tests.media import numbered, pictures, sound, write

SQUARE = images.ImageRule("square", 16, 8)
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000)
SPECKLES = list(np.random.default_rng(0).integers(0, 256, (30, 32, 48, 3), np.uint8))


def frames_of(content, count=4, rule=SQUARE):
    return video.decode(content, rule, count)


def test_limits_on_length_and_pixels():
    assert len(audio.decode(write("wav", sound(np.zeros(60_000), 100)))) == 600 * 16_000
    with pytest.raises(UserError, match="the audio is longer than the limit of 10 minutes"):
        audio.decode(write("wav", sound(np.zeros(60_100), 100)))
    with pytest.raises(UserError, match="the video is longer than the limit of 2 hours"):
        frames_of(write("matroska", pictures(numbered(2), rate=1, ticks=[0, 7300])))

    small = write("avi", pictures(numbered(1), "rawvideo"))
    huge = small.replace(np.int32([48, 32]).tobytes(), np.int32([8000, 6000]).tobytes())
    with pytest.raises(UserError, match="limit of 36 megapixels"):
        frames_of(huge)


@pytest.mark.parametrize("value", [np.nan, 30_000])
def test_impossible_samples_are_refused(value):
    with pytest.raises(UserError, match="NaN, or far outside"):
        audio.decode(write("wav", sound(np.full(99, value), codec="pcm_f32le")))


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("aiff", "pcm_s16be", {}),
        ("flac", "flac", {}),
        ("mp3", "libmp3lame", {}),
        ("ogg", "libopus", {}),
        ("webm", "libopus", {}),
        ("mp4", "aac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("matroska", "libx264", {}),
        ("avi", "mpeg4", {}),
    ],
)
def test_a_file_that_is_cut_short_is_refused(container, codec, options):
    is_video = av.Codec(codec, "w").type == "video"
    track = pictures(SPECKLES, codec) if is_video else sound(NOISE, codec=codec)
    content, decode = write(container, track, **options), frames_of if is_video else audio.decode
    assert decode(content) is not None
    for share in 0.002, 0.3, 0.6, 0.85:
        with pytest.raises(UserError, match=r"cut short|damaged"):
            decode(content[: int(share * len(content))])


def test_an_mp4_with_its_index_in_front_is_refused_wherever_it_is_cut(tmp_path):
    path = tmp_path / "clip.mp4"
    with av.open(str(path), "w", container_options={"movflags": "faststart"}) as output:
        output.mux(list(pictures(SPECKLES[:5])(output)))
    with av.open(str(path)) as clip:
        ends = [x.pos for x in clip.demux() if x.size]
    for end in ends + [x + 9 for x in ends]:
        with pytest.raises(UserError, match="cut short"):
            frames_of(path.read_bytes()[:end])


def test_damage_within_a_file_is_refused():
    for decode, content in [
        (audio.decode, write("flac", sound(NOISE, codec="flac"))),
        (audio.decode, write("ogg", sound(NOISE, codec="libopus"))),
        (audio.decode, write("mp3", sound(NOISE, codec="libmp3lame"))),
        (lambda x: frames_of(x, 30), write("avi", pictures(SPECKLES, "mpeg4"))),
        (lambda x: frames_of(x, 30), write("mp4", pictures(SPECKLES))),
    ]:
        middle = len(content) // 2
        with pytest.raises(UserError, match="damaged"):
            decode(content[:middle] + bytes(900) + content[middle + 900 :])


def test_any_changed_bytes_give_a_result_or_a_short_error():
    random = np.random.default_rng(0)
    for container in "mp4", "matroska", "avi":
        whole = write(container, pictures(SPECKLES[:4]), sound(NOISE[:4000], codec="aac"))
        for _ in range(25):
            content = np.frombuffer(whole, np.uint8).copy()
            content[random.integers(-1500, 1500, 8)] = random.integers(0, 256, 8)
            for decode in audio.decode, frames_of:
                try:
                    result = decode(content.tobytes())
                except UserError as error:
                    assert len(str(error)) < 120
                else:
                    assert result is None or (result.size and np.isfinite(result).all())


def test_what_is_no_media_file_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<html>Not found</html>")
    (tmp_path / "words").write_text("WEBVTT\n\n00:01.000 --> 00:02.000\nHello\n")
    causes = {
        "absent": "does not exist",
        "pipe": "is not a file",
        "empty": "is empty",
        "page": "is damaged, or is no sound or video file",
        "words": "is damaged, or holds neither sound nor video",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"the audio .*{name} {cause}"):
            audio.decode(tmp_path / name)


@pytest.fixture(scope="module")
def server():
    content, requests = write("mpegts", sound(NOISE, codec="aac")), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}/other.ts", content, requests
        running.shutdown()


@pytest.mark.parametrize("without", [None, "format_whitelist", "protocol_whitelist"])
def test_a_file_cannot_name_other_files_or_addresses(without, server, tmp_path, monkeypatch):
    address, content, requests = server
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {k: x for k, x in media._options().items() if k != without}
    monkeypatch.setattr(media, "_options", lambda: options)
    (tmp_path / "other.ts").write_bytes(content)
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
    lists = {
        "web.m3u8": playlist.format(address),
        "disk.m3u8": playlist.format(tmp_path / "other.ts"),
        "joined.mp4": "ffconcat version 1.0\nfile other.ts\n",
    }
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
        with av.open(name, options={"protocol_whitelist": "file,http,tcp"}) as unguarded:
            assert next(unguarded.decode(audio=0)).samples
        assert bool(requests) == (name == "web.m3u8")
        requests.clear()
        for source in name, text.encode():
            for decode in audio.decode, frames_of:
                with pytest.raises(UserError, match="playlists are not read"):
                    decode(source)
        assert not requests


def test_a_movie_that_points_to_another_file_does_not_get_it(tmp_path, monkeypatch):
    def box(name, content):
        return (8 + len(content)).to_bytes(4) + name + content

    monkeypatch.chdir(tmp_path)
    whole = write("mov", sound(NOISE))
    (tmp_path / "other.mov").write_bytes(whole)
    # QuickTime's alias record: a name, the levels up and down to it, and a path.
    alias = bytes(14) + b"\0" + bytes(39) + b"\x09other.mov".ljust(80, b"\0") + b"\0\1\0\1"
    alias += bytes(16) + b"\0\2\0\x0cdd:other.mov" + b"\xff\xff\0\0"
    start = whole.index(b"dref") + 12
    entry = box(b"alis", alias)
    movie = bytearray(whole[:start] + entry + whole[start + 12 :])
    for name in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        at = movie.rindex(name, 0, start) - 4
        movie[at : at + 4] = (int.from_bytes(movie[at : at + 4]) + len(entry) - 12).to_bytes(4)
    data = movie.index(b"mdat") + 4
    movie[data : data + 2 * len(NOISE)] = bytes(2 * len(NOISE))
    (tmp_path / "pointer.mov").write_bytes(movie)
    with av.open("./pointer.mov", options={"enable_drefs": "1"}) as unguarded:
        assert next(unguarded.decode(audio=0)).to_ndarray().any()
    with pytest.raises(UserError, match="refers to other files"):
        audio.decode("./pointer.mov")
