"""Turns generated tokens into text, one at a time, and watches for stop strings."""

import codecs
from collections.abc import Iterable, Sequence

from hybridlm.inputs import Tokenizer
from hybridlm.inputs.byte_level import is_byte_level, token_bytes

# A character has at most four bytes, so text that is still broken after this many tokens stays broken.
_MAX_PENDING_TOKENS = 8


class Vocabulary:
    """What all outputs share of a tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.is_byte_level = is_byte_level(tokenizer)
        self.special = frozenset(id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special)
        self.pieces: dict[int, str] = {}
        """The text of the tokens seen so far that are whole characters, and read the same wherever they stand."""


class Detokenizer:
    """The text of one output. `text` only grows: what may still be taken back is held until it is certain."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        stop: Sequence[str],
        skip_special_tokens: bool,
        include_stop_str_in_output: bool = False,
    ) -> None:
        self._skipped = vocabulary.special if skip_special_tokens else frozenset()
        self._decoder = _ByteDecoder(vocabulary) if vocabulary.is_byte_level else _WindowDecoder(vocabulary.tokenizer)
        self._stop = tuple(string for string in stop if string)
        self._include_stop = include_stop_str_in_output
        self._shown: list[str] = []
        self._held = ""
        self._finished = False

    @property
    def text(self) -> str:
        text = "".join(self._shown)
        self._shown = [text]
        return text

    def append(self, token_id: int, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completed, if any. Tokens after a stop or `finish` are ignored."""
        if self._finished or token_id in self._skipped or not (new := self._decoder.feed(token_id)):
            return None
        tail = self._held + new
        if may_stop and (match := self._find_stop(tail)):
            start, stop = match
            self._shown.append(tail[: start + len(stop) if self._include_stop else start])
            self._finished = True
            return stop
        certain = min((_open_match(tail, stop) for stop in self._stop), default=len(tail))
        self._shown.append(tail[:certain])
        self._held = tail[certain:]
        return None

    def extend(self, token_ids: Iterable[int]) -> None:
        """For an output that has no stop strings."""
        for token_id in token_ids:
            if token_id not in self._skipped:
                self._shown.append(self._decoder.feed(token_id))

    def finish(self) -> None:
        """Releases what was held back, unless a stop string ended the text."""
        if not self._finished:
            self._shown.append(self._held + self._decoder.flush())
            self._finished = True

    def _find_stop(self, tail: str) -> tuple[int, str] | None:
        # A match that lies wholly in the held text was completed when stopping was not allowed.
        matches = [(tail.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stop]
        return min((match for match in matches if match[0] >= 0), default=None)


def _open_match(tail: str, stop: str) -> int:
    """Where the longest end of `tail` that could grow into `stop` starts; `len(tail)` if there is none."""
    start = tail.find(stop[0], max(0, len(tail) - len(stop) + 1))
    while start >= 0 and not stop.startswith(tail[start:]):
        start = tail.find(stop[0], start + 1)
    return start if start >= 0 else len(tail)


class _ByteDecoder:
    """Holds at most three bytes. tokenizers' DecodeStream decodes a whole run of invalid bytes again at each token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._backend = vocabulary.tokenizer.backend_tokenizer
        self._pieces = vocabulary.pieces
        self._pending = b""

    def feed(self, token_id: int) -> str:
        if not self._pending and (text := self._pieces.get(token_id)) is not None:
            return text
        held, data = self._pending, self._pending + token_bytes(self._backend.id_to_token(token_id) or "")
        text, consumed = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[consumed:]
        if not held and not self._pending:
            self._pieces[token_id] = text
        return text

    def flush(self) -> str:
        return self._pending.decode(errors="replace")


class _WindowDecoder:
    """For other vocabularies, where a token's text depends on the token before it, as a leading space does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._join = tokenizer.convert_tokens_to_string
        self._context: list[str] = []
        self._pending: list[str] = []

    def feed(self, token_id: int) -> str:
        if (token := self._backend.id_to_token(token_id)) is None:
            return ""
        self._pending.append(token)
        if len(self._pending) < _MAX_PENDING_TOKENS and self._join(self._pending).endswith("\ufffd"):
            return ""
        return self.flush()

    def flush(self) -> str:
        new = self._join(self._context + self._pending)[len(self._join(self._context)) :]
        self._context, self._pending = self._pending, []
        return new
