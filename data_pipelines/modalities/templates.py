"""Puts an example's words into `data.template`, and tokenizes the result."""

import functools
import re
import string
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tokenizers
from jaxtyping import Int

from data_pipelines.errors import UserError
from data_pipelines.settings import MASK

PADDING = -1  # Evens out the texts of one question's candidates.
ANSWER_TOKENS = 5
# A text that is too long loses the ends of these, in this order, and never the template's words.
_CUT_FIRST = ("subtitles", "text", "question", "choice")

Token = tuple[int, str]  # An id, and the slot that it came from or "".


def check_special_tokens(pattern: str) -> None:
    """They would be spelled out as text, and a misspelt mask would choose another head."""
    special = r"\[(?:mask|sep|cls)\]|<(?:mask|/?s)>"
    if found := re.search(special, pattern.replace(MASK, " "), re.IGNORECASE):
        raise UserError(
            f"data.template cannot have {found[0]}. Write the mask as {MASK} for any model, and "
            "leave out other special tokens, which are added where they belong."
        )


class Template:
    def __init__(self, pattern: str, tokenizer: tokenizers.Tokenizer, limit: int) -> None:
        self._pattern, self._limit = pattern, limit
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._ends = self._tokenizer.encode("").ids
        masks = [x for x in map(self._tokenizer.token_to_id, (MASK, "<mask>")) if x is not None]
        self.mask_token: int | None = max(masks, default=None) if MASK in pattern else None
        if len(self._ends) != 2 or (MASK in pattern and not masks):
            raise UserError("The tokenizer lacks the [CLS], [SEP] or [MASK] of a masked model.")
        self._tokenizer.encode_special_tokens = True  # A "[MASK]" in someone's text is only text.
        if len(shortest := self._fill({})) > limit:
            raise UserError(
                f"data.template alone has {len(shortest)} tokens, and texts are cut at {limit}. "
                "Shorten it, or raise data.max_text_length."
            )

    def encode(
        self, text: str = "", choices: Sequence[str] = (), subtitles: str = ""
    ) -> tuple[Int[np.ndarray, "texts*T"], bool]:
        """Returns the tokens of each candidate's text, end to end, and whether any was cut."""
        question = text.replace("\N{FULLWIDTH QUESTION MARK}", "?").strip().capitalize()
        values = {
            "text": text,
            "question": question + "?" * (question[-1:] not in ("", "?")),
            "subtitles": subtitles.strip().capitalize(),
        }
        filled = [
            self._fill({**values, "choice": choice.strip().removesuffix(".").capitalize()})
            for choice in choices or [""]
        ]
        longest = max(map(len, filled))
        ids = np.full((len(filled), min(longest, self._limit)), PADDING, np.int32)
        for row, tokens in zip(ids, filled, strict=True):
            row[: len(tokens)] = _cut(tokens, self._limit)
        return ids.reshape(-1), longest > self._limit

    def answer(self, name: str) -> tuple[int, ...]:
        """Returns the tokens that stand for an answer, as they would be in the middle of a text."""
        words = " ".join(name.replace("_", " ").split())
        return tuple(token for token, _ in self._tokenize(f" {words}", {}))[:ANSWER_TOKENS]

    def _fill(self, values: Mapping[str, str]) -> list[Token]:
        tokens = [(self._ends[0], "")]
        for number, half in enumerate(self._pattern.split(MASK)):
            if number and self.mask_token is not None:
                tokens.append((self.mask_token, ""))
            text, spans = "", {}
            for literal, slot, _, _ in string.Formatter().parse(half):
                # An empty slot leaves no double space, which would be a token to RoBERTa.
                text += literal.lstrip() if text.endswith(" ") or not (text or number) else literal
                value = " ".join(values.get(slot or "", "").split())
                spans[slot or ""] = range(len(text), len(text) + len(value))
                text += value
            tokens += self._tokenize(text.rstrip(), spans)
        return [*tokens, (self._ends[1], "")]

    def _tokenize(self, text: str, spans: Mapping[str, range]) -> Iterator[Token]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            slot = next((name for name, span in spans.items() if end - 1 in span), "")
            yield from ((piece, slot) for piece in self._spelled_out.get(token, [token]))

    @functools.cached_property
    def _spelled_out(self) -> dict[int, list[int]]:
        """A SentencePiece vocabulary can match a special token's letters even as plain text."""
        special = [token for token in (*self._ends, self.mask_token) if token is not None]
        names = {token: str(self._tokenizer.id_to_token(token)) for token in special}
        return {
            token: self._tokenizer.encode(f"{name[0]} {name[1:]}", add_special_tokens=False).ids
            for token, name in names.items()
        }


def _cut(tokens: list[Token], limit: int) -> list[int]:
    spare = [
        place
        for slot in _CUT_FIRST
        for place in reversed(range(len(tokens) if len(tokens) > limit else 0))
        if tokens[place][1] == slot
    ]
    dropped = set(spare[: max(len(tokens) - limit, 0)])
    return [token for place, (token, _) in enumerate(tokens) if place not in dropped][:limit]
