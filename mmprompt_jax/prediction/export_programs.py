"""Reads an export's stored programs, and refuses one that would call code outside itself."""

import re
from typing import Any

import jax
from jax import export as jax_export
from jaxtyping import Array

from data_pipelines.batching.collate import Batch
from data_pipelines.errors import UserError
from mmprompt_jax.prediction.export_format import Export, Program, programs_of

# A custom call runs whatever native function is registered under its name. JAX lowers our models
# with just this one, which checks the symbolic number of rows and is removed before compiling.
ALLOWED_CUSTOM_CALLS = frozenset({"shape_assertion"})
# This matches the operation in any dialect and notation. In all but the usual notation the group
# is no bare name, so that the call is refused.
_CUSTOM_CALL = re.compile(r"\.custom_call\b\s*@?([^(\n]*)")


class StoredPrograms:
    """Holds the serialized forward passes of an export."""

    def __init__(self, export: Export):
        self._export = export
        programs = programs_of(export.description, export.tower_reuse)
        self.first = programs[0]
        self._serialized = {program: export.read(program.file_name) for program in programs}
        self._loaded: dict[Program, jax_export.Exported] = {}

    def load(self, program: Program) -> jax_export.Exported:
        """Returns a program. Each is parsed when it is first needed, since that takes a while.

        A JAX that cannot read the program raises errors of many types.

        Raises:
            UserError: If the program has a custom call that is not allowed.
        """
        if program not in self._loaded:
            exported = jax_export.deserialize(bytearray(self._serialized[program]))
            targets = set(_CUSTOM_CALL.findall(exported.mlir_module()))
            if refused := sorted(targets - ALLOWED_CUSTOM_CALLS):
                path = self._export.folder.path / program.file_name
                raise UserError(
                    f"{path} has the custom call {', '.join(refused)}, which would run code from "
                    "outside the program. An export may not do that. If your own method or tower "
                    "needs it, `predict` and `serve` take the run itself."
                )
            self._loaded[program] = exported
        return self._loaded[program]

    def call(self, program: Program, weights: dict[str, Array], batch: Batch) -> Any:
        """Calls a program with just those entries of the batch that it was written for."""
        exported = self.load(program)
        if self._export.version == 1:
            other_entries = {key: value for key, value in batch.items() if key != "inputs"}
            batch = other_entries | batch["inputs"]
        (_, stored_batch), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
        return exported.call(weights, {key: batch[key] for key in stored_batch})
