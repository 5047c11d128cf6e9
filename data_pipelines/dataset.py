"""What training and evaluation know about a dataset, wherever its examples are kept."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from jaxtyping import Int, Shaped, UInt64

from data_pipelines import seeding

IMAGE_TEXT = ("text", "image")
UNKNOWN_ANSWER = -1  # The label of an open question whose answer is no class, so is always missed.
FULL_WHITE = 2**16 - 1
BARE = "bare template"  # An example's key for what remains of a template without its text.

# One model input: an array for each modality that is neither absent nor hidden.
Example = Mapping[str, np.ndarray]
_COLUMNS = ("ids", "items", "cases", "labels", "kinds")
_FIRST_SIZES = {"text_lengths": "text", "image_sizes": "image", "bare_lengths": BARE}  # Format 1's.

# By modality, a number for each row that is equal for equal content, and 0 for none.
ContentKeys = Mapping[str, UInt64[np.ndarray, "N"]]


@dataclasses.dataclass(frozen=True)
class DataRules:
    """What a run fixes when it begins. The defaults are those of a run that recorded none."""

    version: int = 1  # Of the rules that read rows and draw splits.
    white_level: int = FULL_WHITE  # The value that is white in a 16-bit image.
    fitted: tuple[tuple[str, str], ...] = ()  # By modality, what it learned from the training rows.

    def __post_init__(self) -> None:
        object.__setattr__(self, "fitted", tuple(map(tuple, self.fitted)))  # JSON has only lists.


@dataclasses.dataclass(frozen=True)
class Task:
    """What is predicted. Two classes are a `single_label` task."""

    kind: Literal["single_label", "multi_label", "multiple_choice", "regression"]
    classes: tuple[str, ...]  # One for each output. Choices are a0, a1, ...; a number is "value".
    metric: str  # Chooses the best checkpoint: "accuracy", "macro_f1", "auroc" or "mae".
    # A regression predicts centre + spread * output, so that labels of any size can be learned.
    centre: float = 0.0
    spread: float = 1.0

    @property
    def choices(self) -> int:
        return len(self.classes) * (self.kind == "multiple_choice")


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """A modality's features, as the training split has them."""

    name: str
    frames: int  # The most in one example.
    mean: tuple[float, ...]  # Of each channel.
    std: tuple[float, ...]

    @property
    def width(self) -> int:
        return len(self.mean)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "FeatureSpec":
        mean, std = tuple(content["mean"]), tuple(content["std"])
        return cls(content["name"], content["frames"], mean, std)


@dataclasses.dataclass(frozen=True)
class Row:
    """An example as a source has it: texts not yet tokenized, and files not yet decoded."""

    id: str
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # By modality.
    labels: Any = None  # A tuple of class names, or None. A user may also give a name or a number.
    _: dataclasses.KW_ONLY
    where: str = ""  # The file and row, for messages.
    item: str = ""  # What the row shares its missing case with, if not only itself.
    recordings: tuple[str, ...] = ()  # What it may share with other rows, such as a video.
    choices: tuple[str, ...] = ()  # The candidates of a multiple-choice question.
    subtitles: str = ""  # Part of the text modality.
    kind: str = ""  # The type of the question.
    files: tuple[str, ...] = ()  # Read for this row alone, apart from those in `inputs`.
    problem: str = ""  # Why the row cannot be used.
    flaw: str = ""  # Why some of its inputs cannot be used.
    is_empty: bool = False  # It only keeps its place among the rows to predict.

    def replace(self, **changes: Any) -> "Row":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Index:
    """Enough about every example of a split to plan batches without reading any."""

    ids: Shaped[np.ndarray, "N"]  # Unique text.
    items: Shaped[np.ndarray, "N"]  # Examples of one item, such as a film's plots, share a case.
    cases: Int[np.ndarray, "N"]  # The modalities that are really absent; see `missing`.
    labels: Shaped[np.ndarray, "N ..."] | None = None  # Class numbers, or [N, C] flags.
    kinds: Shaped[np.ndarray, "N"] | None = None  # The types of the questions, if any has one.
    # The first two dimensions of each of an example's arrays; 0 for what it does not have.
    sizes: Mapping[str, Int[np.ndarray, "N 2"]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, shapes: Sequence[Mapping[str, Sequence[int]]], modalities: Sequence[str], **more: Any
    ) -> "Index":
        """`shapes` are those of each example's arrays, and `more` the other columns."""
        sizes = {
            name: np.array([(*row.get(name, ()), 0, 0)[:2] for row in shapes], np.int32)
            for name in sorted(set(modalities).union(*shapes))
        }
        absent = np.array([[name not in row for name in modalities] for row in shapes])
        cases = (absent << np.arange(len(modalities))).sum(1, dtype=np.int32)
        return cls(cases=cases, sizes=sizes, **more)

    def arrays(self) -> dict[str, Any]:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        columns |= {f"sizes/{name}": sizes for name, sizes in self.sizes.items()}
        return {name: column for name, column in columns.items() if column is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Index":
        sizes = {}
        for key, x in arrays.items():
            if name := _FIRST_SIZES.get(key, key.partition("sizes/")[2]):
                sizes[name] = x if x.ndim == 2 else x[:, None] * np.array([1, 0], x.dtype)
        return cls(**{name: arrays[name] for name in _COLUMNS if name in arrays}, sizes=sizes)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: Int[np.ndarray, "n"]) -> "Index":
        return Index.from_arrays({name: x[positions] for name, x in self.arrays().items()})

    @functools.cached_property
    def example_keys(self) -> UInt64[np.ndarray, "N"]:
        return seeding.keys_of(self.ids)

    @functools.cached_property
    def item_keys(self) -> UInt64[np.ndarray, "N"]:
        return seeding.keys_of(self.items)


class Split(Protocol):
    """Examples that can be read in any order."""

    @property
    def index(self) -> Index: ...

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields, in order, each (position, case) without the modalities that the case hides.

        `requests` may be very long, and is consumed a bounded way ahead of the results.
        """
        ...

    def text(self, position: int, modality: str = "text") -> str:
        """Returns a text as it was written, for showing to people, and "" for any other input."""
        ...


@dataclasses.dataclass(frozen=True)
class Dataset:
    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, Split]  # "train", "val" and "test".
    fingerprint: str  # Of the examples and labels, whatever folder they came from.
    sources: Mapping[str, str]  # For each split, the file or share that it was taken from.
    _: dataclasses.KW_ONLY
    features: tuple[FeatureSpec, ...] = ()
    drawn: Sequence[str] = ()  # The splits that it lacked, which were drawn from its training rows.
    rules: DataRules = DataRules()
    cut_texts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()  # What was chosen for the user.
    has_questions: bool = False  # As its texts.

    def content_keys(self, split: str) -> ContentKeys:
        examples = self.splits[split]
        rows = [
            {name: text_key(examples.text(n, name)) or array_key(x) for name, x in example.items()}
            for n, example in enumerate(examples.read(enumerate(examples.index.cases)))
        ]
        return stack_keys(rows, self.modalities, self.has_questions)


def array_key(values: np.ndarray) -> int:
    content = hashlib.sha256(repr(values.shape).encode())
    content.update(np.ascontiguousarray(values).data)
    return int.from_bytes(content.digest()[:8], "little")


def text_key(text: str) -> int:
    """Texts have equal keys if they differ only in case and spacing."""
    words = re.findall(r"\w+|\S", unicodedata.normalize("NFC", text.casefold()))
    return seeding.key_of(" ".join(words)) if words else 0


def stack_keys(
    rows: Sequence[Mapping[str, int]], modalities: Sequence[str], has_questions: bool
) -> ContentKeys:
    keys = {name: np.array([row.get(name, 0) for row in rows], np.uint64) for name in modalities}
    if has_questions:  # The same question about something else is another question.
        keys["text"] = np.sum(list(keys.values()), axis=0) * (keys["text"] != 0)
    return keys
