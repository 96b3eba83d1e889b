"""Turns generated tokens into text, one at a time, and watches for stop strings."""

import codecs
from collections.abc import Sequence

from hybridlm.inputs import Tokenizer
from hybridlm.inputs.byte_level import is_byte_level, token_bytes

# A character has at most four bytes, so text that is still broken after this many tokens stays broken.
_MAX_PENDING_TOKENS = 8


class Detokenizer:
    """The text of one output. `text` only grows: what may still be taken back is held until it is certain."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        stop: Sequence[str],
        skip_special_tokens: bool,
        include_stop_str_in_output: bool = False,
    ) -> None:
        added = tokenizer.added_tokens_decoder if skip_special_tokens else {}
        self._backend = tokenizer.backend_tokenizer
        self._skipped = frozenset(token_id for token_id, token in added.items() if token.special)
        self._decoder = _ByteDecoder() if is_byte_level(tokenizer) else _WindowDecoder(tokenizer)
        self._stop = tuple(string for string in stop if string)
        self._include_stop = include_stop_str_in_output
        self._shown: list[str] = []
        self._held = ""
        self._finished = False

    @property
    def text(self) -> str:
        self._shown = ["".join(self._shown)]
        return self._shown[0]

    def append(self, token_id: int, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completed, if any. Tokens after a stop or `finish` are ignored."""
        token = None if self._finished or token_id in self._skipped else self._backend.id_to_token(token_id)
        if token is None or not (new := self._decoder.feed(token)):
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

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: str) -> str:
        return self._utf8.decode(token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _WindowDecoder:
    """For other vocabularies, where a token's text depends on the token before it, as a leading space does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._join = tokenizer.convert_tokens_to_string
        self._context: list[str] = []
        self._pending: list[str] = []

    def feed(self, token: str) -> str:
        self._pending.append(token)
        if len(self._pending) < _MAX_PENDING_TOKENS and self._join(self._pending).endswith("\ufffd"):
            return ""
        return self.flush()

    def flush(self) -> str:
        new = self._join(self._context + self._pending)[len(self._join(self._context)) :]
        self._context, self._pending = self._pending, []
        return new
