"""Builds the graphs of an export for ONNX Runtime, and returns their files."""

import dataclasses
import logging
import pathlib
import tempfile
from collections.abc import Iterator

import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from data_pipelines import missing
from data_pipelines.batching.collate import Batch
from data_pipelines.batching.shaping import Shape
from data_pipelines.errors import UserError
from mmprompt_jax.exporting import programs
from mmprompt_jax.exporting.onnx import converting, quantising, tracing
from mmprompt_jax.prediction import export_format
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.onnx_graph import LOG_ONLY_FATAL_ERRORS
from mmprompt_jax.runs.folder import root_cause

logger = logging.getLogger(__name__)

SHORT_LENGTH = 3  # It holds the special tokens that stand for an empty text.


@dataclasses.dataclass(frozen=True)
class Graphs:
    """Holds a converted model."""

    models: dict[str, ir.Model]  # By the names of their files.
    any_length: bool  # Whether they take inputs of any length, or only those of the greatest.

    @classmethod
    def of(cls, predictor: RunPredictor, description: ModelDescription) -> "Graphs":
        """Converts a run's model for inputs of any length, or failing that for the greatest.

        Raises:
            UserError: If it cannot be converted either way.
        """
        # JAX and the converter raise errors of many types for what they cannot do.
        try:
            return cls(_convert(predictor, description, any_length=True), any_length=True)
        except Exception as error:
            reason = root_cause(error)
        try:
            graphs = cls(_convert(predictor, description, any_length=False), any_length=False)
        except Exception as error:
            raise _refusal(error) from error
        logger.warning(
            "The export pads every input to its greatest length, and is slow for short ones, "
            "since this model could not be converted for any length: %s",
            reason,
        )
        return graphs

    def quantise(self) -> None:
        """Makes the encoders multiply in int8.

        Raises:
            UserError: If there is none.
        """
        if not sum(quantising.quantise(model) for model in self.models.values()):
            raise UserError("This model has no transformer to quantise. Export it without --int8.")

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yields the name and the content of each graph, and of the file with its weights.

        Raises:
            UserError: If ONNX Runtime refuses a graph.
        """
        for name, model in self.models.items():
            with tempfile.TemporaryDirectory() as temporary:
                folder = pathlib.Path(temporary)
                weights_name = name + export_format.DATA_SUFFIX
                ir.save(_simplified(model, folder), folder / name, external_data=weights_name)
                yield name, (folder / name).read_bytes()
                yield weights_name, (folder / weights_name).read_bytes()


def _convert(
    predictor: RunPredictor, description: ModelDescription, any_length: bool
) -> dict[str, ir.Model]:
    """Returns the whole model's graph, and any that starts from the towers' outputs."""
    model = predictor.run.engine.model
    longest = description.layout.longest(missing.COMPLETE)
    lengths = SHORT_LENGTH if any_length else longest, longest

    def blank_batches(group: int) -> list[Batch]:
        return [description.blank(Shape(group, 1, length)) for length in lengths]

    batches = blank_batches(missing.COMPLETE)
    weights, unused = programs.final_weights(model, predictor.run.params, batches[-1])
    reuse = predictor.tower_reuse
    outputs = ["logits", "features"]
    outputs += [export_format.TOWER_OUTPUTS + name for name in (reuse.inputs if reuse else ())]
    batch = tracing.symbolic_batch(*batches)
    forward = tracing.skipping_absent_towers(model, weights, unused, batch)
    models = {export_format.GRAPH: converting.convert(forward, weights, batch, outputs)}
    if reuse:
        batch = tracing.symbolic_batch(*map(reuse.with_outputs, blank_batches(reuse.unread)))
        forward = tracing.Program.trace(model, weights, unused, batch).compute
        models[export_format.REUSE_GRAPH] = converting.convert(forward, weights, batch, ["logits"])
    return models


def _simplified(model: ir.Model, folder: pathlib.Path) -> ir.Model:
    """Returns a graph after those of ONNX Runtime's simplifications that suit every runtime.

    It would otherwise fold the constants and merge the repeated nodes at each start. The result
    reads its weights from a file in the folder.
    """
    passes.RemoveUnusedNodesPass()(model)
    # The converter gives some names again within a branch, which ONNX does not allow.
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{node.op_type}_{number}"
        for value in node.outputs:
            if value not in model.graph.outputs:
                value.name = f"{node.name}_{value.index()}"
    # The nodes that read equal constants can be merged only once they read the same one.
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    passes.DeduplicateInitializersPass()(model)
    passes.NameFixPass()(model)
    ir.save(model, folder / "converted.onnx", external_data="converted.data")

    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "simplified.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "simplified.data"
    )
    try:
        onnxruntime.InferenceSession(folder / "converted.onnx", options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise _refusal(error) from error

    simplified = ir.load(folder / "simplified.onnx")
    # Weights that are handed to ONNX Runtime in memory cannot be those of a branch.
    passes.LiftSubgraphInitializersToMainGraphPass()(simplified)
    passes.RemoveUnusedOpsetsPass()(simplified)
    return simplified


def _refusal(error: Exception) -> UserError:
    """Returns the error for a model that cannot be converted."""
    return UserError(
        f"This model cannot be converted to ONNX: {root_cause(error).rstrip('. ')}. "
        "Export it without --format=onnx."
    )
