"""Predicts with an export for JAX.

JAX runs its stored programs, and nothing builds the model. Only if this JAX cannot read them is the
model rebuilt from the export's weights, which takes the whole package.
"""

import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import safetensors.numpy
from jaxtyping import Array, Float

from data_pipelines.batching.collate import Batch
from data_pipelines.batching.shaping import CostModel, Shape
from data_pipelines.errors import UserError
from mmprompt_jax.prediction import export_format
from mmprompt_jax.prediction.description import shapes_of
from mmprompt_jax.prediction.export_format import Export, Program
from mmprompt_jax.prediction.export_overrides import with_overrides
from mmprompt_jax.prediction.export_programs import StoredPrograms
from mmprompt_jax.prediction.predictor import Outputs, Predictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.prediction.tower_reuse import TowerReuse
from mmprompt_jax.prediction.tower_runner import TowerRunner
from mmprompt_jax.runs.folder import root_cause

logger = logging.getLogger(__name__)

ForwardPass = Callable[[dict[str, Array], Batch], Any]  # From weights and a batch.

# The tokens in a micro-batch, and the cost of launching one in tokens, as in `DeviceProfile`.
CPU_BUDGET = (2048, 48)
ACCELERATOR_BUDGET = (8192, 1500)
# XLA's options by platform. Tuning Triton's matrix products for each shape would take many minutes.
_COMPILER_OPTIONS: dict[str, Any] = {"gpu": {"xla_gpu_enable_triton_gemm": False}}
# For a lone example on a CPU: this compiles in a third of the time, and runs about 40% longer.
_QUICK_COMPILE_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # An XLA that has dropped an option refuses it.
    _QUICK_COMPILE_OPTIONS["xla_cpu_use_fusion_emitters"] = False


class ExportPredictor(Predictor):
    """Predicts with an export's stored programs, and compiles each shape when it is first used."""

    def __init__(self, export: Export, overrides: Mapping[str, Any]):
        """Puts the export's weights on the device, with `overrides` applied to its data settings.

        If this JAX cannot read the stored programs, the Flax model is rebuilt in their place.
        """
        description = export.description
        self._export = export
        self._programs = StoredPrograms(export)
        read_error = self._read_error()
        # To rebuild the model of format 1, the user may have to give what that did not store.
        self._model_overrides = {}
        if read_error and export.version == 1:
            self._model_overrides = {
                key: value for key, value in overrides.items() if not key.startswith("data.")
            }
        data_keys = overrides.keys() - self._model_overrides.keys()
        data = with_overrides(description.data, {key: overrides[key] for key in sorted(data_keys)})
        self._platform = jax.default_backend()
        is_cpu = self._platform == "cpu"
        tokens, overhead = CPU_BUDGET if is_cpu else ACCELERATOR_BUDGET
        budget = CostModel(tokens, overhead, 1, description.layout.row_tokens)
        super().__init__(dataclasses.replace(description, data=data), budget, not is_cpu)
        self.weights = jax.device_put(safetensors.numpy.load(export.read(export_format.WEIGHTS)))
        self._compiled: dict[tuple[Program, int], jax.stages.Compiled] = {}
        self._compiles_one_row_quickly = is_cpu
        self._rebuilt = self._rebuild(read_error) if read_error else None

    @functools.cached_property
    def statistics(self) -> RowStatistics:
        """What the export has stored of its run's rows."""
        return self._export.read_statistics()

    @functools.cached_property
    def tower_reuse(self) -> TowerReuse | None:
        """The towers that the export has programs for reusing."""
        return self._export.tower_reuse

    @functools.cached_property
    def towers(self) -> TowerRunner | None:
        """What runs each tower's programs, or None if the export has those of the whole model."""
        reuse = self.tower_reuse
        if not (reuse and reuse.tower_lengths):
            return None
        widths = dict(zip(reuse.inputs, reuse.widths, strict=True))
        shapes = shapes_of(reuse.tower_lengths, self._cost_model, self._accelerated)
        return TowerRunner(
            self.description, widths, self._forward_tower, self._cost_model, shapes, shapes
        )

    def warm_up(self) -> None:
        """Compiles the shapes with full optimisation, in place of any that was compiled before."""
        self._compiled = {}
        self._compiles_one_row_quickly = False
        super().warm_up()

    def _forward(self, shape: Shape, batch: Batch) -> Outputs:
        program = Program(shape.group, shape.length, reuses_towers="tower_outputs" in batch)
        return self._start(program, batch)

    def _forward_tower(self, name: str, shape: Shape, batch: Batch) -> Float[Array, "B width"]:
        """Starts one input's tower on a micro-batch."""
        return self._start(Program(shape.group, shape.length, tower=name), batch)

    def _start(self, program: Program, batch: Batch) -> Any:
        """Starts a program on a micro-batch, after compiling it if that number of rows is new."""
        key = program, len(batch["case"])
        if key not in self._compiled:
            self._compiled[key] = self._compile(program, batch)
        return self._compiled[key](self.weights, batch)

    def _read_error(self) -> Exception | None:
        """Returns the error with which this JAX fails to read the first program, if it does."""
        try:
            self._programs.load(self._programs.first)
        except UserError:
            raise
        except Exception as error:
            return error
        return None

    def _compile(self, program: Program, batch: Batch) -> jax.stages.Compiled:
        """Compiles a stored program for a batch's shapes, or else the rebuilt model."""
        if not self._rebuilt:
            stored = functools.partial(self._programs.call, program)
            try:
                return self._compile_function(stored, batch)
            except Exception as error:
                if isinstance(error, UserError) or self._export.jax_version == jax.__version__:
                    raise
                self._rebuilt = self._rebuild(error)
        return self._compile_function(self._rebuilt(tower=program.tower), batch)

    def _rebuild(self, error: Exception) -> Callable[..., ForwardPass]:
        """Returns `portable.forward_pass` for the Flax model, since the programs gave `error`.

        Raises:
            UserError: If the model cannot be rebuilt here. The message names both versions of JAX.
        """
        export = self._export
        problem = (
            f"{export.folder.path} was exported with JAX {export.jax_version}, and JAX "
            f"{jax.__version__} cannot run its programs ({root_cause(error)})."
        )
        requirements = export.folder.path / export_format.REQUIREMENTS
        remedy = f"Install its own packages (pip install -r {requirements})"
        if not importlib.util.find_spec("flax"):
            raise UserError(
                f"{problem} {remedy}, or the whole of mmprompt-jax, which rebuilds the model from "
                "the export's weights."
            ) from error
        # Imported late, since they need packages that an export's environment lacks.
        from mmprompt_jax.engine import portable
        from mmprompt_jax.prediction import architecture, architecture_format_1

        try:
            if export.version == 1:
                overrides = self._model_overrides
                model, unused = architecture_format_1.rebuild(export, self.weights, overrides)
            else:
                model, unused = architecture.rebuild(export)
        except UserError as obstacle:
            raise UserError(
                f"{problem} {remedy}, or export its run again.\n"
                f"Its model could not be rebuilt from its weights. {obstacle}"
            ) from obstacle
        logger.info("%s Its model has been rebuilt from its weights.", problem)
        return functools.partial(portable.forward_pass, model, unused)

    def _compile_function(self, forward: ForwardPass, batch: Batch) -> jax.stages.Compiled:
        """Compiles a forward pass for one shape, with the options that suit this platform."""
        lowered = jax.jit(forward).lower(self.weights, batch)
        if self._compiles_one_row_quickly and len(batch["case"]) == 1:
            return lowered.compile(_QUICK_COMPILE_OPTIONS)
        return lowered.compile(_COMPILER_OPTIONS.get(self._platform))
