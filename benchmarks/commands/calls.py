"""Makes each of a user's calls on one dataset, in a new process."""

import base64
import itertools
import json
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.commands import datasets, processes
from benchmarks.commands.in_python import RECIPE
from benchmarks.commands.processes import Command, Measurement

NEED_A_RUN = ("evaluate", "predict", "embed", "explain", "report", "export", "serve")
COMMANDS = ("prepare", "train", *NEED_A_RUN, "estimator")
PEER = "peer"
MMPROMPT = (sys.executable, "-m", "mmprompt_jax")
IN_PYTHON = (sys.executable, "-m", "benchmarks.commands.in_python")
PLAIN_SCRIPT = pathlib.Path(__file__).parent.parent / "plain_script.py"
REQUESTS = 20
_OUTPUT_SUFFIXES = {"predict": ".csv", "embed": ".npz", "explain": ".csv"}

NamedMeasurements = Iterator[tuple[str, Measurement]]


class Calls:
    """Makes calls on one dataset. They share a cache, which is empty before the first `train`."""

    def __init__(self, dataset: datasets.Dataset, folder: pathlib.Path, torch_python: str):
        """Makes a new folder for the runs, the outputs and the caches.

        Args:
            dataset: What the calls train on and predict.
            folder: The folder to make.
            torch_python: A Python that has torch, for the plain script.
        """
        folder.mkdir()
        self.dataset = dataset
        self.folder = folder
        self.torch_python = torch_python
        self.cache = folder / "cache"
        self.workdir = folder / "run-0"

    def measure(self, command: str, repeat: int) -> Measurement:
        """Measures one of `COMMANDS`. Each `repeat` of `train`, counted from 0, has a new seed."""
        dataset = self.dataset
        config = [
            f"--config={RECIPE}",
            f"--config.data.path={dataset.folder}",
            f"--config.data.inputs={dataset.inputs}",
        ]
        output = self.folder / f"{command}-{repeat}"
        if command == "prepare":  # With another cache, so that `train` has to prepare too.
            return processes.run([*MMPROMPT, command, *config], self.folder / "prepare-cache")
        if command == "train":
            return self._train(config, seed=repeat)
        if command == "estimator":
            return self.run_scoring([*IN_PYTHON, command, dataset.folder, dataset.inputs])
        if command == "serve":
            return self.serve(self.workdir, self.requests())
        flags = []
        if command == "export":
            flags = [f"--output={output}"]
        elif command in _OUTPUT_SUFFIXES:
            suffix = _OUTPUT_SUFFIXES[command]
            flags = [f"--input={dataset.table('test')}", f"--output={output}{suffix}"]
        return self.run([*MMPROMPT, command, f"--workdir={self.workdir}", *flags])

    def measure_peer(self) -> NamedMeasurements:
        """Yields what a user would run in place of `train`, if the inputs have such a peer."""
        folder = self.dataset.folder
        kinds = self.dataset.kinds
        if kinds == {"image": "image", "text": "text"}:
            yield "plain script", self.run_scoring([self.torch_python, PLAIN_SCRIPT, folder])
        elif self.dataset.name == "table":
            yield "histogram boosting", self.run_scoring([*IN_PYTHON, "boosting", folder])

    def run(self, command: Command) -> Measurement:
        """Measures any command, with this dataset's cache."""
        return processes.run(command, self.cache)

    def run_scoring(self, command: Command) -> Measurement:
        """Measures a command whose output ends with its accuracy."""
        measurement = self.run(command)
        return measurement | {"accuracy": float(measurement["last_line"].split()[-1])}

    def serve(self, workdir: pathlib.Path, requests: list[dict[str, Any]]) -> Measurement:
        """Measures the server of a run or an export."""
        command = [*MMPROMPT, "serve", f"--workdir={workdir}", "--port=0"]
        return processes.serve(command, self.cache, requests)

    def requests(self) -> list[dict[str, Any]]:
        """Returns the first test rows as the server takes them, with files in base64."""
        kinds = self.dataset.kinds

        def value_of(column: str, cell: str) -> Any:
            if kinds[column] in ("image", "audio", "video"):
                return base64.b64encode((self.dataset.folder / cell).read_bytes()).decode()
            return json.loads(cell) if kinds[column] == "features" else cell

        rows = itertools.islice(datasets.read_rows(self.dataset.table("test")), REQUESTS)
        return [{name: value_of(name, row[name]) for name in kinds if row[name]} for row in rows]

    def _train(self, config: list[str], seed: int) -> Measurement:
        """Measures training, and adds the test accuracy if the task has one."""
        workdir = self.folder / f"run-{seed}"
        flags = [f"--config.seed={seed}", f"--workdir={workdir}"]
        measurement = self.run([*MMPROMPT, "train", *config, *flags])
        scores = json.loads((workdir / "results.json").read_text())["metrics"]["test"]["all"]
        if "accuracy" in scores:
            measurement["accuracy"] = scores["accuracy"]
        return measurement
