"""The server's budget of memory. Only the slow test measures anything."""

import base64
import copy
import functools
import io
import json
import os
import pathlib
import subprocess
import threading
import time
import zlib
from concurrent import futures

import numpy as np
import pytest
from PIL import Image

from data_pipelines.formats import allowance
from data_pipelines.modalities import audio, images, video
from data_pipelines.modalities.preprocess import EncodedRow
from mmprompt_jax.prediction import batcher, memory_budget, protocol, server
from tests import media, tiny
from tests.serving import using
from tests.serving.using import ask, wait_until

MB = 10**6


def png(width, height, has_pixels=True):
    """Returns a black RGBA image in base64, without ever holding its pixels."""

    def chunk(name, content):
        return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)

    compressor = zlib.compressobj()
    lines = [compressor.compress(bytes(1 + 4 * width)) for _ in range(height * has_pixels)]
    header = chunk(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + b"\x08\x06\0\0\0")
    pixels = chunk(b"IDAT", b"".join(lines) + compressor.flush())
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()


TINY = {"image": png(8, 8)}
LARGE = {"image": png(1000, 1000)}  # Decoding it is given 12 MB.


class Decoders:
    """Notes each image whose pixels are decoded, and holds up the large ones at its `gate`."""

    def __init__(self, monkeypatch):
        self.gate, self.widths = threading.Event(), []
        load = images._load_pixels

        def gated(image):
            self.widths.append(image.width)
            assert image.width < 1000 or self.gate.wait(60)
            load(image)

        monkeypatch.setattr(images, "_load_pixels", gated)


@pytest.fixture
def decoders(monkeypatch):
    return Decoders(monkeypatch)


@pytest.fixture
def cold(model):
    return using.cold(model)


@pytest.fixture
def budget(monkeypatch):
    """The server's budget, which has the memory to decode one `LARGE` image at a time."""
    small = memory_budget.MemoryBudget(30 * MB)
    monkeypatch.setattr(server, "MemoryBudget", lambda _: small)
    return small


def is_unused(budget):
    return not any(x.used or x.waiting for x in (budget.bodies, budget.contents, budget.decoding))


@pytest.mark.parametrize("side", [8001, 14_200, 30_000])
@pytest.mark.parametrize("before", [0, 2])
def test_an_image_over_the_limit_is_refused_before_any_is_decoded(cold, decoders, side, before):
    with using.serving(cold) as port:
        rows = [*[TINY] * before, {"image": png(side, side, has_pixels=False)}]
        status, reply = ask(port, body={"rows": rows})
    assert (status, reply["row"], decoders.widths) == (413, before, [])
    assert "limit of 64 megapixels" in reply["detail"]


def test_what_could_never_fit_is_refused(cold, decoders, budget):
    with using.serving(cold, body_bytes=3 * MB) as port:
        status, reply = ask(port, body={"rows": [{"image": png(1, 9000)}]})
        assert (status, decoders.widths) == (413, []) and "allows a row 16 MB" in reply["detail"]
        status, reply = ask(port, body=b'{"rows": [' + b"[]," * 600_000 + b"[]]}")
        assert status == 413 and "limit of 1,000,000 values" in reply["detail"]
    assert is_unused(budget)


def test_large_requests_take_turns_and_a_small_one_passes_them(cold, decoders, budget):
    with using.serving(cold) as port, futures.ThreadPoolExecutor(6) as clients:
        replies = [clients.submit(ask, port, body={"rows": [LARGE]}) for _ in range(6)]
        wait_until(lambda: len(budget.decoding.waiting) == 5 and decoders.widths)
        assert ask(port, body={"rows": [{"image": png(300, 300)}]})[0] == 200
        assert decoders.widths == [1000, 300]
        decoders.gate.set()
        answers = [reply.result()[1]["predictions"][0] for reply in replies]
    expected = cold.predict(images=base64.b64decode(LARGE["image"]))
    for answer in answers:
        using.assert_right(answer, "missing_text", expected.probabilities[0])
    assert is_unused(budget)


def test_a_large_body_waits_for_memory_and_is_not_blamed_for_it(cold, budget):
    body = json.dumps({"rows": [TINY]}).ljust(2 * MB)
    budget.bodies.acquire(budget.bodies.largest_claim, threading.Event())
    with using.serving(cold, body_seconds=1) as port, futures.ThreadPoolExecutor(1) as client:
        reply = client.submit(ask, port, body=body)
        wait_until(lambda: budget.bodies.waiting)
        assert ask(port, body={"rows": [TINY]})[0] == 200
        time.sleep(1.1)
        budget.bodies.release(budget.bodies.largest_claim)
        assert reply.result()[0] == 200
    assert is_unused(budget)


def test_work_is_dropped_when_its_client_leaves(cold, decoders, budget, monkeypatch):
    left, abandon = [], memory_budget.RequestMemory.abandon
    monkeypatch.setattr(memory_budget.RequestMemory, "abandon", lambda x: left.append(abandon(x)))
    with using.serving(cold) as port:
        with using.connect(port) as decoding, using.connect(port) as waiting:
            decoding.request("POST", "/predict", json.dumps({"rows": [LARGE] * 3}))
            wait_until(lambda: decoders.widths)
            waiting.request("POST", "/predict", json.dumps({"rows": [LARGE]}))
            wait_until(lambda: budget.decoding.waiting)
        wait_until(lambda: len(left) == 2 and not budget.decoding.waiting)
        assert budget.decoding.used  # The first image is still in memory.
        decoders.gate.set()
    assert decoders.widths == [1000] and is_unused(budget)


def test_a_long_forward_pass_holds_up_no_small_request_and_none_is_run_for_nobody(
    cold, monkeypatch
):
    gate, sizes, predict = threading.Event(), [], cold.predict_rows
    queued, answer = [], batcher.Batcher.answer
    monkeypatch.setattr(batcher.Batcher, "answer", lambda *x: queued.append(x[2]) or answer(*x))

    def predict_rows(rows, coverage):
        rows = list(rows)
        sizes.append(len(rows))
        assert len(rows) == 1 or gate.wait(60)
        return predict(rows, coverage)

    cold.predict_rows = predict_rows
    with using.serving(cold) as port, futures.ThreadPoolExecutor(1) as client:
        large = client.submit(ask, port, body={"rows": [TINY] * 5})
        wait_until(lambda: sizes)
        with using.connect(port) as leaving:
            leaving.request("POST", "/predict", json.dumps({"rows": [TINY] * 6}))
            wait_until(lambda: len(queued) == 2)
        wait_until(queued[1].is_set)
        assert ask(port, body={"rows": [TINY]})[0] == 200
        gate.set()
        assert large.result()[0] == 200
    assert sizes == [5, 1]


def test_a_row_to_explain_counts_once_for_each_subset_of_its_inputs(model):
    def chunks(rows, **options):
        """Returns each chunk's size, whether it is small, and the memory held for its last row."""
        memory = memory_budget.RequestMemory(memory_budget.MemoryBudget(2000 * MB), 64 * MB)
        body = bytearray(json.dumps({"rows": rows, **options}).encode())
        reader = protocol.RequestReader(large_examples, protocol.Limits())
        return [
            (len(x.rows), x.is_small, memory.decoding.size) for x in reader.chunks(body, memory)
        ]

    large_examples = copy.copy(model)
    example = {"text": np.zeros(0, np.int32), "image": np.zeros(MB // 2, np.uint8)}
    large_examples.encode_cells = lambda *_, **__: EncodedRow(example)
    row = {"text": "rain"}
    assert chunks([row] * 2) == [(2, True, 0)]
    assert chunks([row], explain=True) == [(1, True, 3 * MB // 2)]
    assert chunks([row] * 2, explain=True) == [(2, False, 3 * MB // 2)]
    assert [size for size, _, _ in chunks([row] * 20)] == [16, 4]
    assert [size for size, _, _ in chunks([row] * 20, explain=True)] == [6, 6, 6, 2]
    example["image"] = np.zeros(3 * MB, np.uint8)
    assert chunks([row] * 3, explain=True) == [(2, False, 9 * MB), (1, False, 9 * MB)]


def test_a_long_file_and_a_long_text_are_read_as_predict_reads_them(cold):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype="u1")).save(
        file, "PNG"
    )
    image = base64.encodebytes(file.getvalue()).decode()  # In lines.
    texts = "rain farm " * 10_000, "rain" + " " * 10_000 + "farm rain " * 10_000
    with using.serving(cold) as port:
        _, reply = ask(port, body={"rows": [{"image": image, "text": text} for text in texts]})
    expected = cold.predict(file.getvalue(), "rain farm " * 20)
    for answer in reply["predictions"]:
        using.assert_right(answer, "complete", expected.probabilities[0])
        assert answer["notes"] == expected.notes[0] != ""


def test_claims_never_exceed_the_pool_and_all_are_granted():
    pool, never = memory_budget.Pool(100 * MB), threading.Event()

    def work(seed):
        claim, seen = memory_budget.Claim(pool, never), []
        for size in np.random.default_rng(seed).integers(120 * MB, size=(20, 2)).tolist():
            for step in sorted(size):
                claim.grow_to(step)
                seen.append(pool.used)
                time.sleep(0)
            claim.shrink_to(0)
        return max(seen)

    with futures.ThreadPoolExecutor(8) as threads:
        assert 80 * MB <= max(threads.map(work, range(8), timeout=60)) <= 100 * MB
    assert (pool.used, pool.waiting) == (0, {})


def test_sound_and_video_draw_on_the_budget_and_can_be_stopped():
    def claimed(decode, pixels=64 * MB, is_abandoned=False):
        memory = memory_budget.RequestMemory(memory_budget.MemoryBudget(2000 * MB), pixels)
        if is_abandoned:
            memory.abandon()
        with allowance.applying(memory):
            decode()
        return memory.decoding.size

    long_sound = media.write("wav", media.sound(np.zeros(4000), 100))
    hear = functools.partial(audio.decode, long_sound)
    clip = media.write("avi", media.pictures(media.numbered(1, 720, 1280), "mpeg4"))
    see = functools.partial(video.decode, clip, images.ImageRule("square", 16, 8), 1)
    assert claimed(hear) > 3 * 4 * 16_000 * 600
    assert claimed(see) > 16 * 1.5 * 720 * 1280
    with pytest.raises(Exception, match=r"limit of 0\.5 megapixels"):
        claimed(see, pixels=3_500_000)
    for decode in hear, see:
        with pytest.raises(memory_budget.Abandoned):
            claimed(decode, is_abandoned=True)


def largest_bodies():
    """Yields bodies of 32 MB that are at the default limits in different ways, with the status."""

    def body(rows):
        return json.dumps({"rows": rows}, separators=(",", ":")).encode().ljust(32 * MB)

    file = io.BytesIO()
    Image.new("CMYK", (8000, 8000)).save(file, "JPEG", progressive=True)
    largest = png(8000, 8000)
    padded = base64.b64encode(base64.b64decode(largest).ljust(11_990_000)).decode()
    yield "64-megapixel PNGs", body([{"image": padded}] * 2), 200
    yield "progressive JPEGs", body([{"image": base64.b64encode(file.getvalue()).decode()}]), 200
    yield "damaged PNGs", body([{"image": largest[:-400]}]), 422
    yield "long texts", body([{"text": "a" + " " * 409_998 + "!" * 590_000 + "\N{CAT FACE}"}]), 200
    yield "many values", body([{"text": [[]] * 1_999_000}]), 422
    yield "many rows", body([{"image": png(32, 32), "text": "rain " * 9}] * 1024), 200


@pytest.mark.slow
def test_eight_of_the_largest_requests_fit_in_3_gb_and_a_small_one_hardly_waits(exported, model):
    command = using.slim_command("serve", "--port=0", export=exported)
    # This limit counts all writable memory, also what is reserved and never touched.
    capped = ["prlimit", f"--data={3000 * MB}", *command]
    small = {"rows": [{"text": "rain", "image": png(640, 480)}]}
    expected = model.predict(base64.b64decode(png(640, 480)), "rain")
    results = []
    with subprocess.Popen(capped, stderr=subprocess.PIPE, text=True, cwd=tiny.ROOT) as process:
        try:
            port = int(next(x for x in process.stderr if "Ready" in x).rpartition(":")[2])
            for name, body, status in largest_bodies():
                waits = []
                with futures.ThreadPoolExecutor(8) as clients:
                    replies = [clients.submit(ask, port, body=body, timeout=600) for _ in range(8)]
                    while futures.wait(replies, timeout=0.1).not_done:
                        start = time.monotonic()
                        (answer,) = ask(port, body=small)[1]["predictions"]
                        waits.append(time.monotonic() - start)
                        using.assert_right(answer, "complete", expected.probabilities[0])
                state = pathlib.Path(f"/proc/{process.pid}/status").read_text()
                peak = int(state.partition("VmHWM:")[2].split()[0]) * 1024
                print(
                    f"\n{name}: peak so far {peak / MB:.0f} MB; of {len(waits)} small requests "
                    f"the median took {np.median(waits):.2f} s and the slowest {max(waits):.2f} s; "
                    f"load {os.getloadavg()[0]:.1f}"
                )
                for reply in replies:
                    assert reply.result()[0] == status
                    assert status == 200 or "Memory" not in reply.result()[1]["detail"]
                results.append((peak, max(waits)))
        finally:
            process.terminate()
            print(process.stderr.read())
    assert all(peak < 3000 * MB and wait < 1 for peak, wait in results)
