"""The pieces that the check is cut into. The command's own process imports this, and so it imports no JAX."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from benchmarks.gpu.rows import Row


class Part(NamedTuple):
    """Gives one row, or a few from the same run. A check that was stopped goes on at the start of a part."""

    measure: str
    case: str
    stage: str
    """Parts of one stage that follow each other share a process, with its engines. A new stage gets an empty card."""
    long: bool = False
    """It may take twice as long as others before it counts as hung."""

    @property
    def name(self) -> str:
        return f"{self.measure} {self.case}".strip()


class Machine(NamedTuple):
    hardware: str
    versions: dict[str, str]


class Stage(NamedTuple):
    """What a measuring process offers. It lists the parts of all stages, the most telling first."""

    machine: Machine
    parts: dict[Part, Callable[[], Iterable[Row]]]


FIRST_STAGE = "default engine"
