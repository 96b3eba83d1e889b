"""Tokenizes text, and turns character offsets into token counts."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

from hybridlm.inputs.tokenizer import Tokenizer, is_byte_level, token_bytes
from hybridlm.inputs.validation import too_long, utf8

# Unicode's stream-safe format allows 30 combining marks in a row.
_COMPOSITION_REACH = 32
_PIECE_CHARACTERS = 1 << 15
# Tokens up to this many bytes are not indexed: any text is assumed to match one.
_SHORT_TOKEN = 16
# Up to this many bytes for each token allowed, tokenizing all of the text is quick enough.
_BYTES_PER_TOKEN = 2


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
        self.tokenizer = tokenizer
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
        if is_byte_level(self.tokenizer):
            return token_ids
        before, joined = (self._tokenize(each, False).ids for each in ("\n", f"\n{text}"))
        return joined[len(before) :] if joined[: len(before)] == before else token_ids

    def _tokenize(self, text: str, add_special_tokens: bool) -> Any:
        # The back end keeps the truncation and padding of its last caller. Going through the tokenizer resets them.
        batch = self.tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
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


class LengthGuard:
    """Refuses text that cannot fit without tokenizing all of it, which takes about a second a megabyte.

    It has two lower bounds on the token count, each summed over pieces and abandoned once it passes the limit.
    Tokenizing the pieces is slow only where the tokens are long, as in a run of spaces. Covering the bytes with the
    vocabulary's long tokens is loose where they are short, but costs one look-up a token whatever their length.
    """

    def __init__(self, tokenizer: Tokenizer, limit: int, count_tokens: Callable[[str], int]) -> None:
        backend = tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._limit = limit
        self._count_tokens = count_tokens
        self._normalizer = backend.normalizer
        # The cover holds if the tokens spell the normalized text, byte for byte.
        self._can_cover = (
            is_byte_level(tokenizer)
            and (backend.normalizer is None or type(backend.normalizer).__name__ == "NFC")
            and not any(token.lstrip or token.rstrip for token in added)
        )
        tokens = [token_bytes(token) for token in backend.get_vocab(False) if len(token) > _SHORT_TOKEN]
        tokens += [token.content.encode() for token in added]
        self._width = max([_SHORT_TOKEN, *map(len, tokens)])
        tails = {token[start:] for token in tokens for start in range(len(token) - _SHORT_TOKEN)}
        self._tail_starts = frozenset(tail[:_SHORT_TOKEN] for tail in tails)
        # As big-endian numbers of one width, byte strings keep their order and XOR finds their first difference.
        self._tails = sorted({0, 256**self._width - 1, *map(self._number, tails)})

    def check(self, text: str) -> None:
        """Raises if `text` is not valid Unicode or is sure to be too long. Text that passes may still be too long."""
        size = len(utf8(text, "The prompt"))
        if size <= max(_PIECE_CHARACTERS, _BYTES_PER_TOKEN * self._limit):
            return
        if self._can_cover and size > _SHORT_TOKEN * self._limit:
            # A cut splits one token, and may keep one character from composing.
            self._check_sum(self._cover(self._normalized(piece)) - 2 for piece in _pieces(text))
        # At worst the token at a cut falls apart into bytes.
        self._check_sum(self._count_tokens(piece) - self._width for piece in _pieces(text))

    def _check_sum(self, counts: Iterator[int]) -> None:
        if any(total > self._limit for total in accumulate(counts)):
            raise too_long(self._limit)

    def _normalized(self, piece: str) -> bytes:
        data = piece.encode()
        if self._normalizer is None:
            return data
        # Python's NFC is the faster on text that is nearly ASCII, but quadratic in a run of combining marks.
        if len(data) - len(piece) < _PIECE_CHARACTERS // 32:
            return unicodedata.normalize("NFC", piece).encode()
        return data if unicodedata.is_normalized("NFC", piece) else self._normalizer.normalize_str(piece).encode()

    def _cover(self, data: bytes) -> int:
        """The steps that cross `data` when each takes the longest tail of a token. No tokenization gets ahead of it."""
        match = cache(self._longest_match)
        steps = position = 0
        while position < len(data):
            if data[position : position + _SHORT_TOKEN] in self._tail_starts:
                position += match(data[position : position + self._width])
            else:
                position += _SHORT_TOKEN
            steps += 1
        return steps

    def _longest_match(self, data: bytes) -> int:
        number = self._number(data)
        index = bisect_left(self._tails, number, 1)
        difference = min(number ^ self._tails[index - 1], number ^ self._tails[index])
        return (8 * self._width - difference.bit_length()) // 8

    def _number(self, data: bytes) -> int:
        return int.from_bytes(data.ljust(self._width, b"\0"))


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
