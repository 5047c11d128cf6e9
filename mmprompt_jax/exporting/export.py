"""`export`: writes the folder, and checks it against the run before it counts as an export."""

import dataclasses
import importlib.util
import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import safetensors.numpy
from etils import epath

from data_pipelines import progress
from data_pipelines.batching.auxiliary_inputs import AuxiliaryInputsCollator
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Dataset, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from mmprompt_jax.config import Settings
from mmprompt_jax.engine import portable
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.exporting import card, check, destination, int8_score, programs
from mmprompt_jax.exporting.destination import Draft
from mmprompt_jax.exporting.int8_score import Int8Score
from mmprompt_jax.prediction import architecture, export_format
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.export_format import MANIFEST
from mmprompt_jax.prediction.from_export import ExportPredictor
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.pretrained.parts import Backbone
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

FORMATS = ("jax", "onnx")
# It asks for an older Orbax than ours, which it never imports, so it is installed by itself.
CONVERTER = "jax2onnx==0.20.0"
_ONNX_MODULES = ("jax2onnx", "onnx", "onnx_ir", "onnxruntime")

# With these settings the programs run on any platform.
_PORTABLE_SETTINGS = {
    "runtime.precision": "float32",
    "runtime.attention": "plain",
    "runtime.fsdp": 1,
}


class Report(NamedTuple):
    """Says how close an export is to its run."""

    difference: float  # The largest on made-up rows, before any quantising.
    int8_score: Int8Score | None = None


def export(
    workdir: epath.PathLike,
    output: epath.PathLike,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    keep_rows: bool = False,
    format: str = "jax",
    int8: bool = False,
) -> Report:
    """Writes a run as a folder that predicts by itself, and checks that folder against the run.

    Args:
        workdir: The folder of the run.
        output: The folder to write, which must be new, empty, or left by an export that was killed.
        overrides: Settings to change, by dotted key, such as a "backbone.name" that has moved.
        trust_code: Allows the run to import the user's own code that it names.
        keep_rows: Allows the export of a model that holds training rows.
        format: "jax", or "onnx" for ONNX Runtime.
        int8: Quantises the encoders of an ONNX export, and scores it on the validation rows.

    Raises:
        UserError: If the run cannot be exported, or the export fails its check. Whatever had been
            written is then removed.
    """
    _check_format(format, int8)
    run_folder = RunFolder(workdir)
    folder = RunFolder(output)
    if run_folder.has(MANIFEST):
        raise UserError(
            f"{run_folder.path} is an export already. Copy it, or export its run again."
        )
    destination.check(folder)
    overrides = {**(overrides or {}), **_PORTABLE_SETTINGS}
    run_manifest = trained.read_manifest(run_folder, overrides, trust_code)
    if not keep_rows:
        _refuse_training_rows(run_manifest.settings)
    processes.use_compilation_cache(run_manifest.settings.runtime)
    resources = Resources()
    run = trained.open_run(run_folder, run_manifest, resources, jax.local_devices()[:1])
    backbone = resources.pretrained(run_manifest.settings, run_manifest.backbone).backbone
    dataset = int8_score.validation_data(run, resources) if int8 else None
    model = RunPredictor(run)
    description = _portable_description(model)
    tokenizer_files: dict[str, bytes] = {}
    entries = {
        "description": export_format.to_json(description, tokenizer_files),
        "tower_reuse": export_format.to_json(model.tower_reuse, tokenizer_files),
    }

    with destination.writing(folder):
        draft = Draft(folder, entries)
        draft.write(tokenizer_files.items())
        draft.write([(export_format.STATISTICS, _statistics_file(model.statistics))])
        if format == "onnx":
            report = _write_graphs(draft, model, description, dataset)
        else:
            report = _write_programs(draft, model, description, backbone)
        draft.write(card.files(run, backbone, format, report.int8_score))
        draft.finish()
    return report


def _check_format(format: str, int8: bool) -> None:
    """Raises a `UserError` if there is no such format, or the packages that write it are absent."""
    if format not in FORMATS:
        raise UserError(f"The format must be {' or '.join(FORMATS)}, not {format!r}.")
    if int8 and format != "onnx":
        raise UserError("Only ONNX Runtime is faster in int8, so --int8 needs --format=onnx.")
    if format == "onnx" and not all(map(importlib.util.find_spec, _ONNX_MODULES)):
        raise UserError(
            "--format=onnx needs a converter. In the clone of mmprompt-jax, install it with:\n"
            f'pip install ".[onnx]" && pip install --no-deps {CONVERTER}'
        )


def _write_programs(
    draft: Draft, predictor: RunPredictor, description: ModelDescription, backbone: Backbone
) -> Report:
    """Writes the weights and the programs of an export for JAX, and checks them."""
    draft.entries |= {"format_version": export_format.VERSION, "jax": jax.__version__}
    draft.write(_program_files(predictor, backbone, description))
    return Report(check.checked_difference(predictor, ExportPredictor(draft.open(), {})))


def _write_graphs(
    draft: Draft, predictor: RunPredictor, description: ModelDescription, dataset: Dataset | None
) -> Report:
    """Writes and checks the graphs for ONNX Runtime. Given a dataset to score, it quantises them.

    Only float32 graphs can match the run closely enough to show a fault, so they come first.
    """
    # Imported late, since they need the optional packages.
    from mmprompt_jax.exporting.onnx.graphs import Graphs
    from mmprompt_jax.prediction.from_onnx import OnnxPredictor

    logger.info("Converting the model to ONNX.")
    graphs = Graphs.of(predictor, description)
    options = {"int8": False, "any_length": graphs.any_length}
    draft.entries |= {"format_version": export_format.ONNX_VERSION, "onnx": options}
    draft.write(graphs.files())
    exported = OnnxPredictor(draft.open(), {})
    # A fault in converting might show only where several rows are computed together.
    difference = check.checked_difference(
        predictor, exported, check.ONNX_TOLERANCE, exported.logits_in_one_batch
    )
    if dataset is None:
        return Report(difference)

    logger.info("Quantising the encoders, and scoring the validation rows.")
    graphs.quantise()
    options["int8"] = True
    draft.write(graphs.files())
    exported = OnnxPredictor(draft.open(), {})
    return Report(difference, int8_score.measure(predictor.run, dataset, exported))


def _refuse_training_rows(settings: Settings) -> None:
    """Raises if the model holds training rows, and says how to train one that does not."""
    methods = card.methods_with_rows(settings)
    if not methods:
        return
    lines = ["This export would hold training rows, which whoever gets it could read back."]
    for method in methods:
        remedy = f"with {method.without_rows}" if method.without_rows else "without that method"
        lines.append(f"{method.title}: {method.held_rows}. To hold none, train {remedy}.")
    lines.append("To export it all the same, give --keep-rows.")
    raise UserError("\n".join(lines))


def _portable_description(model: RunPredictor) -> ModelDescription:
    """Returns a run's description without this machine's paths, and without any user's class."""
    description = model.description
    layout: Any = description.layout
    if encoder := portable.auxiliary_encoder(model.run.engine.model):
        # The programs run the auxiliary encoder themselves, so batches carry its inputs.
        layout = AuxiliaryInputsCollator(layout.inner, **encoder.inputs)
    return dataclasses.replace(
        description,
        data=_portable_data_settings(description.data),
        layout=layout,
        task=Task(**vars(description.task)),
        preprocessor=_without_table_notes(description.preprocessor, description.data),
    )


def _portable_data_settings(data: DataSettings) -> DataSettings:
    """Returns the settings without paths, and with a user's own source replaced by a table."""
    values = {field.name: getattr(data, field.name) for field in dataclasses.fields(DataSettings)}
    values |= {"path": "", "cache_dir": "", "features": "auto", "memes_val": "", "memes_test": ""}
    if ":" in data.name:  # It names a class, as module:Class.
        values["name"] = "table"
    return DataSettings(**values)


def _without_table_notes(preprocessor: Preprocessor, data: DataSettings) -> Preprocessor:
    """Returns the preprocessor without the notes on how columns were read, which name files."""
    rules = preprocessor.rules
    assert rules
    fitted = dict(rules.fitted)
    for entry in data.modalities:
        if entry.kind == "table":
            fitted[entry.name] = json.dumps(json.loads(fitted[entry.name]) | {"notes": []})
    rules = dataclasses.replace(rules, fitted=tuple(fitted.items()))
    return dataclasses.replace(preprocessor, rules=rules)


def _program_files(
    predictor: RunPredictor, backbone: Backbone, description: ModelDescription
) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each file that only an export for JAX has."""
    run = predictor.run
    model = run.engine.model
    reuse = predictor.tower_reuse
    group, length = description.lengths[0]
    any_batch = description.blank(Shape(group, 1, length))
    weights, unused = programs.final_weights(model, run.params, any_batch)
    yield export_format.WEIGHTS, safetensors.numpy.save(weights)
    all_programs = export_format.programs_of(description, reuse)
    for program in progress.Bar("Exporting", all_programs, unit="programs"):
        batch = description.blank(Shape(program.group, 1, program.length))
        if reuse and program.reuses_towers:
            batch = reuse.with_outputs(batch)
        yield program.file_name, programs.program(model, weights, unused, batch, program.tower)
    if stored_architecture := architecture.to_json(run.manifest.settings, backbone, model, unused):
        yield export_format.ARCHITECTURE, stored_architecture


def _statistics_file(statistics: RowStatistics) -> bytes:
    """Returns the content of statistics.json, and warns if it cannot give sets or gains."""
    if statistics.conformal is None:
        logger.warning(
            "The export will give no coverage and no gains. %s", statistics.why_not_fitted
        )
    return json.dumps(statistics.to_json()).encode()
