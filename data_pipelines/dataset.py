"""What training and evaluation know about a dataset, wherever its examples are kept."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8, UInt64

from data_pipelines import seeding

IMAGE_TEXT = ("text", "image")
UNKNOWN_ANSWER = -1  # The label of an open question whose answer is no class, so is always missed.
FULL_WHITE = 2**16 - 1

# By modality, a number for each row that is equal for equal content, and 0 for none.
ContentKeys = Mapping[str, UInt64[np.ndarray, "N"]]


@dataclasses.dataclass(frozen=True)
class DataRules:
    """What a run fixes when it begins. The defaults are those of a run that recorded none."""

    version: int = 1  # Of the rules that read rows and draw splits.
    white_level: int = FULL_WHITE  # The value that is white in a 16-bit image.


@dataclasses.dataclass(frozen=True)
class Task:
    """What is predicted. Two classes are a `single_label` task."""

    kind: Literal["single_label", "multi_label", "multiple_choice", "regression"]
    classes: tuple[
        str, ...
    ]  # One for each output: candidates are a0, a1, ...; a number is "value".
    metric: str  # Chooses the best checkpoint: "accuracy", "macro_f1", "auroc" or "mae".
    # A regression predicts centre + spread * output, so that labels of any size can be learned.
    centre: float = 0.0
    spread: float = 1.0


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
        return cls(
            content["name"], content["frames"], tuple(content["mean"]), tuple(content["std"])
        )


@dataclasses.dataclass(frozen=True)
class Example:
    """One model input. An absent or hidden modality is None, or not among the features."""

    tokens: Int[np.ndarray, "T"] | None = None  # With special tokens, without padding.
    image: UInt8[np.ndarray, "height width 3"] | None = None
    features: Mapping[str, Float[np.ndarray, "frames channels"]] = dataclasses.field(
        default_factory=dict
    )
    # With a template: what is left of it, candidates included, when the text is absent or hidden.
    bare_tokens: Int[np.ndarray, "T"] | None = None


@dataclasses.dataclass(frozen=True)
class Index:
    """Enough about every example of a split to plan batches without reading any."""

    ids: Shaped[np.ndarray, "N"]  # Unique text.
    items: Shaped[np.ndarray, "N"]  # Examples of one item, such as a film's plots, share a case.
    cases: Int[np.ndarray, "N"]  # The modalities that are really absent; see `missing`.
    text_lengths: Int[np.ndarray, "N"]  # 0 without text.
    image_sizes: Int[np.ndarray, "N 2"]  # Height and width once resized; zeros without an image.
    labels: Shaped[np.ndarray, "N ..."] | None  # Class numbers, or [N, C] flags; None if unknown.
    bare_lengths: Int[np.ndarray, "N"] | None = None  # Of `Example.bare_tokens`.
    kinds: Shaped[np.ndarray, "N"] | None = None  # The types of the questions, if any has one.

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: Int[np.ndarray, "n"]) -> "Index":
        columns = (getattr(self, field.name) for field in dataclasses.fields(self))
        taken: list[Any] = [None if column is None else column[positions] for column in columns]
        return Index(*taken)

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

    def text(self, position: int) -> str:
        """Returns an example's text as it was written, for showing to people."""
        ...


@dataclasses.dataclass(frozen=True)
class Dataset:
    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, Split]  # "train", "val" and "test".
    fingerprint: str  # Of the examples and labels, whatever folder they came from.
    sources: Mapping[str, str]  # For each split, the file or share that it was taken from.
    features: tuple[FeatureSpec, ...] = dataclasses.field(default=(), kw_only=True)
    # The splits that the data lacked, and that were drawn from its training rows.
    drawn: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    rules: DataRules = dataclasses.field(default=DataRules(), kw_only=True)
    cut_texts: Mapping[str, int] = dataclasses.field(default_factory=dict, kw_only=True)
    notes: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)  # What was chosen.
    has_questions: bool = dataclasses.field(default=False, kw_only=True)  # As its texts.

    def content_keys(self, split: str) -> ContentKeys:
        examples = self.splits[split]
        rows = [
            row_keys(examples.text(position), {"image": example.image, **example.features})
            for position, example in enumerate(examples.read(enumerate(examples.index.cases)))
        ]
        return stack_keys(rows, self.modalities, self.has_questions)


def array_key(values: np.ndarray) -> int:
    content = hashlib.sha256(repr(values.shape).encode())
    content.update(np.ascontiguousarray(values).data)
    return int.from_bytes(content.digest()[:8], "little")


def row_keys(text: str, arrays: Mapping[str, np.ndarray | None]) -> dict[str, int]:
    """Texts have equal keys if they differ only in case and spacing."""
    words = re.findall(r"\w+|\S", unicodedata.normalize("NFC", text.casefold()))
    keys = {name: array_key(values) for name, values in arrays.items() if values is not None}
    return keys | {"text": seeding.key_of(" ".join(words)) if words else 0}


def stack_keys(
    rows: Sequence[Mapping[str, int]], modalities: Sequence[str], has_questions: bool
) -> ContentKeys:
    keys = {name: np.array([row.get(name, 0) for row in rows], np.uint64) for name in modalities}
    if has_questions:  # The same question about something else is another question.
        keys["text"] = np.sum(list(keys.values()), axis=0) * (keys["text"] != 0)
    return keys
