"""Takes the checkpoint marker out of text."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from hybridlm.inputs.errors import describe

MAX_MARKERS = 16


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
