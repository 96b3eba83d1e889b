"""What a run shows: its progress, and its summary."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm


@dataclass(frozen=True)
class Summary:
    """The rows are the whole job's. The tokens and the time, which leaves out the model's start, are this run's."""

    path: Path
    num_rows: int
    num_failed: int
    num_earlier: int
    computed_tokens: int = 0
    saved_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        earlier = f" Earlier runs wrote {self.num_earlier:,} of the rows." if self.num_earlier else ""
        share = self.saved_tokens / max(self.computed_tokens + self.saved_tokens, 1)
        return (
            f"{self.path}: {self.num_rows - self.num_failed:,} answered, {self.num_failed:,} failed.{earlier}\n"
            f"This run: {self.computed_tokens:,} prompt tokens computed, {self.saved_tokens:,} saved ({share:.0%}), "
            f"{self.generated_tokens:,} generated, in {self.seconds:.1f} s."
        )


def progress_bar(done: int, total: int) -> "tqdm[Any]":
    """A log gets a line now and then, where a terminal has one that is redrawn."""
    for_log: dict[str, Any] = {"mininterval": 10, "maxinterval": 60, "bar_format": "{l_bar}{r_bar}\n"}
    return tqdm(total=total, initial=done, desc="Rows", unit="row", **({} if sys.stderr.isatty() else for_log))
