"""What training and evaluation know about a dataset, wherever its examples are kept."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt64

from data_pipelines import seeding

# Raise it when the same files give other rows, arrays or splits. Stored runs keep their version.
RULES_VERSION = 3
IMAGE_TEXT = ("text", "image")  # The paper's two modalities, in the order of their bits in a case.
UNKNOWN_ANSWER = -1  # The label of an open question whose answer is no class, so is always missed.
FULL_WHITE = 2**16 - 1  # White in an image that uses all of its 16 bits.
MIN_ROWS = 5  # A model stores no word, category or number that fewer training rows have.
BARE = "bare template"  # An example's key for what remains of a template without its text.

# One model input: an array for each modality that is neither absent nor hidden.
Example = Mapping[str, np.ndarray]
# By modality, a number for each row that is equal for equal content, and 0 for none.
ContentKeys = Mapping[str, UInt64[np.ndarray, "N"]]
LabelType = Literal["str", "int", "float", "bool"]

_INDEX_COLUMNS = ("ids", "items", "cases", "labels", "kinds", "groups", "times", "weights")
# What prepared data of format 1 calls each modality's sizes.
_FORMAT_1_SIZES = {"text_lengths": "text", "image_sizes": "image", "bare_lengths": BARE}


@dataclasses.dataclass(frozen=True)
class DataRules:
    """Holds what a run fixes about reading its data when it begins.

    The defaults are those of a run that recorded no rules.
    """

    version: int = 1  # The version of the code that reads rows and draws splits.
    white_level: int = FULL_WHITE  # The value that is white in a 16-bit image.
    # Pairs of a modality's name and what its `fit` learned from the training rows.
    fitted: tuple[tuple[str, str], ...] = ()
    # The type in which classes are predicted. It changes no example, so it is in no fingerprint.
    label_type: LabelType = "str"
    # Whether the run began from parameters that expect features at unit mean square. It is a rule
    # of the model and not of the examples, so it is in no fingerprint either.
    inherits_unit_features: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "fitted", tuple(map(tuple, self.fitted)))  # JSON has only lists.

    @property
    def keeps_feature_magnitude(self) -> bool:
        """Returns False if each row's features are scaled to unit mean square by themselves."""
        return self.version >= 3 and not self.inherits_unit_features

    @property
    def fingerprint(self) -> str:
        """Returns the rules as the text that prepared data is found by, which must not change."""
        return (
            f"DataRules(version={self.version}, white_level={self.white_level}, "
            f"fitted={self.fitted!r})"
        )


@dataclasses.dataclass(frozen=True)
class Task:
    """Describes what is predicted. Two classes are a `single_label` task.

    Its `repr` is hashed into a run's data fingerprint, so it and its fields keep their names.
    """

    kind: Literal["single_label", "multi_label", "multiple_choice", "regression"]
    classes: tuple[str, ...]  # One for each output. Choices are a0, a1, ...; a number is "value".
    metric: str  # Chooses the best checkpoint: "accuracy", "macro_f1", "auroc" or "mae".
    # A regression predicts centre + spread * output, so that labels of any size can be learned.
    centre: float = 0.0
    spread: float = 1.0

    @property
    def choices(self) -> int:
        """Returns the number of candidates of a multiple-choice question, or 0 for other tasks."""
        return len(self.classes) if self.kind == "multiple_choice" else 0


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """Holds the size and the statistics of a modality's features in the training split."""

    name: str
    frames: int  # The most frames in one example.
    mean: tuple[float, ...]  # One for each channel.
    std: tuple[float, ...]

    @property
    def width(self) -> int:
        """Returns the number of channels."""
        return len(self.mean)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "FeatureSpec":
        """Returns the spec whose fields a JSON object holds."""
        return cls(
            content["name"], content["frames"], tuple(content["mean"]), tuple(content["std"])
        )


@dataclasses.dataclass(frozen=True)
class Row:
    """Holds an example as a source has it: texts not yet tokenized, and files not yet decoded."""

    id: str
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # By modality.
    labels: Any = None  # A tuple of class names, or None. A user may also give a name or a number.
    _: dataclasses.KW_ONLY
    where: str = ""  # The file and row, for messages.
    item: str = ""  # Rows of one item, such as a film's plots, get the same missing case.
    recordings: tuple[str, ...] = ()  # Rows that share one, such as a video, stay in one split.
    group: str = ""  # Rows of one group, such as a patient's, stay in one split.
    time: Any = None  # A date or a number. Drawn splits are in its order.
    weight: Any = None  # How much the row counts in training. Give it for all rows or for none.
    choices: tuple[str, ...] = ()  # The candidates of a multiple-choice question.
    subtitles: str = ""  # Part of the text modality.
    kind: str = ""  # The type of the question.
    label_type: LabelType | None = None  # What the labels were before they became names, if known.
    notes: tuple[str, ...] = ()  # For a row to predict, the cells that could not be read.
    files: tuple[str, ...] = ()  # Files read for this row alone, apart from those in `inputs`.
    problem: str = ""  # Why the row cannot be used.
    flaw: str = ""  # Why some of its inputs cannot be used.
    is_empty: bool = False  # A blank row, kept so that predictions line up with their table.

    def replace(self, **changes: Any) -> "Row":
        """Returns a copy with these fields changed."""
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Index:
    """Holds enough about every example of a split to plan batches without reading any."""

    ids: Shaped[np.ndarray, "N"]  # Unique text.
    items: Shaped[np.ndarray, "N"]  # Examples of one item, such as a film's plots, share a case.
    cases: Int[np.ndarray, "N"]  # The modalities that are really absent; see `missing`.
    labels: Shaped[np.ndarray, "N ..."] | None = None  # Class numbers, or [N, C] flags.
    kinds: Shaped[np.ndarray, "N"] | None = None  # The types of the questions, if any has one.
    # The first two dimensions of each of an example's arrays; 0 for what it does not have.
    sizes: Mapping[str, Int[np.ndarray, "N 2"]] = dataclasses.field(default_factory=dict)
    groups: UInt64[np.ndarray, "N"] | None = None  # A hash of each row's group, or 0 for none.
    times: Float[np.ndarray, "N"] | None = None  # Only their order has a meaning.
    # Only in a training split: each row's factor in the loss. They are positive, with mean 1.
    weights: Float[np.ndarray, "N"] | None = None

    @classmethod
    def of(
        cls,
        shapes: Sequence[Mapping[str, Sequence[int]]],
        modalities: Sequence[str],
        **columns: Any,
    ) -> "Index":
        """Returns the index of examples whose arrays have these shapes.

        Args:
            shapes: For each example, the shape of each of its arrays.
            modalities: The modalities in the order of their bits in a case.
            **columns: The fields other than `cases` and `sizes`, which follow from the shapes.
        """
        sizes = {}
        for name in sorted(set(modalities).union(*shapes)):
            zero_padded = [(*example.get(name, ()), 0, 0)[:2] for example in shapes]
            sizes[name] = np.array(zero_padded, np.int32)
        is_absent = np.array([[name not in example for name in modalities] for example in shapes])
        cases = (is_absent << np.arange(len(modalities))).sum(1, dtype=np.int32)
        return cls(cases=cases, sizes=sizes, **columns)

    def arrays(self) -> dict[str, Any]:
        """Returns the index as a flat dict of arrays, which `from_arrays` turns back."""
        columns = {name: getattr(self, name) for name in _INDEX_COLUMNS}
        columns |= {f"sizes/{name}": sizes for name, sizes in self.sizes.items()}
        return {name: column for name, column in columns.items() if column is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Index":
        """Returns the index in a flat dict of arrays, of either stored format."""
        sizes = {}
        for key, array in arrays.items():
            if key in _FORMAT_1_SIZES or key.startswith("sizes/"):
                name = _FORMAT_1_SIZES.get(key, key.removeprefix("sizes/"))
                is_lengths = array.ndim == 1  # Format 1 has one number for a text.
                sizes[name] = np.stack([array, np.zeros_like(array)], 1) if is_lengths else array
        columns = {name: arrays[name] for name in _INDEX_COLUMNS if name in arrays}
        return cls(**columns, sizes=sizes)

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: Int[np.ndarray, "n"]) -> "Index":
        """Returns the index of the examples at these positions."""
        return Index.from_arrays({name: array[positions] for name, array in self.arrays().items()})

    @functools.cached_property
    def example_keys(self) -> UInt64[np.ndarray, "N"]:
        """Returns a hash of each example's id, from which its random numbers are drawn."""
        return seeding.keys_of(self.ids)

    @functools.cached_property
    def item_keys(self) -> UInt64[np.ndarray, "N"]:
        """Returns a hash of each example's item, for random numbers that an item's rows share."""
        return seeding.keys_of(self.items)


class Split(Protocol):
    """Holds examples that can be read in any order."""

    @property
    def index(self) -> Index:
        """Returns the ids, labels and sizes of all the examples."""
        ...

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
    """Holds a task, its splits of examples, and the record of how they were prepared."""

    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, Split]  # "train", "val" and "test".
    fingerprint: str  # A hash of the examples and labels, whatever folder they came from.
    sources: Mapping[str, str]  # For each split, the file or share that it was taken from.
    _: dataclasses.KW_ONLY
    features: tuple[FeatureSpec, ...] = ()
    drawn: Sequence[str] = ()  # The splits that it lacked, which were drawn from its training rows.
    rules: DataRules = DataRules()
    # For each split, how many texts were truncated.
    cut_texts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()  # What was chosen for the user.
    has_questions: bool = False  # Whether its texts are questions about the other inputs.

    def content_keys(self, split: str) -> ContentKeys:
        """Reads a whole split, and returns the keys by which its duplicates are found."""
        examples = self.splits[split]
        requests = enumerate(examples.index.cases)
        rows = []
        for position, example in enumerate(examples.read(requests)):
            keys = {}
            for name, array in example.items():
                keys[name] = text_key(examples.text(position, name)) or array_key(array)
            rows.append(keys)
        return stack_keys(rows, self.modalities, self.has_questions)


def array_key(values: np.ndarray) -> int:
    """Returns a 64-bit hash of an array's shape and content."""
    content = hashlib.sha256(repr(values.shape).encode())
    content.update(np.ascontiguousarray(values).data)
    return int.from_bytes(content.digest()[:8], "little")


def text_key(text: str) -> int:
    """Returns a 64-bit hash of a text that ignores case and spacing, or 0 for a blank text."""
    words = re.findall(r"\w+|\S", unicodedata.normalize("NFC", text.casefold()))
    return seeding.key_of(" ".join(words)) if words else 0


def stack_keys(
    rows: Sequence[Mapping[str, int]], modalities: Sequence[str], has_questions: bool
) -> ContentKeys:
    """Returns the rows' content keys as one array for each modality, with 0 where a row has none.

    With `has_questions`, a text's key also depends on the row's other inputs, since the same
    question about something else is another question.
    """
    keys = {name: np.array([row.get(name, 0) for row in rows], np.uint64) for name in modalities}
    if has_questions:
        has_text = keys["text"] != 0
        keys["text"] = np.sum(list(keys.values()), axis=0) * has_text
    return keys
