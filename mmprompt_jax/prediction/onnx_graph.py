"""Opens one of an export's ONNX graphs in ONNX Runtime, and runs it on batches.

A graph is data. It can use only the operators that are built into ONNX Runtime, since no library of
custom ones is ever registered, and it is given no file but the export's own file of weights.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from data_pipelines import parallel
from data_pipelines.batching.collate import Batch
from data_pipelines.errors import UserError
from mmprompt_jax.prediction.export_format import DATA_SUFFIX, Export
from mmprompt_jax.prediction.predictor import Outputs
from mmprompt_jax.runs.folder import root_cause

LOG_ONLY_FATAL_ERRORS = 4  # The others are raised as well.


class OnnxGraph:
    """Runs a graph whose inputs and outputs are named by their paths, as "inputs/text/tokens"."""

    def __init__(self, export: Export, name: str):
        """Opens the graph in the export's file of this name.

        Raises:
            UserError: If that file or its weights have changed, or ONNX Runtime refuses them.
        """
        self._path = export.folder.path / name
        graph = export.read(name)
        self._weights = export.read(name + DATA_SUFFIX)  # The session points into these bytes.
        try:
            self._session = _open_session(graph, name + DATA_SUFFIX, self._weights)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise self._refusal(root_cause(error)) from error
        self._input_names = [entry.name for entry in self._session.get_inputs()]
        self._output_names = [entry.name for entry in self._session.get_outputs()]

    def check_outputs(self, names: list[str]) -> None:
        """Raises a `UserError` unless the graph has all these outputs."""
        if lacking := [name for name in names if name not in self._output_names]:
            raise self._refusal(f"it has no output {lacking[0]!r}")

    def run(self, batch: Batch) -> Outputs:
        """Returns all the graph's outputs for a batch, of which it may read only some arrays.

        Raises:
            UserError: If the graph does not fit the batch, and so is not that of this export.
        """
        arrays = _by_path(batch)
        if unknown := [name for name in self._input_names if name not in arrays]:
            raise self._refusal(f"it takes the input {unknown[0]!r}, which this model has not")
        inputs = {name: arrays[name] for name in self._input_names}
        try:
            values = self._session.run(self._output_names, inputs)
        except Exception as error:
            raise self._refusal(root_cause(error)) from error
        outputs: Outputs = {}
        for path, value in zip(self._output_names, values, strict=True):
            group, _, name = path.partition("/")
            if name:
                outputs.setdefault(group, {})[name] = value
            else:
                outputs[path] = value
        return outputs

    def _refusal(self, cause: str) -> UserError:
        """Returns the error for a graph that cannot be used."""
        return UserError(
            f"ONNX Runtime {onnxruntime.__version__} cannot run {self._path} as this export's "
            f"model: {cause.rstrip('. ')}. Install the export's requirements, or export its run "
            "again."
        )


def _open_session(graph: bytes, weights_name: str, weights: bytes) -> onnxruntime.InferenceSession:
    """Returns a session on the CPU for a graph, and for the one file that its tensors may name.

    The weights are not copied, so the caller must keep them for as long as it uses the session.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    # An export's graph is simplified already. Fusing its nodes would add a tenth of a second to
    # each start, and save no more than a fiftieth of a pass.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # By itself it would count all the machine's cores, and not those that this process may use.
    options.intra_op_num_threads = parallel.cores()
    # Between two passes, threads that spin would take the cores from decoding and from HTTP.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_external_initializers_from_files_in_memory(
        [weights_name], [np.frombuffer(weights, np.uint8)], [len(weights)]
    )
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    # It would look for any other file in the working directory. No file lies under this path.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(
        graph,
        options,
        providers=["CPUExecutionProvider"],
        enable_fallback=False,
        read_config_from_model=False,
    )


def _by_path(nested: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    """Returns the arrays in nested dicts, each under its keys joined by "/"."""
    arrays: dict[str, np.ndarray] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            arrays |= _by_path(value, f"{prefix}{key}/")
        else:
            arrays[prefix + key] = value
    return arrays
