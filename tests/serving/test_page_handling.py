"""The page in Chromium: waiting, failures, what is dropped on it, and how it looks."""

import base64
import copy
import re
import threading

import numpy as np
import pytest
from PIL import Image

from mmprompt_jax.prediction import batcher
from mmprompt_jax.prediction.row_statistics import RowStatistics
from tests import media
from tests.data_pipelines.samples import write
from tests.serving import browser, using

pytestmark = pytest.mark.slow


@pytest.fixture
def port(model):
    with using.serving(using.cold(using.with_gains(model)), body_bytes=2 * 10**6) as port:
        yield port


@pytest.fixture
def answered(page, port, table):
    """The page, with the answer for a text and a picture."""
    page.start(port)
    page.type("textarea", "rain")
    page.drop(".drop", table / "images/test2.png")
    page.wait_for("#case", "From text and image.")
    return page


def test_an_old_answer_is_marked_and_never_overwrites_a_newer_one(answered, monkeypatch, tmp_path):
    page, gate, calls, answer_rows = answered, threading.Event(), [], batcher.answer_rows

    def gated_answer_rows(*arguments):
        calls.append(arguments)
        assert gate.wait(60)
        return answer_rows(*arguments)

    monkeypatch.setattr(batcher, "answer_rows", gated_answer_rows)
    old = page.text("#answer")
    page.type("textarea", "rain " * 50)
    browser.wait_until(lambda: calls)
    page.wait_for("#status", "The answer below is the old one.")
    browser.wait_until(lambda: page.value("getComputedStyle(answer).opacity") == "0.4")
    assert page.text("#answer") == old
    page.screenshot(tmp_path / "waiting.png")

    page.value("seen = []; new MutationObserver(() => seen.push(notes.textContent))"
               ".observe(notes, {childList: true})")  # fmt: skip
    page.click("input[name=text]")
    gate.set()
    page.wait_for("#case", "From image, without text.")
    assert page.value("getComputedStyle(answer).opacity") == "1"
    assert page.text("#status") == ""
    assert not any(page.value("seen"))  # The long text's answer would have had a note.


def test_a_file_can_be_removed_and_chosen_again(answered, table):
    page, image = answered, table / "images/test2.png"
    for _ in range(2):
        assert "test2.png" in page.text(".drop")
        page.click(".remove")
        page.wait_for("#case", "From text, without image.")
        assert (page.value("document.images.length"), page.text(".remove")) == (0, "")
        page.choose("input[type=file]", image)
        page.wait_for("#case", "From text and image.")


def test_a_lost_connection_can_be_retried_and_a_starting_server_is_waited_for(page, model):
    with using.serving(using.cold(model)) as port:
        page.start(port)
    page.type("textarea", "rain")
    page.wait_for("#problem", "The server is not answering.")
    starting, compiled = copy.copy(model), threading.Event()
    starting.warm_up = lambda: compiled.wait(60)
    with using.serving(starting, wait=False, port=port):
        page.click("#retry")
        page.wait_for("#status", "still being compiled")
        assert page.text("#problem") == page.text("#retry") == ""
        compiled.set()
        page.wait_for("#case", "From text, without image.")


def test_a_failure_of_the_server_can_be_retried(answered, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(batcher, "answer_rows", lambda *_: 1 / 0)
        answered.click(".remove")
        answered.wait_for("#problem", "The server failed.")
    answered.click("#retry")
    answered.wait_for("#case", "From text, without image.")


def test_a_model_without_held_out_rows_says_what_it_cannot_tell(page, model):
    unscored = using.cold(model)
    unscored.statistics = RowStatistics()
    with using.serving(unscored) as port:
        page.start(port)
        page.type("textarea", "rain")
        page.wait_for("#promise", "not checked on enough rows")
        assert page.text("#coverage") == ""
        assert "did not record its answer for no input" in page.text("#why")
        assert "has no estimate" in page.text("#collect")


def test_a_description_that_did_not_load_can_be_asked_for_again(page, port):
    page.call("Network.enable")
    page.call("Network.setBlockedURLs", urls=["*/openapi.json"])
    page.open(port)
    page.wait_for("#problem", "The server is not answering.")
    page.call("Network.setBlockedURLs", urls=[])
    page.click("#retry")
    page.wait_for("#status", browser.READY)


def test_what_is_dropped_goes_where_it_belongs_or_changes_nothing(answered, port, table, tmp_path):
    page = answered
    page.drop("textarea", table / "images/test0.png")
    page.wait_for(".drop", "test0.png")
    assert page.get("textarea", "value") == "rain"

    link = f"http://127.0.0.1:{port}/health"
    sound = write(tmp_path / "bell.wav", media.write("wav", media.sound(np.zeros(100))))
    unnamed_picture = write(tmp_path / "picture", (table / "images/test0.png").read_bytes())
    for target, dropped, message in [
        (".drop", link, "That is a link"),
        ("textarea", [sound], "bell.wav is a sound, and this model has no input for one."),
        ("h1", link, "That is a link"),
        ("textarea", [unnamed_picture], "picture is not a text file"),
        (".drop", [sound, sound], "one file at a time"),
        (".drop", [write(tmp_path / "empty.png", b"")], "empty.png is empty."),
        ("h1", [table / "test.csv"], "Drop test.csv on the input that it is for."),
    ]:
        page.drop(target, text=link) if dropped == link else page.drop(target, *dropped)
        page.wait_for("#notice", message)
        assert page.get("textarea", "value") == "rain"
        assert "test0.png" in page.text(".drop")
        assert page.text("#case") == "From text and image."
        page.click("#notice button")
        assert page.text("#notice") == ""

    page.drop("textarea", text="farm")
    browser.wait_until(lambda: "farm" in page.get("textarea", "value"))
    page.drop("textarea", write(tmp_path / "story.txt", ("dawn " * 50).encode()))
    page.wait_for("#notes", "cut short")
    assert page.get("textarea", "value") == "dawn " * 50


def test_messages_speak_of_the_persons_file(answered, table, tmp_path):
    page, picture = answered, (table / "images/test2.png").read_bytes()
    page.drop(".drop", table / "test.csv")
    page.wait_for("#problem", "is not a JPEG")
    assert page.text("#problem").startswith("The image is not a JPEG")
    assert page.text("#answer") == page.text("#retry") == ""

    # In base64, 1.5 MB would fill the 2 MB that a request may have.
    page.drop(".drop", write(tmp_path / "large.png", picture.ljust(1_550_000)))
    page.wait_for("#notice", "large.png has 1.6 MB. This server takes files of up to 1.4 MB.")
    page.screenshot(tmp_path / "notice.png")
    page.drop(".drop", write(tmp_path / "fits.png", picture.ljust(1_499_000)))
    page.wait_for("#case", "From text and image.")
    assert page.text("#notice") == ""
    page.type("textarea", "rain " * 1000)
    page.wait_for("#problem", "Together the inputs are too large.")
    page.click("input[name=image]")
    page.wait_for("#case", "From text, without image.")
    assert "missing_" not in page.text("body")


def contrast(first, second):
    """Returns the contrast ratio of two colours, as WCAG 2 defines it."""
    levels = np.array([first[:3], second[:3]]) / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_bars_and_errors_can_be_read_and_a_phone_need_not_scroll_sideways(
    answered, table, tmp_path, scheme
):
    page = answered

    def colours(selector):
        """Returns the pixels of an element, as [height, width, 3]."""
        box = page.box(selector)
        content = base64.b64decode(page.call("Page.captureScreenshot")["data"])
        screen = Image.open(write(tmp_path / "screen.png", content)).convert("RGB")
        return np.array(screen.crop([box[side] for side in ("left", "top", "right", "bottom")]))

    page.click("input[name=text]")
    page.wait_for("#case", "without text")
    for width in 1100, 340:
        page.look_like(width, scheme)
        page.screenshot(tmp_path / f"{scheme}-{width}.png")
        assert page.value("document.documentElement.scrollWidth") <= width

    background = colours("h1")[0, -1]
    assert (background.mean() < 128) == (scheme == "dark")
    filled = colours("#classes tr:first-child .track")[4, 4]
    empty = colours("#classes tr:last-child .track")[4, -4]
    assert contrast(empty, background) < 1.5 and contrast(filled, empty) > 4.5
    page.drop(".drop", table / "test.csv")
    page.wait_for("#problem", "is not a JPEG")
    error = re.findall(r"\d+", page.value("getComputedStyle(problem).color"))
    assert contrast(list(map(int, error)), background) > 6
