"""What a job tells its user: a bar while it runs, and the work that it did."""

import sys
from dataclasses import dataclass
from typing import Any, Self

from tqdm import tqdm

from hybridlm import Stats


def progress_bar(done: int, total: int) -> "tqdm[Any]":
    """A log gets a line now and then, where a terminal has one that is redrawn."""
    for_log: dict[str, Any] = {"mininterval": 10, "maxinterval": 60, "bar_format": "{l_bar}{r_bar}\n"}
    return tqdm(total=total, initial=done, desc="Rows", unit="row", **({} if sys.stderr.isatty() else for_log))


@dataclass(frozen=True)
class Work:
    """Of one run. The time leaves out the model's start."""

    computed_tokens: int = 0
    saved_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0

    @classmethod
    def between(cls, before: Stats, after: Stats, seconds: float) -> Self:
        return cls(
            computed_tokens=after.prefill_tokens - before.prefill_tokens,
            saved_tokens=after.cached_tokens - before.cached_tokens,
            generated_tokens=after.generated_tokens - before.generated_tokens,
            seconds=seconds,
        )

    def __str__(self) -> str:
        share = self.saved_tokens / max(self.computed_tokens + self.saved_tokens, 1)
        return (
            f"This run: {self.computed_tokens:,} prompt tokens computed, {self.saved_tokens:,} saved ({share:.0%}), "
            f"{self.generated_tokens:,} generated, in {self.seconds:.1f} s."
        )
