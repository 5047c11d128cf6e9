"""The `data.*` config keys."""

import dataclasses
import io
import os
from typing import Literal

from data_pipelines.errors import UserError, suggest

NAMES = ("demo", "table", "mmimdb", "food101", "hateful_memes")


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's column names, matched without regard to case or spaces. "" ignores a column."""

    id: str = "id"  # Optional: rows are numbered without it.
    image: str = "image"  # A path relative to the table, or the image's bytes.
    text: str = "text"  # An empty cell is a missing modality, here and under `image`.
    label: str = "label"  # One class, or several joined by `label_separator`.
    split: str = "split"  # Says train, val or test, where one file holds all the rows.


@dataclasses.dataclass(frozen=True)
class DataSettings:
    """Where the examples are and how they are read."""

    name: str = "table"  # demo, table, mmimdb, food101 or hateful_memes.
    path: str = ""  # The folder as downloaded, or a single table.
    cache_dir: str = ""  # For prepared data; "" is $MMPROMPT_CACHE/data or ~/.cache/mmprompt/data.
    max_text_length: int = 128  # In tokens, special ones included; longer texts are cut.
    image_size: int = 0  # In pixels; 0 is the backbone's own.
    columns: Columns = Columns()  # What a table calls its columns.
    encoding: str = ""  # Of a text table; "" accepts UTF-8, UTF-16 and Windows-1252.
    task: Literal["auto", "single_label", "multi_label"] = "auto"  # auto goes by a table's labels.
    label_separator: str = "|"  # Between the labels of one row.
    allow_similar_labels: bool = False  # Takes "Cat" and "cat", or "1" and "1.0", as two classes.
    bad_rows: Literal["error", "skip", "missing"] = "error"  # missing: drop only the bad modality.
    val_share: float = 0.1  # Of the training rows, taken when the data has no validation split.
    test_share: float = 0.1  # Likewise, when it has no test split.
    split_seed: int = 0  # Chooses those rows. Apart from `seed`, so all runs share a test set.
    plots: Literal["all", "longest"] = "all"  # MM-IMDb: one example for each plot, or each film.
    memes_val: str = ""  # Hateful Memes' validation file; "" is dev_seen, or else dev.
    memes_test: str = ""  # Its test file; "" is test_seen, or else test.
    workers: int = 0  # Threads that decode images while preparing; 0 is one for each core.

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise UserError(f"data.name cannot be {self.name!r}. {suggest(self.name, NAMES)}")
        for key, least in [("max_text_length", 3), ("image_size", 0), ("workers", 0)]:
            if getattr(self, key) < least:
                raise UserError(f"data.{key} must be at least {least}, not {getattr(self, key)}.")
        if not (
            self.val_share > 0 and self.test_share > 0 and self.val_share + self.test_share < 1
        ):
            raise UserError(
                "data.val_share and data.test_share must be above 0 and add up to less than 1, "
                f"not {self.val_share} and {self.test_share}."
            )
        if not self.label_separator:
            raise UserError("data.label_separator cannot be empty.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding cannot be {self.encoding!r}: give a name such as utf-8 or cp1251."
            ) from None


def cache_root() -> str:
    """Returns the folder for everything that can be made again."""
    return os.path.expanduser(os.environ.get("MMPROMPT_CACHE") or "~/.cache/mmprompt")
