"""Opens a run or an export."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from etils import epath

from mmprompt_jax.config.settings import RuntimeSettings
from mmprompt_jax.errors import UserError
from mmprompt_jax.prediction import export_format
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.runs.folder import MANIFEST, RunFolder


def load(
    workdir: epath.PathLike, overrides: Mapping[str, Any] | None = None, trust_code: bool = False
) -> Predictor:
    """Opens a run or an export for predicting.

    Args:
        workdir: The folder of the run or the export.
        overrides: Settings to change, by dotted key, such as a "backbone.name" that has moved.
        trust_code: Allows a run to import the user's own code that it names, which runs that code.

    Raises:
        UserError: If the folder holds neither, or what it holds cannot be opened here.
    """
    folder = RunFolder(workdir)
    if _is_export(folder):
        return _open_export(export_format.Export(folder), overrides or {})
    if not importlib.util.find_spec("flax"):
        raise UserError(f"{folder.path} is a run, which needs the whole package. Give its export.")
    # Imported late, since it needs packages that an export's environment lacks.
    from mmprompt_jax.prediction import from_run

    return from_run.open_run(folder, overrides or {}, trust_code)


def _open_export(export: export_format.Export, overrides: Mapping[str, Any]) -> Predictor:
    """Returns an export's predictor. Each format's runtime is imported only for that format."""
    runtime = "onnxruntime" if export.is_onnx else "jax"
    if not importlib.util.find_spec(runtime):
        requirements = export.folder.path / export_format.REQUIREMENTS
        raise UserError(
            f"{export.folder.path} needs {runtime}, which is not installed. Install that, or all "
            f"of its packages with: pip install -r {requirements}"
        )
    if export.is_onnx:
        from mmprompt_jax.prediction.from_onnx import OnnxPredictor

        return OnnxPredictor(export, overrides)
    from mmprompt_jax.prediction.from_export import ExportPredictor
    from mmprompt_jax.runtime import processes

    processes.use_compilation_cache(RuntimeSettings())
    return ExportPredictor(export, overrides)


def _is_export(folder: RunFolder) -> bool:
    """Returns True for an export and False for a run, and raises for any other folder."""
    if folder.has(MANIFEST):
        return False
    if not folder.has(export_format.MANIFEST):
        raise UserError(
            f"{folder.path} is not a run or a finished export: it has neither {MANIFEST} nor "
            f"{export_format.MANIFEST}."
        )
    return True
