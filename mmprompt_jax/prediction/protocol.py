"""What `/predict` takes: from a request's body to its encoded rows, within the server's limits."""

import contextlib
import dataclasses
import json
import logging
import threading
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pydantic

from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.formats import allowance
from data_pipelines.formats.cells import BadCell, text_in
from data_pipelines.formats.tables import column_key
from data_pipelines.modalities import images, text
from data_pipelines.modalities.modality import Media
from data_pipelines.modalities.preprocess import EncodedRow
from mmprompt_jax.prediction import schema, shapley
from mmprompt_jax.prediction.answers import Options
from mmprompt_jax.prediction.memory_budget import NEGLIGIBLE_BYTES, RequestMemory, TooLarge
from mmprompt_jax.prediction.predictor import Predictor

logger = logging.getLogger(__name__)

# A request goes through the model in chunks, so that it neither fills the memory with decoded
# files nor makes other requests wait for all of it. Here and below, a row to explain counts once
# for each subset of its inputs that the model is run on, and so do its bytes.
CHUNK_ROWS = 16
CHUNK_BYTES = 2**24
# A small request has a short forward pass: a few rows, whose arrays hold at most 30 s of sound.
_SMALL_ROWS = 4
_SMALL_BYTES = 2**21

# What a request takes of the server's memory, at most.
_BYTES_PER_VALUE = 80  # A Python object and the reference to it.
_BYTES_PER_FILE_CHARACTER = 4  # The copies made in decoding base64.
_BYTES_PER_TEXT_CHARACTER = 700  # In the tokenizer.
_BYTES_PER_EXAMPLE = 2**20  # Of those that wait in a chunk for the rest of it.


@dataclasses.dataclass(frozen=True)
class Limits:
    """Holds the server's limits on requests."""

    body_bytes: int = 32 * 10**6
    requests: int = 64  # Being read or answered at once.
    rows: int = 1024  # In one request.
    body_seconds: float = 60  # For a body to arrive.
    pixels: int = 64 * 10**6  # Of one image. Phones give up to 50 million unless told otherwise.
    memory_bytes: int = 2000 * 10**6  # For the bodies and decoded files of all requests together.

    @property
    def values(self) -> int:
        """Returns the most JSON values in a body. No other thread runs while they are parsed."""
        return max(self.body_bytes // 8, 10**6)


class Chunk(NamedTuple):
    """Holds consecutive rows of one request, which go through the model together."""

    rows: list[EncodedRow]
    options: Options
    model_rows: int  # How many rows the model runs to answer them.
    is_last: bool
    is_small: bool  # Whether it belongs to a small request.


class Refusal(Exception):
    """Ends a request with an HTTP error status, and a body that gives the cause."""

    def __init__(self, status: int, cause: str, row: int | None = None):
        self.status = status
        detail = cause
        if row is not None:
            full_stop = "" if cause.endswith((".", "?")) else "."
            detail = f"Row {row}: {cause}{full_stop}"
        # A quoted name may hold half an emoji, which UTF-8 cannot encode.
        detail = detail.encode(errors="replace").decode()
        self.body = schema.RefusalBody(detail=detail, row=row).model_dump()


class RequestReader:
    """Checks the requests to one model, and encodes their rows."""

    def __init__(self, predictor: Predictor, limits: Limits):
        self._predictor = predictor
        self._description = predictor.description
        self._limits = limits
        self._row_model = schema.row_model(self._description)
        self._request_model = schema.request_model(self._description, self._row_model, limits.rows)
        self._columns = {name: field.alias for name, field in self._row_model.model_fields.items()}
        self._question_columns = schema.question_columns(self._description)
        self._parsing_large = threading.Lock()
        self._file_columns = self._column_keys(Media)
        self._image_columns = self._column_keys(images.ImageModality)

    def chunks(self, body: bytearray, memory: RequestMemory) -> Iterator[Chunk]:
        """Yields a request's encoded rows in chunks, waiting for the memory that each step takes.

        It empties `body` once that has been parsed.

        Raises:
            Refusal: If the body is bad or over a limit, or on reaching a row that is.
            Abandoned: If the client has left.
        """
        self._claim_for_parsing(body, memory)
        with self._turn_to_parse(len(body)):
            request = self._parse(body)
        body.clear()
        memory.body.shrink_to(0)
        self._check_coverage(request.coverage)
        if len(request.rows) > 1:  # A single row's images are checked as they are opened.
            for number, row in enumerate(request.rows):
                with self._working_on(row, number, memory):
                    self._check_images(row, request.hide)
        start = 0
        while start < len(request.rows):
            chunk = self._encode_chunk(request, start, memory)
            start += len(chunk.rows)
            yield chunk

    def _check_coverage(self, coverage: float | None) -> None:
        """Refuses a coverage that the model cannot promise."""
        try:
            self._predictor.check_coverage(coverage)
        except UserError as error:
            if self._predictor.statistics.conformal:
                raise Refusal(422, str(error)) from None
            logger.warning("%s", error)  # Its remedy names the run's folder, which no client needs.
            raise Refusal(
                422, "This model cannot give a coverage. The server's log says why."
            ) from None

    def _column_keys(self, kind: type) -> set[str]:
        """Returns the `column_key` of each column that a modality of this class reads."""
        return {
            column_key(column)
            for modality in self._description.preprocessor.modalities
            if isinstance(modality, kind)
            for column in self._description.columns.get(modality.name, ())
        }

    def _turn_to_parse(self, size: int) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which to parse so many bytes, for one large request at a time.

        Parsing holds the interpreter, so several at once would only make small requests wait.
        """
        return self._parsing_large if size > NEGLIGIBLE_BYTES else contextlib.nullcontext()

    def _claim_for_parsing(self, body: bytearray, memory: RequestMemory) -> None:
        """Waits for the memory that a body's content will take, or refuses too many values."""
        objects = _count_bytes(body, b"{")
        values = objects + _count_bytes(body, b",:[")  # Each value follows one of these four.
        if values > self._limits.values:
            limit = f"{self._limits.values:,} values, counted by its commas, colons and brackets"
            raise Refusal(413, f"The body has more than the limit of {limit}.")
        # One wide character makes Python store all of a text in four bytes a character.
        is_narrow = body.isascii() and not (b"\\" in body and b"\\u" in body)
        text_bytes = len(body) * (1 if is_narrow else 4)
        earlier_rows = max(objects - 2, 0)
        chunk_bytes = min(earlier_rows * _BYTES_PER_EXAMPLE, CHUNK_BYTES)
        file_bytes = len(body)
        memory.content.grow_to(text_bytes + values * _BYTES_PER_VALUE + file_bytes + chunk_bytes)
        memory.decoding.grow_to(text_bytes)  # The parser works on a decoded copy.

    @contextlib.contextmanager
    def _working_on(self, row: Any, number: int, memory: RequestMemory) -> Iterator[None]:
        """Holds the work on one row to the request's allowance, and refuses the row if it fails."""
        size = 0
        for name, cell in _texts_in(row).items():
            if column_key(name) in self._file_columns:
                size += len(cell) * _BYTES_PER_FILE_CHARACTER
            else:
                size += min(len(cell), text.MAX_CHARACTERS) * _BYTES_PER_TEXT_CHARACTER
        try:
            memory.decoding.shrink_to(0)
            memory.reserve(min(size, memory.decoding.pool.largest_claim))
            with allowance.applying(memory):
                yield
        except TooLarge as error:
            raise Refusal(413, str(error), number) from None
        except (UserError, BadCell) as error:
            raise Refusal(422, str(error).removesuffix("."), number) from None

    def _check_images(self, row: Any, hidden_inputs: Collection[str]) -> None:
        """Raises `TooLarge` if the header of one of a row's images is over the limit."""
        if self._image_columns:
            for column, cell in self._checked_cells(row, hidden_inputs).items():
                if isinstance(cell, bytes) and column_key(column) in self._image_columns:
                    images.check_header(cell)

    def _encode_chunk(self, request: Any, start: int, memory: RequestMemory) -> Chunk:
        """Encodes a request's rows from number `start` on, until a chunk is full."""
        rows = []
        model_rows = 0
        chunk_bytes = 0
        for number, row in enumerate(request.rows[start : start + CHUNK_ROWS], start):
            with self._working_on(row, number, memory):
                encoded = self._encode(row, request.hide)
            example = encoded.example or {}
            passes = self._subsets_to_run(example) if request.explain else 1
            row_bytes = passes * sum(array.nbytes for array in example.values())
            memory.decoding.resize_to(row_bytes)
            rows.append(encoded)
            model_rows += passes
            chunk_bytes += row_bytes
            if chunk_bytes >= CHUNK_BYTES or model_rows >= CHUNK_ROWS:
                break
        is_last = start + len(rows) == len(request.rows)
        is_small = max(len(request.rows), model_rows) <= _SMALL_ROWS and chunk_bytes <= _SMALL_BYTES
        return Chunk(
            rows, Options(request.coverage, request.explain), model_rows, is_last, is_small
        )

    def _subsets_to_run(self, example: Example) -> int:
        """Returns on how many subsets of an example's inputs the model is run to explain it."""
        input_count = sum(name in example for name in self._description.preprocessor.names)
        return len(shapley.subsets_of(input_count).members) - 1 if input_count else 0

    def _parse(self, body: bytes | bytearray) -> Any:
        """Returns the request with its `rows` and options, or refuses a body of another form."""
        try:
            content = json.loads(body)  # pydantic's parser would refuse half an emoji in a text.
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body is not JSON: {error}.") from None
        try:
            return self._request_model.model_validate(content)
        except pydantic.ValidationError as error:
            problems = error.errors(include_url=False)
        fields = {problem["loc"][0] if problem["loc"] else None for problem in problems}
        if not fields.issubset(self._request_model.model_fields):
            optional = '"hide", "coverage" and "explain"'
            form = '{"rows": [{COLUMN: value}]}'
            raise Refusal(422, f"The body must be {form}, and may add {optional}.")
        if problems[0]["type"] == "too_long":
            count = len(content["rows"])
            raise Refusal(413, f"There are {count:,} rows, and the limit is {self._limits.rows:,}.")
        if "rows" in fields:
            raise Refusal(422, '"rows" must be a list of one or more {COLUMN: value}.')
        if "coverage" in fields:
            raise Refusal(422, '"coverage" must be a number between 0 and 1, such as 0.9.')
        if "explain" in fields:
            raise Refusal(422, '"explain" must be true or false.')
        names = ", ".join(self._description.preprocessor.names)
        raise Refusal(422, f'"hide" must be a list of some of {names}.')

    def _checked_cells(self, row: Any, hidden_inputs: Collection[str]) -> dict[str, Any]:
        """Checks one row as it was sent, and returns its cells by column, with files as bytes."""
        shown_inputs = [name for name in self._description.columns if name not in hidden_inputs]
        used_columns = set(self._question_columns)
        for name in shown_inputs:
            used_columns.update(self._description.columns[name])
        left_out = set(self._columns.values()) - used_columns
        try:
            with self._turn_to_parse(sum(map(len, _texts_in(row).values()))):
                checked = self._row_model.model_validate(row, context=left_out)
        except pydantic.ValidationError as error:
            # Only the validators in `schema` can fail here, and each has written its message.
            raise UserError(str(error.errors()[0]["ctx"]["error"])) from None
        return {str(self._columns[field]): cell for field, cell in checked}

    def _encode(self, row: Any, hidden_inputs: Collection[str]) -> EncodedRow:
        """Returns the example of a row as it was sent, without the hidden inputs."""
        reader = self._description.reader
        shown_inputs = [name for name in reader.inputs if name not in hidden_inputs]
        cells = self._checked_cells(row, hidden_inputs)
        cells_by_input = reader.cells_of_columns(cells)
        texts = {column: text_in(cells[column], column) for column in self._question_columns}
        subtitles = texts.pop("subtitles", "")
        return self._predictor.encode_cells(
            {name: cells_by_input[name] for name in shown_inputs},
            choices=list(texts.values()),
            subtitles="" if "text" in hidden_inputs else subtitles,  # They are part of the text.
        )


def _texts_in(row: Any) -> dict[str, str]:
    """Returns the cells that are strings in a row as it was sent, which may be of any form."""
    cells = row.items() if isinstance(row, dict) else ()
    return {name: cell for name, cell in cells if isinstance(cell, str)}


def _count_bytes(body: bytearray, counted: bytes) -> int:
    """Returns how many of a body's bytes are among `counted`, and lets other threads run."""
    if len(body) <= NEGLIGIBLE_BYTES:
        return sum(map(body.count, counted))
    pieces = np.array_split(np.frombuffer(body, np.uint8), len(body) // NEGLIGIBLE_BYTES)
    return sum(int(np.count_nonzero(piece == byte)) for piece in pieces for byte in counted)
