"""Measures how soon and how fast exports answer, beside PyTorch and plain ONNX Runtime.

Give `--export` once for each export of one run with a text and an image, such as those for JAX,
for ONNX Runtime, and in int8. All are served at once, and are measured in alternating turns.
"""

import argparse
import base64
import contextlib
import csv
import functools
import http.client
import importlib.util
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet

from benchmarks import onnx_peer
from data_pipelines.sources import demo

MAX_ROWS = 200
COMPARED_ROWS = 30
STARTS = 3  # The median of so many is reported.
TURNS = 4  # So that a machine whose speed drifts treats all alike.
SETTLE_SECONDS = 0.25
TOLERANCE = 1e-4  # Between the probabilities of two models in float32.
MMPROMPT = [sys.executable, "-m", "mmprompt_jax"]
TEXT_ONLY = [("text",)]
MIXED = [("text", "image"), ("image",), ("text",)]

# Opens one client's connection, and gives the function that answers a request's body over it.
Connect = Callable[[], contextlib.AbstractContextManager[Callable[[bytes], Any]]]


class Example(NamedTuple):
    """Holds one row's text and the content of its image file."""

    text: str
    image: bytes


def read_examples(table: str | None) -> list[Example]:
    """Returns the first complete rows of a CSV file, or else of the demo's test split."""
    if table is None:
        rows = pyarrow.parquet.read_table(demo.PATH, filters=[("split", "=", "test")]).to_pylist()
        return [Example(row["text"], row["image"]) for row in rows[:MAX_ROWS]]
    folder = pathlib.Path(table).parent
    with open(table, newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["text"] and row["image"]]
    return [Example(row["text"], (folder / row["image"]).read_bytes()) for row in rows[:MAX_ROWS]]


def request_bodies(examples: Sequence[Example], cases: Sequence[tuple[str, ...]]) -> list[bytes]:
    """Returns a request for each example, with the columns of each of the cases in turn."""
    bodies = []
    for example, columns in zip(examples, itertools.cycle(cases), strict=False):
        cells = {"text": example.text, "image": base64.b64encode(example.image).decode()}
        request = {"rows": [{column: cells[column] for column in columns}]}
        bodies.append(json.dumps(request).encode())
    return bodies


def seconds_to_run(command: list[str]) -> float:
    """Returns the seconds that a new process takes from its start to its end."""
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - started, 2)


def median_seconds_to_run(command: list[str]) -> float:
    """Returns the median of `seconds_to_run` over a few runs."""
    return float(np.median([seconds_to_run(command) for _ in range(STARTS)]))


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[int]:
    """Starts a server, yields its port once it is ready, and stops it afterwards."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                if line.startswith("Ready at"):
                    yield int(line.rpartition(":")[2])
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()


@contextlib.contextmanager
def http_client(port: int) -> Iterator[Callable[[bytes], list[float]]]:
    """Yields a function that sends a request, and returns the probabilities of its first row."""

    def ask(body: bytes) -> list[float]:
        connection.request("POST", "/predict", body)
        (answer,) = json.load(connection.getresponse())["predictions"]
        return list(answer["probabilities"].values())

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        yield ask


@contextlib.contextmanager
def direct_client(encoder: onnx_peer.TextEncoder) -> Iterator[Callable[[bytes], np.ndarray]]:
    """Yields a function that encodes a request's text in this process, with no HTTP."""
    yield lambda body: encoder.encode(json.loads(body)["rows"][0]["text"])


def measure_latencies(
    connect: Connect, bodies: list[bytes], clients: int, seconds: float, turn: int
) -> list[float]:
    """Returns the latencies of clients that each send a request once their last is answered."""
    end = time.perf_counter() + seconds

    def client(number: int) -> list[float]:
        order = itertools.cycle(np.random.default_rng([turn, number]).permutation(len(bodies)))
        with connect() as ask:
            times = [time.perf_counter()]
            while times[-1] < end:
                ask(bodies[next(order)])
                times.append(time.perf_counter())
        return np.diff(times).tolist()

    with futures.ThreadPoolExecutor(clients) as pool:
        return list(itertools.chain.from_iterable(pool.map(client, range(clients))))


def compare(
    models: dict[str, Connect], bodies: list[bytes], clients: int, seconds: float
) -> dict[str, dict]:
    """Returns each model's latency and throughput, measured in alternating turns."""
    spent = dict.fromkeys(models, 0.0)
    latencies: dict[str, list[float]] = {name: [] for name in models}
    for turn, name in itertools.product(range(TURNS), models):
        time.sleep(SETTLE_SECONDS)
        started = time.perf_counter()
        latencies[name] += measure_latencies(models[name], bodies, clients, seconds / TURNS, turn)
        spent[name] += time.perf_counter() - started
    return {
        name: {
            "requests": len(times),
            "median_ms": round(1000 * float(np.median(times)), 1),
            "p99_ms": round(1000 * float(np.quantile(times, 0.99)), 1),
            "requests_per_second": round(len(times) / spent[name], 1),
        }
        for name, times in latencies.items()
    }


def differences(servers: dict[str, Connect], bodies: list[bytes]) -> dict[str, float]:
    """Returns how far each server's probabilities are from the first one's, at most."""
    answers = {}
    for name, connect in servers.items():
        with connect() as ask:
            answers[name] = np.array([ask(body) for body in bodies])
    first = next(iter(answers.values()))
    return {name: float(np.abs(found - first).max()) for name, found in answers.items()}


def onnx_options(export: str) -> dict[str, bool]:
    """Returns what an export says of its ONNX graph, which is nothing for an export for JAX."""
    return json.loads(pathlib.Path(export, "export.json").read_text()).get("onnx", {})


def server_commands(exports: list[str], is_demo: bool) -> dict[str, list[str]]:
    """Returns the command that serves each export, and if it can the demo's model in PyTorch."""
    commands = {
        export: [*MMPROMPT, "serve", f"--workdir={export}", "--port=0"] for export in exports
    }
    for_jax = [export for export in exports if not onnx_options(export)]
    if is_demo and for_jax and importlib.util.find_spec("torch"):
        commands["torch"] = [sys.executable, "-m", "benchmarks.torch_serving", for_jax[0]]
    return commands


def parse_arguments() -> argparse.Namespace:
    """Returns the command line's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", action="append", required=True, help="may be repeated")
    table_help = "a CSV file with text and image; by default the demo's rows, for its exports"
    parser.add_argument("--table", help=table_help)
    peer_help = "a text encoder's .onnx file, for plain ONNX Runtime; may be repeated"
    parser.add_argument("--peer", action="append", default=[], help=peer_help)
    parser.add_argument("--seconds", type=float, default=20, help="for each measurement")
    parser.add_argument("--out", help="a JSON file")
    return parser.parse_args()


def measure(args: argparse.Namespace, cache: pathlib.Path) -> dict[str, Any]:
    """Checks that the models predict the same, and returns all the measurements."""
    examples = read_examples(args.table)
    texts = request_bodies(examples, TEXT_ONLY)
    mixed = request_bodies(examples, MIXED)
    tokenizer = str(pathlib.Path(args.export[0], "tokenizer.json"))

    starts: dict[str, dict[str, float]] = {}
    for export in args.export:
        command = [*MMPROMPT, "predict", f"--workdir={export}", f"--text={examples[0].text}"]
        starts[export] = {"predict_with_empty_cache": seconds_to_run(command)}
        starts[export]["predict"] = median_seconds_to_run(command)
    for peer in args.peer:
        command = [sys.executable, "-m", "benchmarks.onnx_peer", peer, tokenizer, examples[0].text]
        starts[peer] = {"predict": median_seconds_to_run(command)}
    results: dict[str, Any] = {"seconds_to_first_answer": starts}

    with contextlib.ExitStack() as stack:
        servers: dict[str, Connect] = {}
        for name, command in server_commands(args.export, args.table is None).items():
            started = time.perf_counter()
            servers[name] = functools.partial(http_client, stack.enter_context(running(command)))
            with servers[name]() as ask:
                ask(texts[0])
            starts.setdefault(name, {})["serve"] = round(time.perf_counter() - started, 2)
        compiled = set(cache.rglob("*"))  # Each compiled program is stored there.

        results["largest_difference"] = differences(servers, mixed[:COMPARED_ROWS])
        in_int8 = [export for export in args.export if onnx_options(export).get("int8")]
        for name, difference in results["largest_difference"].items():
            if not (difference < TOLERANCE or {name, args.export[0]} & set(in_int8)):
                raise SystemExit(f"{name} is not the model of {args.export[0]}.")

        peers: dict[str, Connect] = {}
        for peer in args.peer:
            peers[peer] = functools.partial(direct_client, onnx_peer.TextEncoder(peer, tokenizer))
        results["one_text"] = compare(servers | peers, texts, 1, args.seconds)
        results["1_clients"] = compare(servers, mixed, 1, args.seconds)
        results["16_clients"] = compare(servers, mixed, 16, args.seconds)
        results["compiled_once_ready"] = len(set(cache.rglob("*")) - compiled)
    return results


def main() -> None:
    """Measures with an empty cache of compiled programs, and prints the results as JSON."""
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MMPROMPT_CACHE"] = cache
        text = json.dumps(measure(args, pathlib.Path(cache)), indent=2)
    print(text)
    if args.out:
        pathlib.Path(args.out).write_text(f"{text}\n")


if __name__ == "__main__":
    main()
