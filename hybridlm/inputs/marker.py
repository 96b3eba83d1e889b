"""Takes the checkpoint marker out of text, and out of token ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from hybridlm.inputs.text import EncodedText, TextEncoder
from hybridlm.inputs.tokenizer import Tokenizer
from hybridlm.inputs.validation import describe

MAX_MARKERS = 16
_MAX_CHARACTER_BYTES = 4
# How many more tokens the words beside a marker may take than they do without it.
_NEIGHBOUR_TOKENS = 32


def check_marker_count(count: int) -> None:
    if count > MAX_MARKERS:
        raise ValueError(f"The prompt has too many checkpoint markers: at most {MAX_MARKERS} are allowed.")


@dataclass(frozen=True)
class Marker:
    """`text` is None when markers are off. `added_tokens` are the tokenizer's, special or not."""

    text: str | None
    added_tokens: tuple[str, ...]

    def strip(self, text: str) -> tuple[str, list[int]]:
        """The text without markers, and the offset in it at which each one stood."""
        if self.text is None or self.text not in text:
            return text, []
        parts = text.split(self.text, MAX_MARKERS + 1)
        check_marker_count(len(parts) - 1)
        stripped, offsets = "".join(parts), list(accumulate(map(len, parts[:-1])))
        self.check_splices(stripped, offsets)
        return stripped, offsets

    def shift(self, offset: int, marker_offsets: list[int]) -> int:
        """Maps an offset in the marked text to the stripped text, given the offsets that `strip` returned."""
        for start in marker_offsets:
            if offset > start:
                offset = max(start, offset - len(self.text or ""))
        return offset

    def check_splices(self, stripped: str, offsets: Iterable[int]) -> None:
        """Text that was screened for control tokens must not gain one when its markers go."""
        for offset in offsets:
            for token in filter(None, (self.text, *self.added_tokens)):
                if token in stripped[max(0, offset - len(token) + 1) : offset + len(token) - 1]:
                    kind = "another marker" if token == self.text else "the special token"
                    raise ValueError(
                        f"Removing a checkpoint marker would splice together {kind} {describe(token)}. Move the marker."
                    )


class TokenMarkers:
    """For ids in which a router that tokenized the prompt left the marker merged with its neighbours."""

    def __init__(self, tokenizer: Tokenizer, encoder: TextEncoder, marker: Marker) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._encoder = encoder
        self._marker = marker
        self._known_ids = len(tokenizer)
        added = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        self.marker_id = added.pop(marker.text, None) if marker.text else None
        self._added_ids = frozenset(added.values())
        # The most tokens by which removing the markers shortens a prompt.
        self.max_removed = MAX_MARKERS * (len(marker.text.encode()) + _NEIGHBOUR_TOKENS) if marker.text else 0

    def strip(self, token_ids: list[int], positions: list[int]) -> tuple[list[int], list[int]]:
        """The ids without markers, and the checkpoints in them: one for each marker and each of `positions`."""
        marker = self._marker.text
        if marker is None or marker not in self._decode(token_ids):
            return token_ids, positions

        stripped: list[int] = []
        checkpoints: list[int] = []
        copied = marker_count = 0
        for start, end in self._runs(token_ids):
            run = token_ids[start:end]
            marked = self._decode(run)
            text, offsets = self._marker.strip(marked)
            if not offsets:
                continue
            marker_count += len(offsets)
            check_marker_count(marker_count)
            encoded = self._encode_again(run, marked, text)

            checkpoints += [len(stripped) + p - copied for p in positions if copied <= p <= start]
            stripped += token_ids[copied:start]
            counts = encoded.tokens_before(offsets)
            counts += [self._move(p - start, run, marked, offsets, encoded) for p in positions if start < p < end]
            checkpoints += [len(stripped) + count for count in counts]
            stripped += encoded.token_ids
            copied = end
        checkpoints += [len(stripped) + p - copied for p in positions if p >= copied]
        return stripped + token_ids[copied:], checkpoints

    def _runs(self, token_ids: list[int]) -> Iterator[tuple[int, int]]:
        """The spans between added tokens. An id that has no text also ends one, since decoding would lose it."""
        start = 0
        for index, token_id in enumerate([*token_ids, self._known_ids]):
            if token_id >= self._known_ids or token_id in self._added_ids:
                if start < index:
                    yield start, index
                start = index + 1

    def _encode_again(self, run: list[int], marked: str, text: str) -> EncodedText:
        encoded = self._encoder.encode(text, add_special_tokens=False)
        if not self._added_ids.isdisjoint(encoded.token_ids):
            raise ValueError(
                "Removing a checkpoint marker would splice ordinary tokens near it into a special token. "
                "Use checkpoint_positions instead."
            )
        if "\ufffd" in text and self._backend.encode(marked, add_special_tokens=False).ids != run:
            raise ValueError(
                "The tokens around a checkpoint marker are not valid UTF-8, so removing it would change them. "
                "Use checkpoint_positions instead."
            )
        return encoded

    def _move(self, position: int, run: list[int], marked: str, offsets: list[int], encoded: EncodedText) -> int:
        """The count of new tokens that stands for the first `position` tokens of `run`."""
        # A position inside a character goes back to the character's start, then forward over the same tokens.
        for whole in range(position, max(-1, position - _MAX_CHARACTER_BYTES), -1):
            head = self._decode(run[:whole])
            if marked.startswith(head):
                break
        else:
            head = head[:-1]
        [count] = encoded.tokens_before([self._marker.shift(len(head), offsets)])
        partial = run[whole:position]
        return count + len(partial) if encoded.token_ids[count : count + len(partial)] == partial else count

    def _decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)
