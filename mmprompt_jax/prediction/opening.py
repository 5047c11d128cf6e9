"""Opens a run or an export."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from etils import epath

from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.errors import UserError
from mmprompt_jax.prediction import export_format
from mmprompt_jax.prediction.from_export import ExportPredictor
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.runs.folder import MANIFEST, RunFolder
from mmprompt_jax.runtime import processes


def load(
    workdir: epath.PathLike, overrides: Mapping[str, Any] | None = None, trust_code: bool = False
) -> Predictor:
    """Opens a run or an export. `overrides` are dotted keys, such as a moved "backbone.name".

    A run that names the user's own code needs `trust_code`, since importing that runs it.
    """
    folder = RunFolder(workdir)
    if _is_export(folder):
        processes.use_compilation_cache(RuntimeSettings())
        return ExportPredictor(export_format.Export(folder), overrides or {})
    if not importlib.util.find_spec("flax"):
        raise UserError(f"{folder.path} is a run, which needs the whole package. Give its export.")
    from mmprompt_jax.prediction import from_run

    return from_run.open_run(folder, overrides or {}, trust_code)


def _is_export(folder: RunFolder) -> bool:
    """Refuses a folder that is neither, before the packages that a run needs are imported."""
    if folder.has(MANIFEST):
        return False
    if not folder.has(export_format.MANIFEST):
        raise UserError(
            f"{folder.path} is not a run or a finished export: it has neither {MANIFEST} nor "
            f"{export_format.MANIFEST}."
        )
    return True
