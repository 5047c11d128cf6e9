"""The `data.*` config keys."""

import dataclasses
import io
import os
import re
import string
from typing import Any, Literal

from data_pipelines.errors import UserError, suggest
from data_pipelines.inputs import NAME, Input, parse

WITH_IMAGES = ("demo", "mmimdb", "food101", "hateful_memes")
WITH_FEATURES = ("music_avqa", "how2qa", "tvqa", "mosei")
PUBLISHED = (*WITH_IMAGES, *WITH_FEATURES)
NAMES = ("table", *PUBLISHED)

MASK = "[MASK]"
SLOTS = ("text", "question", "choice", "subtitles")
FEW_MODALITIES = 3  # They have seven cases.
MAX_FEATURE_MODALITIES = 10  # Each one doubles the number of cases.
_RESERVED_NAMES = ("text", "both", "id", "label", "split")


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

    name: str = "table"  # Or another of `NAMES`, or the user's own source as module:Class.
    path: str = ""  # The folder as downloaded, or a single table.
    cache_dir: str = ""  # For prepared data; "" is $MMPROMPT_CACHE/data or ~/.cache/mmprompt/data.
    max_text_length: int = 128  # In tokens, special ones included; longer texts are cut.
    max_unknown_share: float = 0.2  # Of the tokens, that may be unknown to the tokenizer.
    image_size: int = 0  # In pixels; 0 is the backbone's own.
    # As in "photo=image,words=text:title+body"; "" is a text and an image.
    inputs: str = ""
    decimal: Literal["", ".", ","] = ""  # Of a table input's numbers; "" goes by the cells.
    categories: str = ""  # Between commas: a table input's columns that are codes, not amounts.
    columns: Columns = Columns()  # What a table calls its columns.
    encoding: str = ""  # Of a text table; "" detects it.
    # Between commas. A table's cell that is one of these is empty, unless it is an id.
    missing_markers: str = r"NA,N/A,n/a,#N/A,<NA>,NaN,nan,NULL,null,\N"
    # auto goes by a table's labels.
    task: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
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
    # What a masked language model reads, such as "{question} Answer: [MASK]."; see docs/qap.md.
    # Without `inputs`, the data then has features in place of images.
    template: str = ""
    features: str = "auto"  # As in "visual,audio=FILE"; auto takes those beside the tables.
    frames: int = (
        10  # Of a video or of features, sampled evenly; and a language model's of a sound.
    )

    def __post_init__(self) -> None:
        if self.name not in NAMES and ":" not in self.name:
            raise UserError(f"data.name cannot be {self.name!r}. {suggest(self.name, NAMES)}")
        if self.inputs and self.name in PUBLISHED:
            raise UserError(f"data.inputs is for your own data, not for data.name={self.name}.")
        self._check_template()
        limits = {"max_text_length": 3, "image_size": 0, "workers": 0, "frames": 1}
        for key, least in limits.items():
            if getattr(self, key) < least:
                raise UserError(f"data.{key} must be at least {least}, not {getattr(self, key)}.")
        if not (
            self.val_share > 0 and self.test_share > 0 and self.val_share + self.test_share < 1
        ):
            raise UserError(
                "data.val_share and data.test_share must be above 0 and add up to less than 1, "
                f"not {self.val_share} and {self.test_share}."
            )
        if not 0 <= self.max_unknown_share <= 1:
            raise UserError(
                f"data.max_unknown_share must be between 0 and 1, not {self.max_unknown_share}."
            )
        if not self.label_separator:
            raise UserError("data.label_separator cannot be empty.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding cannot be {self.encoding!r}: give a name such as utf-8 or cp1251."
            ) from None

    def refuse_unused(self) -> None:
        """Apart from `__post_init__`, since a stored run with such a setting must still open."""
        is_table, is_memes = self.name == "table", self.name == "hateful_memes"
        kinds = {x.kind for x in self.modalities}
        has_features = self.name in NAMES and ("features" in kinds or self.finds_features)
        needs = {
            "features": (
                has_features or not self.features,
                "qap/table, or features in data.inputs",
            ),
            "decimal": ("table" in kinds, "a table in data.inputs"),
            "categories": ("table" in kinds, "a table in data.inputs"),
            "path": (self.name in NAMES and self.name != "demo", "data.name=table, or a benchmark"),
            "columns": (is_table, "data.name=table"),
            "plots": (self.name == "mmimdb", "data.name=mmimdb"),
            "memes_val": (is_memes, "data.name=hateful_memes"),
            "memes_test": (is_memes, "data.name=hateful_memes"),
        }
        for key, (is_used, needed) in needs.items():
            if not is_used and getattr(self, key) != getattr(DataSettings, key):
                raise UserError(f"data.{key} is set, but would be ignored: it needs {needed}.")
        if self.inputs and {self.columns.text, self.columns.image} - {"text", "image", ""}:
            raise UserError("With data.inputs, name the columns there, and not in data.columns.")
        listed = feature_locations(self.features) if self.inputs and self.features != "auto" else {}
        for name in listed.keys() - {x.name for x in self.modalities if x.kind == "features"}:
            raise UserError(f"data.features has {name}, so data.inputs needs {name}=features.")

    @property
    def modalities(self) -> tuple[Input, ...]:
        """If it `finds_features`, the data adds those."""
        return parse(self.inputs or "text=text" + ",image=image" * (not self.template))

    @property
    def finds_features(self) -> bool:
        return bool(self.template) and not self.inputs and self.name in NAMES

    @property
    def has_many_inputs(self) -> bool:
        """Then examples are not scored in every case, but only without each single input."""
        return len(self.modalities) > FEW_MODALITIES

    @property
    def slots(self) -> list[str]:
        return [
            slot for _, slot, _, _ in string.Formatter().parse(self.template) if slot is not None
        ]

    def _check_template(self) -> None:
        if self.name in (WITH_IMAGES if self.template else WITH_FEATURES):
            raise UserError(
                f"data.name={self.name} cannot be used {'with' if self.template else 'without'} "
                "data.template, which is for the configs under qap/."
            )
        texts = [x.name for x in self.modalities if x.kind == "text"]
        if not self.template:
            return
        try:
            slots = self.slots
        except ValueError:
            raise UserError("data.template has a lone brace. Write it twice to keep it.") from None
        for slot in slots:
            if slot not in SLOTS or slots.count(slot) > 1:
                known = ", ".join(f"{{{name}}}" for name in SLOTS)
                raise UserError(f"data.template cannot have {{{slot}}}, only one each of {known}.")
        has_text = bool({"text", "question"}.intersection(slots))
        if self.inputs and (texts != ["text"] * has_text or ("subtitles" in slots and not texts)):
            raise UserError(
                "data.template reads one text: call it text in data.inputs, as in "
                "text=text:title+body, and give the template a {text} or a {question}. "
                "A fixed question needs neither."
            )
        if self.template.count(MASK) > 1 or not (has_text or self.inputs):
            raise UserError(
                f"data.template needs {{text}} or {{question}}, and one {MASK} at most."
            )
        has_choices = self.name in ("how2qa", "tvqa") or (
            self.name not in PUBLISHED and "choice" in slots
        )
        if has_choices != ("choice" in slots) or (has_choices and MASK not in self.template):
            raise UserError(
                f"data.template has {{choice}} for multiple choice and only then, and a {MASK} too."
            )
        if self.features != "auto":
            feature_locations(self.features)


@dataclasses.dataclass(frozen=True)
class OwnData(DataSettings):
    """The same, once the class that `name` gives has been imported."""

    source: Any = dataclasses.field(default=None, compare=False, repr=False)  # Its instance.
    source_key: str = ""  # Its settings, and the hashes of its code.


def feature_locations(listed: str) -> dict[str, str]:
    """Reads "visual,audio=FILE" as each modality's path, which is "" where none is given."""
    found: dict[str, str] = {}
    for entry in filter(str.strip, listed.split(",")):
        name, _, path = (part.strip() for part in entry.partition("="))
        if not re.fullmatch(NAME, name) or name in (*found, *_RESERVED_NAMES):
            raise UserError(
                f"{name!r} cannot name a modality's features. List them as NAME or NAME=PATH, "
                f"between commas, each with its own lower-case name, and not "
                f"{', '.join(_RESERVED_NAMES)}. When training, that list is data.features."
            )
        found[name] = path
    if len(found) > MAX_FEATURE_MODALITIES:
        raise UserError(
            f"There are features of {len(found)} modalities, and the limit is "
            f"{MAX_FEATURE_MODALITIES}. Choose among them with data.features."
        )
    return found


def cache_root() -> str:
    """Returns the folder for everything that can be made again."""
    return os.path.expanduser(os.environ.get("MMPROMPT_CACHE") or "~/.cache/mmprompt")
