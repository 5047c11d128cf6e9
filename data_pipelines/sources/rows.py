"""Examples as a source has them: text not yet tokenized, images not yet decoded."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from etils import epath
from jaxtyping import Float

from data_pipelines.dataset import IMAGE_TEXT, Task
from data_pipelines.errors import UserError

SPLITS = ("train", "val", "test")
MAX_NAME_CHARACTERS = 1000  # Of an id or a label.
_LISTED_ROWS = 50


@dataclasses.dataclass(frozen=True)
class Row:
    where: str  # The file and row, for messages.
    id: str
    text: str | None = None
    image: str | bytes | None = None  # A path, or the content of an image file.
    labels: tuple[str, ...] | None = None  # Class names; None if the row has no label.
    item: str = ""  # What the row shares its missing case with, if not only itself.
    features: Mapping[str, Float[np.ndarray, "frames channels"]] = dataclasses.field(
        default_factory=dict
    )
    file: str = ""  # A file read for this row that is neither its image nor in `Source.files`.
    problem: str = ""  # Why the row cannot be used.
    is_empty: bool = False  # It only keeps its place among the rows to predict.
    choices: tuple[str, ...] = ()  # The candidates of a multiple-choice question.
    subtitles: str = ""  # Part of the text modality.
    kind: str = ""  # The type of the question.
    feature_files: tuple[str, ...] = ()
    flaw: str = ""  # Why some of its features cannot be used.
    recordings: tuple[str, ...] = ()  # What it may share with other rows, such as a video.


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows that a source has for one split. Each call of `rows` streams them anew."""

    description: str  # Without the folder, which may move.
    rows: Callable[[], Iterator[Row]]


@dataclasses.dataclass(frozen=True)
class Source:
    """A dataset as downloaded. Making one only looks at which files there are."""

    parts: Mapping[str, Part]  # By split. An absent or empty val or test is taken from train.
    files: Sequence[epath.Path]  # The rows are read again when one of these changes.
    task: Task | None = None  # None: it follows from the labels.
    modalities: tuple[str, ...] = IMAGE_TEXT
    # An answer that is no class is dropped in training and counts as missed elsewhere.
    open_ended: bool = False
    notes: Callable[[], list[str]] = list  # How the rows were read; complete once they all are.
    unread: tuple[str, ...] = ()  # Sentences that list the files which were passed over.


def mark_repeated_ids(rows: Iterable[Row]) -> Iterator[Row]:
    seen = set()
    for row in rows:
        if not row.problem:
            if row.id in seen:
                row = dataclasses.replace(row, problem=f"an earlier row has its id {row.id!r}")
            seen.add(row.id)
        yield row


class BadRows:
    """Gathers every unusable row, so that a user can mend them all in one go."""

    def __init__(self, policy: str) -> None:
        self.policy = policy
        self.messages: dict[str, None] = {}  # In order, and a film's poster once for all its plots.

    def add(self, where: str, cause: str) -> None:
        self.messages[f"{where}: {cause}"] = None

    @property
    def fatal(self) -> bool:
        return bool(self.messages) and self.policy == "error"

    def settle(self) -> None:
        """Raises the error or, under a lenient policy, says what was done."""
        if self.fatal:
            raise UserError(
                f"{self.listing()}\nMend them, or set data.bad_rows to 'skip' to leave such rows "
                "out, or to 'missing' to count a bad image, text or array as a missing modality."
            )
        if self.messages:
            logging.getLogger(__name__).info(
                "With data.bad_rows=%s: %s", self.policy, self.listing()
            )

    def listing(self) -> str:
        messages = list(self.messages)
        count = "1 bad row" if len(messages) == 1 else f"{len(messages):,} bad rows"
        lines = [f"{count}:", *messages[:_LISTED_ROWS]]
        if len(messages) > _LISTED_ROWS:
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", errors="replace", prefix="bad-rows-", delete=False
            ) as file:
                file.writelines(f"{message}\n" for message in messages)
            lines.append(f"... and {len(messages) - _LISTED_ROWS:,} more; {file.name} lists all.")
        return "\n  ".join(lines)
