"""Reads an export's stored programs, and refuses one that would call code outside itself."""

import re
from typing import Any

import jax
from jax import export as jax_export
from jaxtyping import Array

from data_pipelines.batching.collate import Batch
from data_pipelines.errors import UserError
from mmprompt_jax.prediction.export_format import Export, program_name

# A custom call runs whatever native function is registered under its name. JAX lowers our models
# with just this one, which checks the symbolic number of rows and is removed before compiling.
ALLOWED_CUSTOM_CALLS = frozenset({"shape_assertion"})
# This matches the operation in any dialect and notation. In all but the usual notation the group
# is no bare name, so that the call is refused.
_CUSTOM_CALL = re.compile(r"\.custom_call\b\s*@?([^(\n]*)")


class StoredPrograms:
    """Holds the serialized forward passes of an export, by the names of their files."""

    def __init__(self, export: Export):
        self._export = export
        names = [program_name(*key) for key in export.description.lengths]
        if reuse := export.tower_reuse:
            names += [program_name(*key, reuses_towers=True) for key in reuse.lengths]
        self._serialized = {name: export.read(name) for name in names}
        self._loaded: dict[str, jax_export.Exported] = {}

    def load(self, name: str) -> jax_export.Exported:
        """Returns a program. Each is parsed when it is first needed, since that takes a while.

        A JAX that cannot read the program raises errors of many types.

        Raises:
            UserError: If the program has a custom call that is not allowed.
        """
        if name not in self._loaded:
            program = jax_export.deserialize(bytearray(self._serialized[name]))
            targets = set(_CUSTOM_CALL.findall(program.mlir_module()))
            if refused := sorted(targets - ALLOWED_CUSTOM_CALLS):
                path = self._export.folder.path / name
                raise UserError(
                    f"{path} has the custom call {', '.join(refused)}, which would run code from "
                    "outside the program. An export may not do that. If your own method or tower "
                    "needs it, `predict` and `serve` take the run itself."
                )
            self._loaded[name] = program
        return self._loaded[name]

    def call(self, name: str, weights: dict[str, Array], batch: Batch) -> dict[str, Any]:
        """Calls a program with just those entries of the batch that it was written for."""
        program = self.load(name)
        if self._export.version == 1:
            other_entries = {key: value for key, value in batch.items() if key != "inputs"}
            batch = other_entries | batch["inputs"]
        (_, stored_batch), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        return program.call(weights, {key: batch[key] for key in stored_batch})
