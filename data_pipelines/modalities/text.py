"""Texts as tokens: as they are, or worded by a template."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tokenizers
from jaxtyping import Int

from data_pipelines.dataset import BARE, DataRules, Example, Row, text_key
from data_pipelines.errors import UserError
from data_pipelines.formats.cells import text_in
from data_pipelines.modalities.kind import Arrays, Form, Modality
from data_pipelines.modalities.templates import PADDING, Template

MAX_CHARACTERS = 1_000_000
_LONGEST_TOKEN = 100  # In characters.


@dataclasses.dataclass(frozen=True)
class Text(Modality):
    """Its array has the special tokens, and no padding."""

    tokenizer: tokenizers.Tokenizer = dataclasses.field(compare=False)
    limit: int  # Longer texts are cut.
    is_filled: bool = dataclasses.field(default=False, kw_only=True)  # To the limit, as by SigLIP.

    stored_as: ClassVar[Form] = "tokens"

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> str | None:
        return "\n".join(filter(None, (text_in(cell, name) for cell in row))) or None

    def text(self, row: Row) -> str:
        value = self.value(row)
        return text_in(value, self.name) if isinstance(value, str) else ""

    def encode(self, row: Row, rules: DataRules) -> tuple[Int[np.ndarray, "T"] | None, bool]:
        if not isinstance(value := self.value(row), str | None):
            raise UserError(f"the {self.name} is of type {type(value).__name__}, not str")
        text = self.text(row)
        if (size := len(text + row.subtitles)) > MAX_CHARACTERS:
            raise UserError(
                f"the {self.name} has {size:,} characters; the limit is {MAX_CHARACTERS:,}"
            )
        return self._tokenize(text, row) if (text + row.subtitles).strip() else (None, False)

    def count_tokens(self, row: Row) -> tuple[int, int]:
        """Returns how many tokens its words give once cut, and how many of them are unknown."""
        texts = self.text(row), *row.choices, row.subtitles
        starts = [text[: _LONGEST_TOKEN * self.limit] for text in texts if text]
        encodings = self._cutting.encode_batch(starts, add_special_tokens=False)
        return sum(map(len, encodings)), sum(x.ids.count(self._unknown_token) for x in encodings)

    @property
    def fingerprint(self) -> str:
        return self._cutting.to_str()

    def digest(self, value: Any) -> bytes:
        return str(value).strip().encode(errors="replace")

    def inspect(self, value: Any, keyed: bool) -> tuple[int, int]:
        return keyed and text_key(self.digest(value).decode()), 0

    def key(self, row: Row, array: np.ndarray) -> int:
        return text_key(self.text(row))

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        return sizes[:, 0] * (not self.is_filled)

    @property
    def longest(self) -> int:
        return self.limit * (not self.is_filled)

    def tokens(self, length: int) -> int:
        return self.limit if self.is_filled else max(1, min(length, self.limit))

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        texts = [np.zeros(1, np.int32) if text is None else text for text in arrays]
        lengths = np.array(list(map(len, texts)), np.int32)
        tokens = np.zeros((len(texts), self.tokens(length)), np.int32)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = np.concatenate(texts)
        return {"tokens": tokens, "length": lengths}

    def _tokenize(self, text: str, row: Row) -> tuple[Int[np.ndarray, "T"], bool]:
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._cutting.encode_batch([text.strip()])
        return np.array(encoding.ids, np.int32), bool(encoding.overflowing)

    @functools.cached_property
    def _unknown_token(self) -> int:
        """Returns -1 for a tokenizer that can spell anything."""
        model = json.loads(self.tokenizer.to_str())["model"]  # Unigram's is nowhere else.
        name = model.get("unk_token")
        token = self.tokenizer.token_to_id(name) if name else model.get("unk_id")
        return -1 if token is None else token

    @functools.cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self.tokenizer.to_str())
        copy.no_padding()
        copy.enable_truncation(self.limit)
        return copy


@dataclasses.dataclass(frozen=True)
class WordedText(Text):
    """Its array has a text for each candidate, end to end. Absent, it leaves the template."""

    pattern: str
    candidates: int = 1

    stand_in: ClassVar[str] = BARE

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.pattern, self.tokenizer, self.limit)

    @property
    def is_input(self) -> bool:
        return "{text}" in self.pattern or "{question}" in self.pattern

    def beside(self, row: Row) -> Example:
        return {BARE: self.template.encode(choices=row.choices)[0]}

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} None{self.pattern}"  # As in prepared data of format 1.

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        return sizes[:, 0] // self.candidates

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        tokens = np.full((len(arrays), self.candidates, self.tokens(length)), PADDING, np.int32)
        for target, ids in zip(tokens, arrays, strict=True):
            if ids is not None:
                target[:, : len(ids) // self.candidates] = ids.reshape(self.candidates, -1)
        return {
            "tokens": np.maximum(tokens, 0),
            "length": np.maximum((tokens != PADDING).sum(-1, dtype=np.int32), 1),
            "read_at": (tokens == self.template.mask_token).argmax(-1).astype(np.int32),
        }

    def _tokenize(self, text: str, row: Row) -> tuple[Int[np.ndarray, "T"], bool]:
        return self.template.encode(text, row.choices, row.subtitles)
