"""Encodes the rows that a caller gives, as a frame, as Python values or as cells."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from data_pipelines import progress
from data_pipelines.dataset import Example, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.formats.cells import text_in
from data_pipelines.modalities.data_frames import is_frame
from data_pipelines.modalities.modality import Modality
from data_pipelines.modalities.preprocess import EncodedRow
from data_pipelines.reading import read_frame
from data_pipelines.sources.row_reader import InputCells
from mmprompt_jax.prediction import arguments, plain_tables
from mmprompt_jax.prediction.description import ModelDescription


def encode_arguments(
    description: ModelDescription,
    images: Any = None,
    texts: Any = None,
    features: Any = None,
    choices: Any = None,
    subtitles: Any = None,
    inputs: Any = None,
    folder: files.Location = ".",
) -> progress.Bar[EncodedRow]:
    """Returns a progress bar that yields the encoded rows for the arguments of `predict`."""
    is_alone = all(other is None for other in (texts, features, choices, subtitles, inputs))
    if is_alone:
        images = plain_tables.as_frame(images, description) or images
    if is_frame(images):
        if not is_alone:
            raise UserError("Give a frame alone, with all the inputs as its columns.")
        encoded = read_frame(
            images,
            description.data,
            description.preprocessor,
            description.features,
            description.task.choices,
            folder,
        )
        total = len(images) if isinstance(images, Sized) else None
        return progress.Bar("Predicting", encoded, total=total)
    if folder != ".":
        raise UserError("Only a frame takes a folder. Give these paths in full.")
    rows = arguments.rows_of(description, images, texts, features, choices, subtitles, inputs)
    return progress.Bar("Predicting", _encode_rows(description, rows), total=len(rows))


def encode_cells(
    description: ModelDescription, cells_by_input: InputCells, choices: Any, subtitles: Any
) -> EncodedRow:
    """Returns one row's arrays and notes, as `Predictor.encode_cells` describes."""
    policy = description.data.bad_rows
    row = _read(description, cells_by_input, choices, subtitles)
    encoded = description.preprocessor.interpret(row, bad_is_missing=policy == "missing")
    if encoded.problem and policy == "error":
        raise UserError(encoded.problem)
    return encoded


def encode_made_up(description: ModelDescription, values: Mapping[str, Any]) -> Example:
    """Encodes a made-up row as training would, so that even nonsense counts as an input.

    Args:
        description: The model that the row is for.
        values: Python values by input, as `samples.random_row` gives them.
    """
    encoded = description.preprocessor.encode(_read(description, *_cells_of(description, values)))
    if not encoded.example:
        raise UserError(encoded.problem)
    return encoded.example


def _encode_rows(
    description: ModelDescription, rows: Iterable[Mapping[str, Any]]
) -> Iterator[EncodedRow]:
    """Yields each row, encoded. An error names the row by its number, counted from 0."""
    for number, values in enumerate(rows):
        try:
            yield encode_cells(description, *_cells_of(description, values))
        except UserError as error:
            raise UserError(f"Example {number}: {error}.") from None


def _cells_of(
    description: ModelDescription, values: Mapping[str, Any]
) -> tuple[InputCells, Any, Any]:
    """Returns the cells, the choices and the subtitles of one of `arguments.rows_of`'s rows."""
    reader = description.reader
    cells_by_input = {name: reader.cells_of_value(name, values.get(name)) for name in reader.inputs}
    return cells_by_input, values.get(arguments.CHOICES), values.get(arguments.SUBTITLES)


def _read(
    description: ModelDescription, cells_by_input: InputCells, choices: Any, subtitles: Any
) -> Row:
    """Returns the row that these cells make, with its inputs not yet encoded."""
    inputs = description.reader.read(cells_by_input)
    return Row(
        "",
        inputs.values,
        subtitles=_checked_subtitles(description, subtitles),
        choices=_checked_choices(description, choices),
        notes=inputs.unreadable,
        flaw=inputs.flaw,
    )


def _checked_subtitles(description: ModelDescription, subtitles: Any) -> str:
    """Returns the subtitles as text, and refuses any that the model would not read."""
    if tables.is_blank(subtitles):
        return ""
    if not isinstance(subtitles, str) or "subtitles" not in description.data.slots:
        raise UserError("this model takes no such subtitles")
    return text_in(subtitles, "subtitles")


def _checked_choices(description: ModelDescription, choices: Any) -> tuple[str, ...]:
    """Returns a question's candidates, and refuses any but as many texts as the task has."""
    listed = [] if tables.is_blank(choices) else Modality("choices").listed(choices)
    count = description.task.choices
    are_texts = all(isinstance(choice, str) and choice.strip() for choice in listed)
    if len(listed) != count or not are_texts:
        raise UserError(f"this model takes {count} choices, each a text, not {listed!r:.200}")
    return tuple(text_in(choice, "choice") for choice in listed)
