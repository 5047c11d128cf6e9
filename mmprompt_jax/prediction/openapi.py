"""Writes the server's OpenAPI document, from which the page also learns of the model."""

from typing import Any

import pydantic

from data_pipelines.inputs import Input
from data_pipelines.modalities import table
from data_pipelines.modalities.columns import Column
from mmprompt_jax.evaluation import gains
from mmprompt_jax.prediction import schema
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.prediction.protocol import Limits
from mmprompt_jax.tasks import objectives

_OFFERED_COVERAGES = (0.5, 0.8, 0.9, 0.95, 0.99)
_HEALTH_OPERATION = {
    "summary": "Health",
    "description": "Says whether the model has been compiled, and so can answer requests.",
    "operationId": "health_health_get",
    "responses": {
        "200": {"description": "Ready.", "content": {"application/json": {"schema": {}}}},
        "503": {"description": "Still compiling."},
    },
}


def document(predictor: Predictor, limits: Limits) -> dict[str, Any]:
    """Returns the content of `/openapi.json` for one model."""
    return {
        "openapi": "3.1.0",
        "info": {"title": "mmprompt", "version": "0.1.0"},
        "paths": {
            "/health": {"get": _HEALTH_OPERATION},
            "/predict": {"post": _predict_operation(predictor, limits)},
        },
    }


def _predict_operation(predictor: Predictor, limits: Limits) -> dict[str, Any]:
    """Returns the OpenAPI description of `/predict` for one model."""
    description = predictor.description
    refusal_causes = {
        "400": "The body is not JSON.",
        "408": f"The body took over {limits.body_seconds:g} s.",
        "413": (
            f"Over {limits.body_bytes:,} bytes, {limits.values:,} values or {limits.rows:,} "
            f"rows, an image of over {limits.pixels:,} pixels, or too large a file to decode."
        ),
        "422": "Bad input, or a coverage that the model cannot promise. Rows count from 0.",
        "503": f"Still compiling, or busy with {limits.requests} requests.",
    }
    responses = {"200": _body("One for each row, in order.", schema.reply_model(description))}
    for status, cause in refusal_causes.items():
        responses[status] = _body(cause, schema.RefusalBody)
    request_model = schema.request_model(description, schema.row_model(description), limits.rows)
    request_body = _body("An empty or absent cell is missing.", request_model)
    return {
        "summary": "Predict",
        "description": "Predicts each row, and if asked says how sure, why, and what to collect.",
        "operationId": "predict_predict_post",  # Generated clients name their methods by these.
        "requestBody": request_body | {"required": True},
        "responses": responses,
        "x-model": _model_for_page(predictor, limits),
    }


def _body(description: str, model: type[pydantic.BaseModel]) -> dict[str, Any]:
    """Returns the OpenAPI description of a JSON body."""
    content = {"application/json": {"schema": schema.json_schema(model)}}
    return {"description": description, "content": content}


def _model_for_page(predictor: Predictor, limits: Limits) -> dict[str, Any]:
    """Returns what the page needs to describe the model, build its form and word its answers."""
    description = predictor.description
    task = description.task
    names = description.preprocessor.names
    kinds = {entry.name: entry.kind for entry in description.data.all_inputs(names)}
    inputs = [Input(name, kinds[name], description.columns[name]) for name in names]
    question = []
    if task.choices:
        question.append(Input("Candidate answers", "candidate", task.classes))
    if "subtitles" in schema.question_columns(description):
        question.append(Input("subtitles", "text", ("subtitles",)))
    classes = objectives.class_names(task)
    return {
        "task": task.kind,
        "target": description.data.columns.label,
        "classes": [{"name": name, "label": description.labels[name]} for name in classes],
        "spread": task.spread,
        "inputs": [_box(entry, description) for entry in inputs],
        "question": [_box(entry, description) for entry in question],
        "untrained_cases": description.untrained_cases,
        "knows_prior": predictor.statistics.prior_logits is not None,
        "coverages": [each for each in _OFFERED_COVERAGES if each <= predictor.highest_coverage],
        "gain_meaning": gains.MEANING[task.kind],
        "max_body_bytes": limits.body_bytes,
    }


def _box(entry: Input, description: ModelDescription) -> dict[str, Any]:
    """Returns one box of the form: its name, its kind, and what each of its columns holds."""
    preprocessor = description.preprocessor
    hints = [""] * len(entry.columns)
    if entry.kind == "table":
        assert preprocessor.rules
        fitted = dict(preprocessor.rules.fitted)[entry.name]
        hints = [_cell_in_words(column) for column in table.schema_of(fitted).columns]
    elif entry.kind == "features":
        (spec,) = [each.spec for each in preprocessor.modalities if each.name == entry.name]
        assert spec
        hints = [f"{spec.width:,} numbers, with commas between them"]
    pairs = zip(entry.columns, hints, strict=True)
    columns = [{"name": column, "holds": hint} for column, hint in pairs]
    return {"name": entry.name, "kind": entry.kind, "columns": columns}


def _cell_in_words(column: Column) -> str:
    """Returns what a table's column holds. Its categories are training data, and stay unsaid."""
    if column.knots and column.kind == "category":  # Schemas of version 1 have no kinds.
        return ""
    return "Yes or no" if column.kind == "flag" else f"A {column.kind}"
