"""The demo's export behind `serve`, beside the same model in PyTorch: latency and throughput."""

import argparse
import base64
import contextlib
import http.client
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent import futures

import numpy as np
import pyarrow.parquet

from data_pipelines.sources import demo

CLIENTS = (1, 16)
TURNS = 4  # So that a machine whose speed drifts treats both alike.
SETTLE_SECONDS = 0.25
MMPROMPT = [sys.executable, "-m", "mmprompt_jax"]


def request_bodies() -> list[bytes]:
    """Each has one of the demo's test rows: complete, without its text or without its image."""
    rows = pyarrow.parquet.read_table(demo.PATH, filters=[("split", "=", "test")]).to_pylist()
    kept = itertools.cycle([("text", "image"), ("image",), ("text",)])
    cells = ({**row, "image": base64.b64encode(row["image"]).decode()} for row in rows)
    return [json.dumps({"rows": [{x: row[x] for x in next(kept)}]}).encode() for row in cells]


def first_prediction(export: str, cache: str) -> float:
    """Returns the seconds that a new process takes to predict one complete example."""
    (row,) = pyarrow.parquet.read_table(demo.PATH).slice(0, 1).to_pylist()
    image = pathlib.Path(cache, "image.jpg")
    image.write_bytes(row["image"])
    flags = [f"--workdir={export}", f"--text={row['text']}", f"--image={image}"]
    started, env = time.perf_counter(), os.environ | {"MMPROMPT_CACHE": cache}
    subprocess.run([*MMPROMPT, "predict", *flags], check=True, stdout=subprocess.DEVNULL, env=env)
    return time.perf_counter() - started


@contextlib.contextmanager
def running(command: list[str], cache: str) -> Iterator[int]:
    """Yields the server's port once it is ready."""
    env = os.environ | {"MMPROMPT_CACHE": cache}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            for line in server.stderr or ():
                if line.startswith("Ready at"):
                    yield int(line.rpartition(":")[2])
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()


def ask(connection: http.client.HTTPConnection, body: bytes) -> list[float]:
    connection.request("POST", "/predict", body)
    return list(json.load(connection.getresponse())["predictions"][0]["probabilities"].values())


def load(port: int, bodies: list[bytes], clients: int, seconds: float) -> list[float]:
    """Returns the latencies of clients that each send a request once their last is answered."""
    end = time.perf_counter() + seconds

    def client(number: int) -> list[float]:
        connection, times = http.client.HTTPConnection("127.0.0.1", port), [time.perf_counter()]
        order = itertools.cycle(np.random.default_rng(number).permutation(len(bodies)))
        while times[-1] < end:
            ask(connection, bodies[next(order)])
            times.append(time.perf_counter())
        connection.close()
        return np.diff(times).tolist()

    with futures.ThreadPoolExecutor(clients) as pool:
        return [x for own in pool.map(client, range(clients)) for x in own]


def compare(ports: dict[str, int], clients: int, seconds: float) -> dict[str, dict]:
    bodies, spent = request_bodies(), dict.fromkeys(ports, 0.0)
    latencies: dict[str, list[float]] = {name: [] for name in ports}
    for _, name in itertools.product(range(TURNS), ports):
        time.sleep(SETTLE_SECONDS)
        started = time.perf_counter()
        latencies[name] += load(ports[name], bodies, clients, seconds / TURNS)
        spent[name] += time.perf_counter() - started
    return {
        name: {
            "requests": len(own),
            "median_ms": round(1000 * float(np.median(own)), 1),
            "p99_ms": round(1000 * float(np.quantile(own, 0.99)), 1),
            "requests_per_second": round(len(own) / spent[name], 1),
        }
        for name, own in latencies.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", required=True, help="of a run of configs/demo.py")
    parser.add_argument("--seconds", type=float, default=20, help="for each of four measurements")
    parser.add_argument("--out", help="a JSON file")
    args = parser.parse_args()
    found: dict = {}
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        for state in "empty_cache", "filled_cache":
            found[f"first_prediction_seconds_{state}"] = first_prediction(args.export, cache)
        commands = {
            "ours": [*MMPROMPT, "serve", f"--workdir={args.export}", "--port=0"],
            "torch": [sys.executable, "-m", "benchmarks.torch_serving", args.export],
        }
        ports, answers = {}, []
        for name, command in commands.items():
            started = time.perf_counter()
            ports[name] = stack.enter_context(running(command, cache))
            found[f"{name}_ready_seconds"] = time.perf_counter() - started
        compiled = set(pathlib.Path(cache).rglob("*"))  # Each compiled program is stored there.
        for port in ports.values():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                answers.append([ask(connection, body) for body in request_bodies()[:30]])
        found["largest_difference"] = float(np.abs(np.diff(answers, axis=0)).max())
        if not found["largest_difference"] < 1e-4:
            raise SystemExit("The two models differ. This compares exports of the demo only.")
        for clients in CLIENTS:
            found[f"{clients}_clients"] = compare(ports, clients, args.seconds)
        found["compiled_once_ready"] = len(set(pathlib.Path(cache).rglob("*")) - compiled)
    print(text := json.dumps(found, indent=2))
    if args.out:
        pathlib.Path(args.out).write_text(f"{text}\n")


if __name__ == "__main__":
    main()
