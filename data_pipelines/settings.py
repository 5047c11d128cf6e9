"""The `data.*` config keys, and the inputs that they describe.

The `repr` of these dataclasses is hashed to find prepared data again, so their names and the order
of their fields stay as they are.
"""

import dataclasses
import io
import os
import re
import string
from collections.abc import Iterable
from typing import Any, Literal

from data_pipelines.errors import UserError, suggest
from data_pipelines.inputs import NAME, Input, parse

# The values of `data.name`, apart from a source that the user has written.
WITH_IMAGES = ("demo", "mmimdb", "food101", "hateful_memes")
WITH_FEATURES = ("music_avqa", "how2qa", "tvqa", "mosei")
PUBLISHED = (*WITH_IMAGES, *WITH_FEATURES)
NAMES = ("table", *PUBLISHED)

MASK = "[MASK]"
SLOTS = ("text", "question", "choice", "subtitles")  # What a template may have in braces.
FEW_MODALITIES = 3  # Three modalities have seven missing cases, few enough to score them all.
MAX_FEATURE_MODALITIES = 10  # Each one doubles the number of cases.
FOLDS_IGNORE_TIME = (
    "Folds cannot keep the rows in order of time: they would train on later rows than they test."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Columns:
    """Holds a table's column names, which match whatever their case or spacing.

    An empty name means that the column is not read.
    """

    id: str = "id"  # Optional: rows are numbered without it.
    image: str = "image"  # A path relative to the table, or the image's bytes.
    text: str = "text"  # An empty cell is a missing modality, here and under `image`.
    label: str = "label"  # One class, or several joined by `label_separator`.
    split: str = "split"  # Says train, val or test, where one file holds all the rows.
    group: str = ""  # Rows with the same value, such as a patient's, stay in one split.
    time: str = ""  # Dates or numbers. Drawn splits are in their order, with test the latest.
    weight: str = ""  # How much each row counts in training: a number that is not negative.

    def __repr__(self) -> str:
        return _repr_without_unset(self, ("group", "time", "weight"))


@dataclasses.dataclass(frozen=True, repr=False)
class DataSettings:
    """Says where the examples are and how they are read."""

    name: str = "table"  # Or another of `NAMES`, or the user's own source as module:Class.
    path: str = ""  # The folder as downloaded, or a single table.
    cache_dir: str = ""  # For prepared data; "" is $MMPROMPT_CACHE/data or ~/.cache/mmprompt/data.
    max_text_length: int = 128  # In tokens, special ones included; longer texts are cut.
    max_unknown_share: float = 0.2  # The share of tokens that the tokenizer may fail to know.
    image_size: int = 0  # In pixels; 0 is the backbone's own.
    # As in "photo=image,words=text:title+body"; "" is a text and an image.
    inputs: str = ""
    decimal: Literal["", ".", ","] = ""  # The decimal mark of a table input; "" goes by its cells.
    categories: str = ""  # Between commas: a table input's columns that are codes, not amounts.
    columns: Columns = Columns()  # What a table calls its columns.
    encoding: str = ""  # The character encoding of a text table; "" detects it.
    # Between commas. A table's cell that is one of these is empty, unless it is an id.
    missing_markers: str = r"NA,N/A,n/a,#N/A,<NA>,NaN,nan,NULL,null,\N"
    # auto goes by a table's labels.
    task: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    label_separator: str = "|"  # Between the labels of one row.
    allow_similar_labels: bool = False  # Takes "Cat" and "cat", or "1" and "1.0", as two classes.
    bad_rows: Literal["error", "skip", "missing"] = "error"  # missing: drop only the bad modality.
    val_share: float = 0.1  # The share of training rows held out if there is no validation split.
    test_share: float = 0.1  # The share of training rows held out if there is no test split.
    split_seed: int = 0  # Chooses those rows. Apart from `seed`, so all runs share a test set.
    plots: Literal["all", "longest"] = "all"  # MM-IMDb: one example for each plot, or each film.
    memes_val: str = ""  # Hateful Memes' validation file; "" is dev_seen, or else dev.
    memes_test: str = ""  # Hateful Memes' test file; "" is test_seen, or else test.
    workers: int = 0  # Threads that decode images while preparing; 0 is one for each core.
    # What a masked language model reads, such as "{question} Answer: [MASK]."; see docs/qap.md.
    # Without `inputs`, the data then has features in place of images.
    template: str = ""
    features: str = "auto"  # As in "visual,audio=FILE"; auto takes those beside the tables.
    # How many frames are sampled evenly from a video, from features, and for a language model from
    # an encoded sound.
    frames: int = 10
    # For cross-validation, the labelled rows of all splits are divided anew into so many folds.
    folds: int = 0  # 0 keeps the data's own splits.
    fold: int = 0  # The fold that is the test split, counted from 0.

    def __repr__(self) -> str:
        return _repr_without_unset(self, ("folds", "fold"))

    def __post_init__(self) -> None:
        """Raises a `UserError` for a value, or a combination of values, that can never work."""
        if self.name not in NAMES and ":" not in self.name:
            raise UserError(f"data.name cannot be {self.name!r}. {suggest(self.name, NAMES)}")
        if self.inputs and self.name in PUBLISHED:
            raise UserError(f"data.inputs is for your own data, not for data.name={self.name}.")
        if self.name in (WITH_IMAGES if self.template else WITH_FEATURES):
            raise UserError(
                f"data.name={self.name} cannot be used {'with' if self.template else 'without'} "
                "data.template, which is for the configs under qap/."
            )
        if self.inputs:
            parse(self.inputs)  # Raises if it is malformed.
        if self.template:
            self._check_template()
        self._check_ranges()
        self._check_folds()
        if not self.label_separator:
            raise UserError("data.label_separator cannot be empty.")
        try:
            # Unlike `codecs.lookup`, this also refuses codecs that give no text, such as zip.
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"data.encoding cannot be {self.encoding!r}: give a name such as utf-8 or cp1251."
            ) from None

    @property
    def modalities(self) -> tuple[Input, ...]:
        """Returns the inputs that the settings alone fix, from `data.inputs` or `data.columns`.

        Without `data.inputs` they are a text and an image, or under a template only the text.
        """
        if self.inputs:
            return parse(self.inputs)
        text = Input("text", "text", (self.columns.text,) if self.columns.text else ())
        image = Input("image", "image", (self.columns.image,) if self.columns.image else ())
        return (text,) if self.template else (text, image)

    def all_inputs(self, feature_names: Iterable[str]) -> tuple[Input, ...]:
        """Returns `modalities`, followed by the features that a template takes from the data.

        Args:
            feature_names: The features that were found beside the tables, or that a run was
                trained on. Any that are in `modalities` already keep their description there.
        """
        inputs = {entry.name: entry for entry in self.modalities}
        for name in feature_names:
            inputs.setdefault(name, Input(name, "features", (name,)))
        return tuple(inputs.values())

    @property
    def finds_features(self) -> bool:
        """Returns whether the data's feature files become inputs, unnamed by `data.inputs`."""
        return bool(self.template) and not self.inputs and self.name in NAMES

    @property
    def feature_paths(self) -> dict[str, str]:
        """Returns the path, or "", of each modality in `data.features`. "auto" lists none."""
        return {} if self.features == "auto" else feature_locations(self.features)

    @property
    def has_many_inputs(self) -> bool:
        """Returns whether the missing cases are too many to score them all.

        Examples are then scored only complete, and without each single input.
        """
        return len(self.modalities) > FEW_MODALITIES

    @property
    def markers(self) -> frozenset[str]:
        """Returns the texts that mark a cell as empty, from `data.missing_markers`."""
        return frozenset(marker.strip() for marker in self.missing_markers.split(",")) - {""}

    @property
    def slots(self) -> list[str]:
        """Returns the names in braces in the template, in order."""
        pieces = string.Formatter().parse(self.template)
        return [slot for _, slot, _, _ in pieces if slot is not None]

    def refuse_unused(self) -> None:
        """Raises a `UserError` for a setting that has been changed but would have no effect.

        `__post_init__` does not do this, since a stored run with such a setting must still open.
        """
        kinds = {entry.kind for entry in self.modalities}
        reads_features = self.name in NAMES and ("features" in kinds or self.finds_features)
        reads_path = self.name in NAMES and self.name != "demo"
        # For each key, whether these settings use it, and what it needs in order to be used.
        requirements = {
            "features": (
                reads_features or not self.features,
                "qap/table, or features in data.inputs",
            ),
            "decimal": (
                "table" in kinds or bool(self.columns.time or self.columns.weight),
                "a table in data.inputs",
            ),
            "categories": ("table" in kinds, "a table in data.inputs"),
            "path": (reads_path, "data.name=table, or a benchmark"),
            "columns": (self.name == "table", "data.name=table"),
            "plots": (self.name == "mmimdb", "data.name=mmimdb"),
            "memes_val": (self.name == "hateful_memes", "data.name=hateful_memes"),
            "memes_test": (self.name == "hateful_memes", "data.name=hateful_memes"),
        }
        for key, (is_used, needed) in requirements.items():
            if not is_used and getattr(self, key) != getattr(DataSettings, key):
                raise UserError(f"data.{key} is set, but would be ignored: it needs {needed}.")
        if self.inputs:
            self._refuse_inputs_named_elsewhere()

    def _refuse_inputs_named_elsewhere(self) -> None:
        """Raises if `data.columns` or `data.features` names an input that `data.inputs` lacks."""
        if {self.columns.text, self.columns.image} - {"text", "image", ""}:
            raise UserError("With data.inputs, name the columns there, and not in data.columns.")
        declared = {entry.name for entry in self.modalities if entry.kind == "features"}
        undeclared = [name for name in self.feature_paths if name not in declared]
        if undeclared:
            name = undeclared[0]
            raise UserError(f"data.features has {name}, so data.inputs needs {name}=features.")

    def _check_ranges(self) -> None:
        """Raises if a number is outside the range that makes sense for it."""
        minimums = {"max_text_length": 3, "image_size": 0, "workers": 0, "frames": 1}
        for key, minimum in minimums.items():
            value = getattr(self, key)
            if value < minimum:
                raise UserError(f"data.{key} must be at least {minimum}, not {value}.")
        are_positive = self.val_share > 0 and self.test_share > 0
        if not (are_positive and self.val_share + self.test_share < 1):
            raise UserError(
                "data.val_share and data.test_share must be above 0 and add up to less than 1, "
                f"not {self.val_share} and {self.test_share}."
            )
        if not 0 <= self.max_unknown_share <= 1:
            raise UserError(
                f"data.max_unknown_share must be between 0 and 1, not {self.max_unknown_share}."
            )

    def _check_folds(self) -> None:
        """Raises if `data.folds` and `data.fold` name no fold, or the rows have an order."""
        if self.folds < 0 or self.folds == 1:
            raise UserError(f"data.folds must be at least 2, or 0 for none, not {self.folds}.")
        if self.fold and not self.folds:
            raise UserError("data.fold needs data.folds, the number of folds.")
        if self.folds and not 0 <= self.fold < self.folds:
            raise UserError(f"data.fold must be from 0 to {self.folds - 1}, not {self.fold}.")
        if self.folds and self.columns.time:
            raise UserError(
                f"{FOLDS_IGNORE_TIME} Go without folds, or set data.columns.time to nothing."
            )

    def _check_template(self) -> None:
        """Raises if the template is malformed, or its slots do not suit the inputs and the data."""
        try:
            slots = self.slots
        except ValueError:
            raise UserError("data.template has a lone brace. Write it twice to keep it.") from None
        for slot in slots:
            if slot not in SLOTS or slots.count(slot) > 1:
                known = ", ".join(f"{{{name}}}" for name in SLOTS)
                raise UserError(f"data.template cannot have {{{slot}}}, only one each of {known}.")

        has_text_slot = "text" in slots or "question" in slots
        text_inputs = [entry.name for entry in self.modalities if entry.kind == "text"]
        texts_match_slots = text_inputs == (["text"] if has_text_slot else [])
        has_subtitles_without_text = "subtitles" in slots and not text_inputs
        if self.inputs and (not texts_match_slots or has_subtitles_without_text):
            raise UserError(
                "data.template reads one text: call it text in data.inputs, as in "
                "text=text:title+body, and give the template a {text} or a {question}. "
                "A fixed question needs neither."
            )
        if self.template.count(MASK) > 1 or not (has_text_slot or self.inputs):
            raise UserError(
                f"data.template needs {{text}} or {{question}}, and one {MASK} at most."
            )

        has_choice_slot = "choice" in slots
        is_benchmark = self.name in PUBLISHED
        is_multiple_choice = self.name in ("how2qa", "tvqa") if is_benchmark else has_choice_slot
        if is_multiple_choice != has_choice_slot or (has_choice_slot and MASK not in self.template):
            raise UserError(
                f"data.template has {{choice}} for multiple choice and only then, and a {MASK} too."
            )
        if self.features != "auto":
            feature_locations(self.features)  # Raises if it is malformed.


@dataclasses.dataclass(frozen=True)
class UserSourceSettings(DataSettings):
    """Holds the data settings together with the user's own source, once that has been imported."""

    # An instance of the class that `name` gives.
    source: Any = dataclasses.field(default=None, compare=False, repr=False)
    source_key: str = ""  # The source's settings, and the hashes of its code.


def _repr_without_unset(settings: Any, optional: tuple[str, ...]) -> str:
    """Returns a dataclass's usual `repr`, but without those `optional` fields that are not set.

    Prepared data is found by this text, so a setting that it was prepared without must not show.
    """
    fields = [
        f"{name}={value!r}"
        for name, value in vars(settings).items()
        if value or name not in optional
    ]
    return f"{type(settings).__name__}({', '.join(fields)})"


def feature_locations(setting: str) -> dict[str, str]:
    """Reads "visual,audio=FILE" as each modality's path, which is "" where none is given."""
    paths: dict[str, str] = {}
    for entry in filter(str.strip, setting.split(",")):
        name, _, path = (part.strip() for part in entry.partition("="))
        # A table to predict has the features in a column of their name, beside its other columns.
        taken = [*paths, "both", Columns.text, Columns.id, Columns.label, Columns.split]
        if not re.fullmatch(NAME, name) or name in taken:
            raise UserError(
                f"{name!r} cannot name a modality's features. List them as NAME or NAME=PATH, "
                f"between commas, each with a lower-case name of its own, and not "
                f"{', '.join(taken)}. When training, that list is data.features."
            )
        paths[name] = path
    if len(paths) > MAX_FEATURE_MODALITIES:
        raise UserError(
            f"There are features of {len(paths)} modalities, and the limit is "
            f"{MAX_FEATURE_MODALITIES}. Choose among them with data.features."
        )
    return paths


def cache_root() -> str:
    """Returns the folder for everything that can be made again."""
    return os.path.expanduser(os.environ.get("MMPROMPT_CACHE") or "~/.cache/mmprompt")
