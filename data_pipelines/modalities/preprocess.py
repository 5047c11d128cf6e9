"""The one way from raw text and images to model inputs, for preparing and predicting alike."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence

import numpy as np
import tokenizers
from jaxtyping import Int, UInt8

from data_pipelines.dataset import FULL_WHITE, DataRules, Example
from data_pipelines.errors import UserError
from data_pipelines.modalities import images
from data_pipelines.modalities.templates import Template

MAX_TEXT_CHARACTERS = 1_000_000
_LONGEST_TOKEN = 100  # In characters.


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    tokenizer: tokenizers.Tokenizer
    max_text_length: int
    image_rule: images.ImageRule | None  # None for a model that takes no images.
    template: str = ""
    rules: DataRules | None = None  # A run's. None lets `prepare` choose them for a new one.

    def encode(self, text: str | None, image: images.ImageSource | None) -> Example:
        """Blank text, like None, is a missing modality."""
        return Example(tokens=self.tokenize(text)[0], image=self.pixels(image))

    def tokenize(
        self, text: str | None, choices: Sequence[str] = (), subtitles: str = ""
    ) -> tuple[Int[np.ndarray, "T"] | None, bool]:
        """Returns the tokens, and whether the text had to be cut."""
        text = text or ""
        if not (text + subtitles).strip():
            return None, False
        if (size := len(text + subtitles)) > MAX_TEXT_CHARACTERS:
            raise UserError(
                f"the text has {size:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}"
            )
        if self.template:
            return self._template.encode(text, choices, subtitles)
        # Unlike `encode`, the batch call lets other threads run.
        (encoding,) = self._truncating_tokenizer.encode_batch([text.strip()])
        return np.array(encoding.ids, np.int32), bool(encoding.overflowing)

    def count_tokens(self, texts: Sequence[str]) -> tuple[int, int]:
        """Returns how many tokens the texts give once cut, and how many of them are unknown."""
        starts = [text[: _LONGEST_TOKEN * self.max_text_length] for text in texts if text]
        encodings = self._truncating_tokenizer.encode_batch(starts, add_special_tokens=False)
        return sum(map(len, encodings)), sum(x.ids.count(self._unknown_token) for x in encodings)

    def bare_tokens(self, choices: Sequence[str] = ()) -> Int[np.ndarray, "T"] | None:
        return self._template.encode(choices=choices)[0] if self.template else None

    def pixels(
        self, image: images.ImageSource | None
    ) -> UInt8[np.ndarray, "height width 3"] | None:
        if image is None or (isinstance(image, str) and not image.strip()):
            return None
        if self.image_rule is None:
            raise UserError("this model takes no images")
        white_level = self.rules.white_level if self.rules else FULL_WHITE
        return self.image_rule.resize(images.decode(image, white_level))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between preprocessors that could give different examples."""
        description = f"{self._truncating_tokenizer.to_str()} {self.image_rule}{self.template}"
        rules = "" if self.rules == DataRules() else f" {self.rules}"  # As before there were any.
        return hashlib.sha256((description + rules).encode()).hexdigest()

    @functools.cached_property
    def _unknown_token(self) -> int:
        """Returns -1 for a tokenizer that can spell anything."""
        model = json.loads(self.tokenizer.to_str())["model"]  # Unigram's is nowhere else.
        name = model.get("unk_token")
        token = self.tokenizer.token_to_id(name) if name else model.get("unk_id")
        return -1 if token is None else token

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.template, self.tokenizer, self.max_text_length)

    @functools.cached_property
    def _truncating_tokenizer(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self.tokenizer.to_str())
        copy.no_padding()
        copy.enable_truncation(self.max_text_length)
        return copy
