"""Drives a headless Chromium, which can reach nothing but this machine."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import time

PATIENCE_SECONDS = 60
READY = "The answer appears here"


@contextlib.contextmanager
def chromium(profile):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Install Chromium."
    command = [
        program,
        "--headless",
        "--disable-gpu",
        "--hide-scrollbars",
        "--remote-debugging-pipe",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={profile}",
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # As root it does not start otherwise.
    with_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command]
    with subprocess.Popen(with_pipes, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


class Tab:
    """Speaks Chromium's DevTools protocol through its pipes, to one new tab."""

    def __init__(self, process):
        self._process, self._session = process, {}
        self.script_errors = []
        self._target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **self._target, flatten=True)
        self.call("Runtime.enable")
        self.look_like(width=1100)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            reply = json.loads(b"".join(iter(self._byte, b"\0")))
            if reply.get("method") == "Runtime.exceptionThrown":
                self.script_errors.append(reply["params"]["exceptionDetails"])
            if "id" in reply:
                assert "error" not in reply, reply
                return reply["result"]

    def _byte(self):
        byte = self._process.stdout.read(1)
        assert byte, "The browser has ended."
        return byte

    def close(self):
        self._session = {}
        self.call("Target.closeTarget", **self._target)

    def open(self, port):
        self.call("Page.navigate", url=f"http://127.0.0.1:{port}/")

    def start(self, port):
        """Opens a server's page, and waits for its form."""
        self.open(port)
        self.wait_for("#status", READY)

    def look_like(self, width, scheme="light"):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def value(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def text(self, selector):
        """Returns the text that a person sees in an element, so nothing if it is hidden."""
        element = _element(selector)
        return self.value(f"{element}?.checkVisibility() ? {element}.innerText : ''")

    def texts(self, selector):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{elements}.filter(x => x.checkVisibility()).map(x => x.innerText)")

    def get(self, selector, attribute):
        return self.value(f"{_element(selector)}.{attribute}")

    def box(self, selector):
        """Scrolls to an element, and returns where it then is."""
        self.get(selector, "scrollIntoView({block: 'center'})")
        return self.get(selector, "getBoundingClientRect().toJSON()")

    def centre(self, selector):
        box = self.box(selector)
        assert box["width"], f"{selector} is hidden."
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def click(self, selector):
        place = self.centre(selector)
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def type(self, selector, text):
        """Types over whatever a box holds."""
        self.click(selector)
        self.get(selector, "select()")
        self.call("Input.insertText", text=text)

    def press(self, key, code):
        for kind in "rawKeyDown", "keyUp":
            self.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)

    def choose(self, selector, path):
        """Does what the dialog of a file input does."""
        element = self.call("Runtime.evaluate", expression=_element(selector))["result"]
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=element["objectId"])

    def drop(self, selector, *paths, text=None):
        """Drops files, or else a link or some words."""
        kinds = ("text/plain", "text/uri-list") if "://" in (text or "") else ("text/plain",)
        items = [{"mimeType": kind, "data": text} for kind in kinds if text]
        data = {"items": items, "files": list(map(str, paths)), "dragOperationsMask": 1}
        place = self.centre(selector)
        for kind in "dragEnter", "dragOver", "drop":
            self.call("Input.dispatchDragEvent", type=kind, data=data, **place)

    def wait_for(self, selector, text):
        """Waits until an element shows a text, and no answer is awaited unless that is the text."""

        def is_shown():
            assert not self.script_errors
            is_settled = selector == "#status" or "…" not in self.text("#status")
            return is_settled and text in self.text(selector)

        wait_until(is_shown, lambda: self.text("body"))

    def screenshot(self, path):
        self.value("scrollTo(0, 0)")
        whole = {"captureBeyondViewport": True}
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot", **whole)["data"]))
        return path


def wait_until(condition, describe=str):
    end = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < end, describe()
        time.sleep(0.02)


def _element(selector):
    return f"document.querySelector({json.dumps(selector)})"
