"""The commands `predict`, `explain` and `embed`: a file for a table, or lines for one example."""

import functools
import io
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipelines import progress
from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.preprocess import EncodedRow
from data_pipelines.reading import open_inputs, read_inputs
from mmprompt_jax.prediction import arguments, one_example, prediction_files
from mmprompt_jax.prediction.chunks import CHUNK
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_Answer = Callable[[Iterable[EncodedRow]], prediction_files.Answers]


def predict_table(
    predictor: Predictor,
    table: str,
    output: str,
    split: str | None = None,
    features: str | None = None,
    coverage: float | None = None,
    explain: bool = False,
) -> None:
    """Writes a file with the prediction for each row of a table, in order.

    Args:
        predictor: The model.
        table: The path of the table.
        output: The path of the file, whose suffix names its format.
        split: Keeps only the rows whose split column names this split.
        features: The feature files, as NAME=PATH between commas. None looks beside the table.
        coverage: Adds sets or intervals that hold the truth this often.
        explain: Adds the inputs' effects and gains.
    """
    answer = _answering(predictor, coverage, explain)
    title = "Explaining" if explain else "Predicting"
    with _read_table(predictor, table, split, features, title) as rows:
        columns = list(answer([]).to_dict())
        chunks = _answer_in_chunks(answer, rows)
        prediction_files.write(output, predictor.description, columns, chunks)


def embed_table(
    predictor: Predictor, table: str, output: str, split: str | None, features: str | None
) -> None:
    """Writes a .npz file with the `ids` and the `embeddings` of a table's rows, in order.

    The embedding of a row that was skipped is NaN. The arguments are those of `predict_table`.
    """
    ids: list[str] = []
    noted_rows = _NotedRows()

    def examples(rows: Iterable[tuple[str, EncodedRow]]) -> Iterator[Example | None]:
        for row_id, row in rows:
            ids.append(row_id)
            noted_rows.add(row_id, row)
            yield row.example
        noted_rows.log()

    with _read_table(predictor, table, split, features, "Embedding") as rows:
        embeddings = predictor.embed_examples(examples(rows))
    content = io.BytesIO()
    np.savez(content, ids=np.array(ids), embeddings=embeddings)
    path = files.resolve(output)
    RunFolder(path.parent).write_bytes(path.name, content.getvalue())


def predict_one(
    predictor: Predictor,
    image: str | None,
    text: str | None,
    output: str | None,
    features: str | None = None,
    choices: Sequence[str] | None = None,
    cells: Mapping[str, str] | None = None,
    coverage: float | None = None,
    explain: bool = False,
) -> str:
    """Returns lines of text with one example's prediction, its likeliest classes and its notes.

    Args:
        predictor: The model.
        image: The path of the example's image, for a model with one image input.
        text: The example's text, for a model with one text input.
        output: Where to write the prediction as a file too, if anywhere.
        features: The example's .npy files, as NAME=PATH between commas.
        choices: The candidates of a multiple-choice question.
        cells: Any of the example's cells, each by its column or by the name of its input.
        coverage: Adds a set or an interval that holds the truth this often.
        explain: Adds the inputs' effects and gains.
    """
    answer = _answering(predictor, coverage, explain)
    description = predictor.description
    feature_names = [spec.name for spec in description.features]
    feature_paths = feature_files.paths_in_flag(features or "", feature_names)
    cells_by_input: dict[str, Sequence[Any]] = {**description.reader.cells_of_named(cells or {})}
    for name, value in arguments.values_by_input(description, image, text, feature_paths):
        is_new_input = name in description.reader.inputs and name not in cells_by_input
        if is_new_input:
            cells_by_input[name] = description.reader.cells_of_value(name, value)
        elif name in cells_by_input or value.strip():  # An empty flag may name any input.
            raise arguments.unknown_input(description, name)
    try:
        row = predictor.encode_cells(cells_by_input, choices)
    except UserError as error:
        raise UserError(f"The example cannot be used: {error}.") from None

    answers = answer([row])
    if output:
        prediction_files.write(output, description, list(answers.to_dict()), [(["1"], answers)])
    return one_example.describe(description, answers, coverage)


def _answering(predictor: Predictor, coverage: float | None, explain: bool) -> _Answer:
    """Returns the function that predicts or explains rows, once the coverage has been checked."""
    predictor.check_coverage(coverage)
    method = predictor.explain_rows if explain else predictor.predict_rows
    return functools.partial(method, coverage=coverage)


def _read_table(
    predictor: Predictor, table: str, split: str | None, features: str | None, title: str
) -> progress.Bar[tuple[str, EncodedRow]]:
    """Opens a table at once, and returns a progress bar that yields its rows' ids and examples."""
    description = predictor.description
    opened = open_inputs(
        table, description.data, description.features, description.task.choices, features
    )
    rows = read_inputs(opened, description.data, predictor.preprocessor, split)
    return progress.Bar(title, rows, total=functools.partial(opened.count_rows, split))


class _NotedRows:
    """Counts a table's rows that have notes, so that nobody overlooks them in a long file."""

    def __init__(self) -> None:
        self._count = 0
        self._first = ""

    def add(self, row_id: str, row: EncodedRow) -> None:
        """Counts the row if it has notes."""
        if row.notes:
            self._count += 1
            self._first = self._first or f"The first has the id {row_id!r}: {row.notes}."

    def log(self) -> None:
        """Logs the count and the first row's notes, if any row has notes."""
        if self._count:
            logger.info("Rows with notes: %s. %s", f"{self._count:,}", self._first)


def _answer_in_chunks(
    answer: _Answer, rows: Iterable[tuple[str, EncodedRow]]
) -> Iterator[prediction_files.Chunk]:
    """Yields the ids and the answers of a few rows at a time."""
    rows = iter(rows)
    noted_rows = _NotedRows()
    while chunk := list(itertools.islice(rows, CHUNK)):
        yield [row_id for row_id, _ in chunk], answer(row for _, row in chunk)
        for row_id, row in chunk:
            noted_rows.add(row_id, row)
    noted_rows.log()
