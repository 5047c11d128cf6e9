"""The pydantic models of `/predict`, made for one trained model's columns and classes.

They check the form of a request and give the OpenAPI schema. What a cell means is left to the row
reader, as on every other route. No value of a request is ever used as a path or an address.
"""

import base64
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, SkipValidation

from data_pipelines.errors import suggest
from data_pipelines.formats.tables import column_key
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.text import Text
from mmprompt_jax.evaluation.gains import MEANING as GAIN_MEANING
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.tasks import objectives

# Columns of these names or roles are ignored, so that a table's row can be sent as it is.
_IGNORED_COLUMNS = ("id", "label", "split")
_IGNORED_ROLES = (*_IGNORED_COLUMNS, "group", "time", "weight")
_BASE64_PIECE = 2**18  # In characters. Other threads can run between two pieces.
_MAX_QUOTED_NAME = 80  # In characters.

# The row reader checks these two kinds of cell, so their types only describe them.
_TextCell = Annotated[SkipValidation[str | None], Field(description="Text")]
_TableCell = Annotated[
    SkipValidation[str | float | bool | None], Field(description="A number or a category")
]
_Coverage = Annotated[float, Field(strict=True, gt=0, lt=1)]
_COVERAGE_DESCRIPTION = "Adds a set or an interval that holds the truth in this share of the rows"
_EXPLAIN_DESCRIPTION = "Adds each input's effect, and the expected gain from each absent one"


class RefusalBody(pydantic.BaseModel):
    """Says why a request was refused, and which row is at fault if one is."""

    detail: str
    row: int | None


def question_columns(description: ModelDescription) -> list[str]:
    """Returns the columns that hold no input: those of the candidates, and the subtitles."""
    columns = list(description.task.classes[: description.task.choices])
    if "subtitles" in description.data.slots:
        columns.append("subtitles")
    return columns


def row_model(description: ModelDescription) -> type[pydantic.BaseModel]:
    """Returns the model of one row, whose fields have the columns' names as their aliases.

    Its validation takes as context the columns to leave out, which are those of hidden inputs.
    """
    cell_types: dict[str, Any] = {}
    for modality in description.preprocessor.modalities:
        for column in description.columns.get(modality.name, ()):
            # If any of a column's inputs could take a text for a path, its check has to prevail.
            if column not in cell_types or isinstance(modality, Media):
                cell_types[column] = _cell_type(description, modality, column)
    for column in question_columns(description):
        cell_types.setdefault(column, _TextCell)

    spellings: dict[str, list[str]] = {}  # Two inputs may spell one column differently.
    for column in cell_types:
        spellings.setdefault(column_key(column), []).append(column)
    role_columns = [getattr(description.data.columns, role) for role in _IGNORED_ROLES]
    ignored_keys = {column_key(name) for name in (*_IGNORED_COLUMNS, *role_columns) if name}

    def match_columns(row: Any, info: pydantic.ValidationInfo) -> dict[str, Any]:
        return _cells_by_column(row, spellings, ignored_keys, left_out=info.context or ())

    validators = {"match_columns": pydantic.model_validator(mode="before")(match_columns)}
    return _model_with_keys("Row", cell_types, default=None, __validators__=validators)


def request_model(
    description: ModelDescription, row: type[pydantic.BaseModel], max_rows: int
) -> type[pydantic.BaseModel]:
    """Returns the model of a request's body.

    It leaves the rows unchecked, so that they can be checked, and their files decoded, one by one.
    """
    rows = list[SkipValidation[row]]  # type: ignore[valid-type]
    hidden_inputs = list[Literal[description.preprocessor.names]]  # type: ignore[name-defined]
    return pydantic.create_model(
        "Request",
        __config__=pydantic.ConfigDict(extra="forbid"),
        rows=(rows, Field(min_length=1, max_length=max_rows)),
        hide=(hidden_inputs, Field([], description="The inputs to leave out of every row")),
        coverage=(_Coverage | None, Field(None, description=_COVERAGE_DESCRIPTION)),
        explain=(pydantic.StrictBool, Field(False, description=_EXPLAIN_DESCRIPTION)),
    )


def reply_model(description: ModelDescription) -> type[pydantic.BaseModel]:
    """Returns the model of the reply to a request that was not refused."""
    kind = description.task.kind
    classes = objectives.class_names(description.task)
    inputs = description.preprocessor.names
    case_name: Any = Literal[(*description.case_names, "skipped")]
    input_name: Any = Literal[inputs]
    label: Any = float if kind == "regression" else Literal[tuple(description.labels.values())]
    prediction: Any = list[label] if kind == "multi_label" else label

    # A skipped row has null in each field that allows it, and nothing in each object.
    fields: dict[str, Any] = {
        "case": case_name,
        "prediction": prediction | None,
        "probabilities": _model_with_keys("Probabilities", dict.fromkeys(classes, float), None),
        "notes": (str, Field(description="What was cut, unseen, unreadable or far out of range")),
    }
    if kind == "regression":
        fields["low"] = _given_with("coverage", float | None, "the interval's lower end")
        fields["high"] = _given_with("coverage", float | None, "the interval's upper end")
    else:
        fields["set"] = _given_with("coverage", list[label] | None, "classes, the likeliest first")
        fields["explained"] = _given_with("explain", label | None, "the class that is explained")
    effects = _model_with_keys("Effects", dict.fromkeys(inputs, float), None)
    gains = _model_with_keys("Gains", dict.fromkeys(inputs, float | None), None)
    quantity = "the prediction" if kind == "regression" else "that class's probability"
    fields |= {
        "prior": _given_with("explain", float | None, f"{quantity} with no input"),
        "effects": _given_with("explain", effects, f"what each input adds to {quantity}"),
        "gains": _given_with("explain", gains, f"for each absent input, {GAIN_MEANING[kind]}"),
        "collect": _given_with("explain", input_name | None, "the input with the most gain"),
    }
    answer: Any = pydantic.create_model("Answer", **fields)
    return pydantic.create_model("Reply", predictions=list[answer])


def _given_with(option: str, annotation: Any, meaning: str) -> tuple[Any, Any]:
    """Returns the definition of a field that an answer has only if the request has this option."""
    return annotation, Field(None, description=f'With "{option}": {meaning}')


def json_schema(model: type[pydantic.BaseModel]) -> dict[str, Any]:
    """Returns a model's JSON schema with its references written out.

    pydantic's references point at the root of the schema, and would point nowhere once the schema
    is a part of the OpenAPI document.
    """
    schema = model.model_json_schema(union_format="primitive_type_array")
    definitions = schema.pop("$defs", {})

    def written_out(part: Any) -> Any:
        """Returns a part of the schema with each "$ref" replaced by what it refers to."""
        if isinstance(part, list):
            return [written_out(item) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(part.get("$ref"), str):
            beside = {key: item for key, item in part.items() if key != "$ref"}
            return written_out(definitions[part["$ref"].removeprefix("#/$defs/")]) | beside
        return {key: written_out(item) for key, item in part.items()}

    return written_out(schema)


def _model_with_keys(
    name: str, types: Mapping[str, Any], default: Any = ..., **options: Any
) -> type[pydantic.BaseModel]:
    """Returns the model of a JSON object whose keys need not be valid names in Python."""
    fields: dict[str, Any] = {
        f"field_{number}": (annotation, Field(default, alias=key, title=key))
        for number, (key, annotation) in enumerate(types.items())
    }
    return pydantic.create_model(name, **options, **fields)


def _cells_by_column(
    row: Any,
    spellings: Mapping[str, list[str]],
    ignored_keys: Collection[str],
    left_out: Collection[str],
) -> dict[str, Any]:
    """Returns a row's cells under the model's names for their columns, matched as a table's are.

    Args:
        row: The row as it was sent.
        spellings: The model's names for each `column_key`.
        ignored_keys: The keys of columns that may be sent though the model does not read them.
        left_out: The columns whose cells are dropped.

    Raises:
        ValueError: If the row is no object, or has an unknown or a repeated column.
    """
    if not isinstance(row, dict):
        raise ValueError("it is not {COLUMN: value}")
    cells = {}
    seen_keys = set()
    for name, cell in row.items():
        key = column_key(name)
        quoted = name[:_MAX_QUOTED_NAME]
        # An unknown column is refused, since a typo would otherwise pass for a missing input.
        if key not in spellings and key not in ignored_keys:
            known = [columns[0] for columns in spellings.values()]
            raise ValueError(f"there is no column {quoted!r}. {suggest(quoted, known)}")
        if key in seen_keys:
            raise ValueError(f"it has the column {quoted!r} twice")
        seen_keys.add(key)
        for column in spellings.get(key, ()):
            if column not in left_out:
                cells[column] = cell
    return cells


def _cell_type(description: ModelDescription, modality: Modality, column: str) -> Any:
    """Returns the annotated type of the cells in one column of an input."""
    missing = description.reader.missing

    def check_features(cell: Any) -> Any:
        if not (isinstance(cell, list) or missing.is_missing(cell, column)):
            raise ValueError(f"its {modality.name} must be a list of numbers, or of such lists")
        return cell

    def decode_file(cell: Any) -> Any:
        return cell if missing.is_missing(cell, column) else _decode_base64(cell, modality.name)

    if isinstance(modality, Features):
        assert modality.spec
        width = modality.spec.width
        frame = Annotated[list[float], Field(min_length=width, max_length=width)]
        return Annotated[
            Any,
            pydantic.PlainValidator(check_features, list[float | frame] | None),
            Field(description=f"{width} numbers as [0.1, ...], or a list of such frames"),
        ]
    if isinstance(modality, Media):
        return Annotated[
            Any,
            pydantic.PlainValidator(decode_file, str | None),
            Field(description="A file", json_schema_extra={"contentEncoding": "base64"}),
        ]
    return _TextCell if isinstance(modality, Text) else _TableCell


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + _BASE64_PIECE] for start in range(0, len(text), _BASE64_PIECE))


def _decode_base64(cell: Any, input_name: str) -> bytes:
    """Returns the content of a file that is given in base64, or as a browser's data URL."""
    try:
        encoded = cell.rpartition(";base64,")[2]
        compact = "".join("".join(piece.split()) for piece in _pieces(encoded))
        return b"".join(base64.b64decode(piece, validate=True) for piece in _pieces(compact))
    except (AttributeError, ValueError):
        raise ValueError(
            f"its {input_name} must be a file's content in base64, not a path or an address"
        ) from None
