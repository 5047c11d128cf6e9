"""`predict`: predictions as a CSV file, or for one example on the console."""

import itertools
from collections.abc import Iterable, Iterator

from data_pipelines import files
from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.inputs import read_inputs
from data_pipelines.spreadsheet import write_csv
from mmprompt_jax.evaluation.predictor import CHUNK, Predictions, Predictor

SHOWN_CLASSES = 5


def predict_table(predictor: Predictor, table: str, output: str, split: str | None = None) -> None:
    """Writes one row for each row of the table, in order."""
    if files.resolve(output) == files.resolve(table):
        raise UserError(f"--output would overwrite the input, {table}.")
    run = predictor.run
    inputs = read_inputs(table, run.manifest.settings.data, run.preprocessor, split)
    write_csv(output, _header(predictor), _stream(predictor, inputs))


def predict_one(
    predictor: Predictor, image: str | None, text: str | None, output: str | None
) -> str:
    """Returns the prediction and the likeliest classes as text."""
    predictions = predictor.predict(images=[image], texts=[text])
    ((case, label, *probabilities),) = _rows(predictor, predictions)
    if output:
        write_csv(output, _header(predictor), [["1", case, label, *probabilities]])
    ranked = sorted(zip(probabilities, predictor.classes, strict=True), reverse=True)
    lines = [f"  {p:.4f}  {name}" for p, name in ranked[:SHOWN_CLASSES]]
    return "\n".join([f"{label or 'No class reaches its threshold'} ({case})", *lines])


def _header(predictor: Predictor) -> list[str]:
    return ["id", "case", "prediction", *(f"p_{name}" for name in predictor.classes)]


def _rows(predictor: Predictor, predictions: Predictions) -> Iterator[list]:
    separator = predictor.run.manifest.settings.data.label_separator
    columns = predictions.cases, predictions.labels, predictions.probabilities.tolist()
    for case, label, probabilities in zip(*columns, strict=True):
        shown = separator.join(label) if isinstance(label, list) else label
        yield [case, shown, *(float(f"{p:.7g}") for p in probabilities)]


def _stream(predictor: Predictor, inputs: Iterable[tuple[str, Example | None]]) -> Iterator[list]:
    inputs = iter(inputs)
    skipped = ["skipped", "", *[""] * len(predictor.classes)]
    while chunk := list(itertools.islice(inputs, CHUNK)):
        examples = (example for _, example in chunk if example is not None)
        rows = _rows(predictor, predictor.predict_examples(examples))
        for name, example in chunk:
            yield [name, *(skipped if example is None else next(rows))]
