"""Turns a stream of rows into examples, in parallel, under the policy for bad rows."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

from data_pipelines import parallel
from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.sources.rows import BadRows, Row


@dataclasses.dataclass(frozen=True)
class Encoded:
    row: Row
    example: Example | None  # None for a row that is left out.
    text_was_cut: bool = False
    problem: str = ""


def encode_rows(
    rows: Iterable[Row], preprocessor: Preprocessor, bad_rows: BadRows, threads: int
) -> Iterator[Encoded]:
    """Yields one result for each row, in order, and adds the problems to `bad_rows`."""
    same_image = (list(group) for _, group in itertools.groupby(rows, lambda x: x.item or object()))
    encode = functools.partial(_encode_item, preprocessor, bad_rows.policy == "missing")
    for results in parallel.ordered_map(encode, same_image, threads or parallel.cores()):
        for result in results:
            if result.problem:
                bad_rows.add(result.row.where, result.problem)
            yield result


def _encode_item(preprocessor: Preprocessor, keep_rest: bool, rows: list[Row]) -> list[Encoded]:
    pixels_of = functools.lru_cache(1)(preprocessor.pixels)  # A film's plots share a poster.

    def encode(row: Row) -> Encoded:
        if row.problem or row.is_empty:
            return Encoded(row, None, problem=row.problem)
        tokens, was_cut, image, problems = None, False, None, [row.flaw] * bool(row.flaw)
        try:
            tokens, was_cut = preprocessor.tokenize(row.text, row.choices, row.subtitles)
        except UserError as error:
            problems.append(str(error))
        try:
            image = pixels_of(row.image)
        except UserError as error:
            problems.append(str(error))
        if tokens is None and image is None and not row.features:
            empty = f"it has neither text nor {'features' if preprocessor.template else 'image'}"
            return Encoded(row, None, problem="; ".join(problems) or empty)
        if problems and not keep_rest:
            return Encoded(row, None, problem="; ".join(problems))
        example = Example(tokens, image, row.features, preprocessor.bare_tokens(row.choices))
        return Encoded(row, example, was_cut, "; ".join(problems))

    return [encode(row) for row in rows]
