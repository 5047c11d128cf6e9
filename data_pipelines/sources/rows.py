"""Where rows come from, and what becomes of the bad ones."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from etils import epath

from data_pipelines.dataset import Row, Task
from data_pipelines.errors import UserError

SPLITS = ("train", "val", "test")
_LISTED_ROWS = 50


class Source:
    """A dataset, ours or the user's. The fields of a user's dataclass are its settings."""

    def rows(self, split: str) -> Iterable[Row]:
        """Yields the rows of "train", "val" or "test", in the same order at each call.

        A val or test without rows is drawn from train.
        """
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Opened(Source):
    """A source with all that preparing needs. Making one only looks at which files there are."""

    splits: Mapping[str, str]  # Describes each, without the folder, which may move.
    read: Callable[[str], Iterable[Row]]
    # The rows are read again when one of these changes. Without any, they are read every time.
    files: Sequence[epath.Path]
    task: Task | None = None  # None: it follows from the labels.
    features: tuple[str, ...] = ()  # The modalities that it has beside those of the settings.
    # An answer that is no class is dropped in training and counts as missed elsewhere.
    open_ended: bool = False
    notes: Callable[[], list[str]] = list  # How the rows were read; complete once they all are.
    unread: tuple[str, ...] = ()  # Sentences that list the files which were passed over.
    key: str = ""  # What else tells its prepared data from that of other sources.

    def rows(self, split: str) -> Iterator[Row]:
        return iter(self.read(split))

    def has(self, split: str) -> bool:
        return split in self.splits and next(self.rows(split), None) is not None


def mark_repeated_ids(rows: Iterable[Row]) -> Iterator[Row]:
    seen = set()
    for row in rows:
        if not row.problem:
            if row.id in seen:
                row = row.replace(problem=f"an earlier row has its id {row.id!r}")
            seen.add(row.id)
        yield row


class BadRows:
    """Gathers every unusable row, so that a user can mend them all in one go."""

    def __init__(self, policy: str) -> None:
        self.policy = policy
        self.messages: dict[str, None] = {}  # In order, and a film's poster once for all its plots.

    def add(self, where: str, cause: str) -> None:
        if cause:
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
