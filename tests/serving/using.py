"""Uses an export as its users do: without the packages for training, and over HTTP."""

import base64
import contextlib
import copy
import csv
import dataclasses
import http.client
import json
import os
import subprocess
import sys
import threading
import time
import zlib

import numpy as np
from scipy import special

from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.prediction import protocol, server
from tests import tiny

ABSENT = "flax optax orbax tensorflow transformers huggingface_hub torch pyarrow matplotlib"
CASES = {"complete": ("text", "image"), "missing_text": ("image",), "missing_image": ("text",)}


def slim_command(*arguments, export):
    """EXPORT_PYTHON may name a Python that has only an export's packages."""
    absent = ABSENT.split() + ["av"] * ("av==" not in (export / "requirements.txt").read_text())
    blocked = f"import sys; sys.modules.update(dict.fromkeys({absent!r}))"
    program = f"{blocked}; from mmprompt_jax.cli.main import main; main()"
    own = os.environ.get("EXPORT_PYTHON")
    start = [own, "-I", "-m", "mmprompt_jax"] if own else [sys.executable, "-c", program]
    return [*start, *arguments, f"--workdir={export}"]


def slim_predictions(export, table, output):
    flags = f"--input={table}", f"--output={output}"
    subprocess.run(slim_command("predict", *flags, export=export), cwd=tiny.ROOT, check=True)
    return list(csv.reader(output.read_text().splitlines()))


def replace_programs(export, content):
    """Gives an export other programs, as if another JAX had written them."""
    manifest = json.loads((export / "export.json").read_text())
    for path in export.glob("*.jaxexport"):
        path.write_bytes(content)
        manifest["crc32"][path.name] = zlib.crc32(content)
    (export / "export.json").write_text(json.dumps(manifest | {"jax": "0.4.1"}))
    return export


def known_rows(table, run):
    """Returns each test row in each case, with that case and the probabilities of `evaluate`."""
    expected, found = special.softmax(np.load(run / "logits/test.npz")["logits"], -1), []
    rows = csv.DictReader((table / "test.csv").read_text().splitlines())
    for row, own in zip(rows, expected, strict=True):
        row["image"] = base64.b64encode((table / row["image"]).read_bytes()).decode()
        for (case, kept), probabilities in zip(CASES.items(), own, strict=True):
            found.append(({key: row[key] for key in ("id", *kept)}, case, probabilities))
    return found


def assert_right(answer, case, probabilities):
    assert (answer["case"], list(answer["probabilities"])) == (case, list(tiny.CLASSES))
    np.testing.assert_allclose(list(answer["probabilities"].values()), probabilities, atol=1e-5)
    assert answer["prediction"] == list(tiny.CLASSES)[probabilities.argmax()]


def cold(model):
    """Returns the model, compiling only the shapes that it meets."""
    unwarmed = copy.copy(model)
    unwarmed.warm_up = lambda: None
    return unwarmed


def with_gains(model):
    """Returns the tiny model, whose held-out rows are too few for gains, with made-up ones.

    The gain from the text is then half of the sum of p (1 - p), and from the image a quarter.
    """
    gain_model = GainModel(by_case=({}, {}), pooled=((0.5,) * 3, (0.25,) * 3))
    informed = copy.copy(model)
    informed.statistics = dataclasses.replace(model.statistics, gain_model=gain_model)
    return informed


def connect(port, timeout=60):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout))


def ask(port, path="/predict", body=None, timeout=60):
    """Returns the status and the answer. Without a body, it is a GET."""
    with connect(port, timeout) as connection:
        content = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, content)
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_until(condition):
    end = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, wait=True, port=0, **limits):
    """Yields the port."""
    own = server.Server(model, protocol.Limits(**limits))
    with server.listen("127.0.0.1", port) as listener:
        thread = threading.Thread(target=own.serve_on, args=[listener])
        thread.start()
        try:
            wait_until(lambda: own.ready.is_set() or not (wait and thread.is_alive()))
            yield listener.getsockname()[1]
        finally:
            own.should_exit = True
            thread.join()
