"""Tokenizes text, and turns character offsets into token counts."""

import unicodedata
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from hybridlm.inputs.length import LengthGuard
from hybridlm.inputs.tokenizer import Tokenizer, is_byte_level
from hybridlm.inputs.validation import too_long

# Unicode's stream-safe format allows 30 combining marks in a row.
_COMPOSITION_REACH = 32


@dataclass(frozen=True)
class EncodedText:
    text: str
    token_ids: list[int]
    encoding: Any
    composes: bool

    def tokens_before(self, offsets: list[int]) -> list[int]:
        """For each character offset, the number of leading tokens that end at or before it."""
        if not offsets:
            return []
        # Tokens that the tokenizer appends have the span (0, 0).
        ends = list(accumulate((end for _, end in self.encoding.offsets), max))
        if self.composes:
            offsets = [_before_composition(self.text, offset) for offset in offsets]
        return [bisect_right(ends, offset) if offset else 0 for offset in offsets]


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        normalizer = tokenizer.backend_tokenizer.normalizer
        self.max_tokens = max_tokens
        self.guard = LengthGuard(tokenizer, max_tokens, lambda text: len(self._tokenize(text, False)))
        self._tokenizer = tokenizer
        self._composes = normalizer is not None and "\u00e9" in normalizer.normalize_str("e\u0301")

    def encode(self, text: str, *, add_special_tokens: bool) -> EncodedText:
        self.guard.check(text)
        encoding = self._tokenize(text, add_special_tokens)
        if len(encoding) > self.max_tokens:
            raise too_long(self.max_tokens, len(encoding))
        return EncodedText(text, encoding.ids, encoding, self._composes)

    def encode_continuation(self, text: str) -> list[int]:
        """Ids to follow others. SentencePiece's kind of tokenizer would put a space before a text that stands alone."""
        token_ids = self.encode(text, add_special_tokens=False).token_ids
        if is_byte_level(self._tokenizer):
            return token_ids
        before, joined = (self._tokenize(each, False).ids for each in ("\n", f"\n{text}"))
        return joined[len(before) :] if joined[: len(before)] == before else token_ids

    def _tokenize(self, text: str, add_special_tokens: bool) -> Any:
        # The back end keeps the truncation and padding of its last caller. Going through the tokenizer resets them.
        batch = self._tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
        return batch.encodings[0]


def _before_composition(text: str, offset: int) -> int:
    """Moves `offset` back until NFC joins nothing across it.

    The tokenizer gives a composed character the span of its first part alone, so its token seems to end early.
    """
    start, end = max(0, offset - _COMPOSITION_REACH), offset + _COMPOSITION_REACH
    whole = _nfc(text[start:end])
    while offset > start and _nfc(text[start:offset]) + _nfc(text[offset:end]) != whole:
        offset -= 1
    return offset


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
