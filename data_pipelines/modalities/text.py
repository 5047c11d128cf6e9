"""Turns texts into tokens, either as they are or set into a template."""

import dataclasses
import functools
import json
import unicodedata
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tokenizers
from jaxtyping import Int

from data_pipelines.dataset import BARE, DataRules, Example, Row, text_key
from data_pipelines.errors import UserError
from data_pipelines.formats.cells import text_in
from data_pipelines.modalities.modality import (
    Arrays,
    Interpretation,
    Modality,
    Sequences,
    StorageForm,
)
from data_pipelines.modalities.templates import PADDING, Template

MAX_CHARACTERS = 1_000_000
_LONGEST_TOKEN = 100  # In characters.


@dataclasses.dataclass(frozen=True)
class Text(Modality):
    """Reads the kind "text", whose array is token ids with the special tokens and no padding."""

    tokenizer: tokenizers.Tokenizer = dataclasses.field(compare=False)
    limit: int  # In tokens. Longer texts are truncated.
    # Whether every text is padded to the limit, as SigLIP needs.
    is_filled: bool = dataclasses.field(default=False, kw_only=True)
    # The length to which the model then pads it further, whatever the limit. Only packing needs it.
    encoded_length: int = dataclasses.field(default=0, kw_only=True)
    # Goes before every text, for an encoder that was trained so, as e5 was with "query: ".
    prefix: str = dataclasses.field(default="", kw_only=True)

    stored_as: ClassVar[StorageForm] = "tokens"

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> str | None:
        """Returns the texts of the cells that are not empty, one to a line, or None."""
        texts = [text_in(cell, name) for cell in row]
        return "\n".join(filter(None, texts)) or None

    def text(self, row: Row) -> str:
        """Returns a row's text, or "" if it has none."""
        value = self.value(row)
        return text_in(value, self.name) if isinstance(value, str) else ""

    def encode(self, row: Row, rules: DataRules) -> tuple[Int[np.ndarray, "T"] | None, bool]:
        """Returns the row's tokens, or None for a blank text, and whether they were truncated."""
        value = self.value(row)
        if not isinstance(value, str | None):
            raise UserError(f"the {self.name} is of type {type(value).__name__}, not str")
        text = self.text(row)
        with_subtitles = text + row.subtitles
        if len(with_subtitles) > MAX_CHARACTERS:
            raise UserError(
                f"the {self.name} has {len(with_subtitles):,} characters; "
                f"the limit is {MAX_CHARACTERS:,}"
            )
        return self._tokenize(text, row) if with_subtitles.strip() else (None, False)

    def interpret(self, row: Row, rules: DataRules) -> Interpretation:
        """Returns the tokens of a row to predict, with notes on truncation and unknown tokens.

        From version 3 of the data rules, a text of which the tokenizer knows no word is missing.
        """
        tokens, was_truncated = self.encode(row, rules)
        if tokens is None:
            return Interpretation(None)
        notes = []
        if was_truncated:
            notes.append(f"the model reads {self.limit:,} tokens, so {self.name} was cut short")
        # The tokenizer may also drop all of a text, as it does with invisible characters.
        if self._unknown_token not in tokens and len(tokens) > self._empty_length:
            return Interpretation(tokens, notes)

        text = f"{self.text(row)} {row.subtitles}".strip()[: _LONGEST_TOKEN * self.limit]
        (encoding,) = self._truncating_tokenizer.encode_batch([text], add_special_tokens=False)
        pieces = zip(encoding.ids, encoding.tokens, strict=True)
        known = [piece for token, piece in pieces if token != self._unknown_token]
        unknown_count = len(encoding) - len(known)
        if encoding.ids and not unknown_count:  # The template or the prefix has it.
            return Interpretation(tokens, notes)
        if all(map(_is_punctuation, known)):
            notes.append(f"the model knows none of the words in {self.name}")
            return Interpretation(None if rules.version >= 3 else tokens, notes)
        share = f"{unknown_count:,} of the {len(encoding):,} tokens"
        return Interpretation(tokens, [*notes, f"the model does not know {share} in {self.name}"])

    def count_tokens(self, row: Row) -> tuple[int, int]:
        """Returns how many tokens a row's texts give once truncated, and how many are unknown."""
        texts = self.text(row), *row.choices, row.subtitles
        # What lies beyond this could not survive truncation, so tokenizing it would waste time.
        beginnings = [text[: _LONGEST_TOKEN * self.limit] for text in texts if text]
        tokenizer = self._truncating_tokenizer
        encodings = tokenizer.encode_batch_fast(beginnings, add_special_tokens=False)
        total = sum(len(encoding) for encoding in encodings)
        unknown = sum(encoding.ids.count(self._unknown_token) for encoding in encodings)
        return total, unknown

    @property
    def fingerprint(self) -> str:
        """Returns the tokenizer's JSON, which includes the limit, followed by any prefix."""
        return self._truncating_tokenizer.to_str() + self.prefix

    def digest(self, value: Any) -> bytes:
        """Returns the bytes that are hashed to find equal texts: the text, stripped."""
        return str(value).strip().encode(errors="replace")

    def inspect(self, value: Any, keyed: bool) -> tuple[int, int]:
        """Returns a hash of the text that ignores case and spacing, or 0 unless `keyed`.

        The second result, an image's brightest level, is always 0.
        """
        key = text_key(self.digest(value).decode()) if keyed else 0
        return key, 0

    def key(self, row: Row, array: np.ndarray) -> int:
        """Returns the key of the whole text, since two texts may differ only past the limit."""
        return text_key(self.text(row))

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        """Returns each text's tokens, or zeros if all texts are padded to the limit."""
        token_counts = sizes[:, 0]
        return np.zeros_like(token_counts) if self.is_filled else token_counts.copy()

    @property
    def longest(self) -> int:
        """Returns the most tokens in a text, or 0 if all texts are padded to the limit."""
        return 0 if self.is_filled else self.limit

    def tokens(self, length: int) -> int:
        """Returns the tokens that a text is padded to in a micro-batch of this length."""
        return self.limit if self.is_filled else max(1, min(length, self.limit))

    def sequences(self, sizes: Int[np.ndarray, "N 2"]) -> Sequences:
        """Returns one sequence for each text, with the tokens that its encoder reads."""
        count, tokens = super().sequences(sizes)
        return count, np.maximum(tokens, self.encoded_length)

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Returns "tokens" [B, T] and "length" [B]. An absent text is the single token 0."""
        texts = [np.zeros(1, np.int32) if text is None else text for text in arrays]
        lengths = np.array([len(text) for text in texts], np.int32)
        tokens = np.zeros((len(texts), self.tokens(length)), np.int32)
        is_real = np.arange(tokens.shape[1]) < lengths[:, None]
        tokens[is_real] = np.concatenate(texts)
        return {"tokens": tokens, "length": lengths}

    def _tokenize(self, text: str, row: Row) -> tuple[Int[np.ndarray, "T"], bool]:
        """Returns a text's tokens, and whether they were truncated."""
        whole = self.prefix + text.strip()
        # Tokenizing takes hundreds of bytes a character, so a long text's beginning is tried first.
        length = _LONGEST_TOKEN * self.limit
        while True:
            # Unlike `encode`, the batch call lets other threads run. This one skips offsets.
            (encoding,) = self._truncating_tokenizer.encode_batch_fast([whole[:length]])
            # With several times the limit in tokens, the cut is too far on to change the first.
            if length >= len(whole) or len(encoding.overflowing) > 2:
                break
            length *= 2
        return np.array(encoding.ids, np.int32), bool(encoding.overflowing)

    @functools.cached_property
    def _empty_length(self) -> int:
        """Returns the number of tokens that even an empty text gets."""
        tokens, _ = self._tokenize("", Row(""))
        return len(tokens)

    @functools.cached_property
    def _unknown_token(self) -> int:
        """Returns the id of the unknown token, or -1 for a tokenizer that can spell anything."""
        if isinstance(self.tokenizer.model, tokenizers.models.Unigram):
            token = json.loads(self.tokenizer.to_str())["model"]["unk_id"]  # It shows nowhere else.
        else:
            name = self.tokenizer.model.unk_token
            token = self.tokenizer.token_to_id(name) if name else None
        return -1 if token is None else token

    @functools.cached_property
    def _truncating_tokenizer(self) -> tokenizers.Tokenizer:
        """Returns a copy of the tokenizer that truncates at the limit and never pads."""
        copy = tokenizers.Tokenizer.from_str(self.tokenizer.to_str())
        copy.no_padding()
        copy.enable_truncation(self.limit)
        return copy


def _is_punctuation(piece: str) -> bool:
    """Returns whether a token spells nothing but punctuation and SentencePiece's word boundary."""
    return all(unicodedata.category(letter).startswith("P") for letter in piece.strip("\u2581"))


@dataclasses.dataclass(frozen=True)
class TemplatedText(Text):
    """Sets a text into a template, for a masked language model.

    The array has the filled template once for each candidate answer, end to end and of equal
    length. Where the text is absent, the model reads the template with its slot left empty.
    """

    pattern: str  # The value of `data.template`.
    candidates: int = 1

    placeholder_key: ClassVar[str] = BARE

    @functools.cached_property
    def template(self) -> Template:
        """Returns the template that fills and tokenizes `pattern`."""
        return Template(self.pattern, self.tokenizer, self.limit)

    @property
    def is_input(self) -> bool:
        """Returns False for a fixed question, which has no slot for a text."""
        return "{text}" in self.pattern or "{question}" in self.pattern

    def beside(self, row: Row) -> Example:
        """Returns the template with only the candidates filled in, for when the text is hidden."""
        tokens, _ = self.template.encode(choices=row.choices)
        return {BARE: tokens}

    @property
    def fingerprint(self) -> str:
        """Returns the tokenizer's JSON, followed by the pattern."""
        return f"{super().fingerprint} None{self.pattern}"  # As in prepared data of format 1.

    def lengths(self, sizes: Int[np.ndarray, "N 2"]) -> Int[np.ndarray, "N"]:
        """Returns the tokens of each example for one candidate."""
        return sizes[:, 0] // self.candidates

    def collate(self, arrays: Sequence[np.ndarray | None], length: int) -> Arrays:
        """Returns "tokens" [B, candidates, T], with "length" and "read_at" [B, candidates].

        "read_at" is the position of the mask token, or 0 if the template has none.
        """
        tokens = np.full((len(arrays), self.candidates, self.tokens(length)), PADDING, np.int32)
        for row_tokens, ids in zip(tokens, arrays, strict=True):
            if ids is not None:
                row_tokens[:, : len(ids) // self.candidates] = ids.reshape(self.candidates, -1)
        return {
            "tokens": np.maximum(tokens, 0),
            "length": np.maximum((tokens != PADDING).sum(-1, dtype=np.int32), 1),
            "read_at": (tokens == self.template.mask_token).argmax(-1).astype(np.int32),
        }

    def _tokenize(self, text: str, row: Row) -> tuple[Int[np.ndarray, "T"], bool]:
        """Returns the filled template's tokens, and whether they were truncated."""
        return self.template.encode(text, row.choices, row.subtitles)
