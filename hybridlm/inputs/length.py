"""Refuses text that cannot fit without tokenizing all of it, which takes about a second a megabyte."""

import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache

from hybridlm.inputs.tokenizer import Tokenizer, is_byte_level, token_bytes
from hybridlm.inputs.validation import too_long, utf8

_PIECE_CHARACTERS = 1 << 15
# Tokens up to this many bytes are not indexed: any text is assumed to match one.
_SHORT_TOKEN = 16
# Up to this many bytes for each token allowed, tokenizing all of the text is quick enough.
_BYTES_PER_TOKEN = 2


class LengthGuard:
    """Two lower bounds on a text's token count, each summed over pieces and abandoned once it passes the limit.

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
        total = 0
        for count in counts:
            total += count
            if total > self._limit:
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
