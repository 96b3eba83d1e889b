"""What the fan-out benchmark needs of an engine."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from benchmarks.common import Answer


class Group(NamedTuple):
    listing: list[int]
    questions: list[list[int]]


type Contender = Callable[[list[Group], int], list[Answer]]
"""From an empty cache, that many greedy tokens for every question, in order."""


class Peer(NamedTuple):
    versions: dict[str, str]
    contenders: dict[str, Contender]
    rounded: Mapping[str, float] = MappingProxyType({})
    """For each contender that rounds more than float32 does, how far a log-probability may be from ours."""
    slow: tuple[str, ...] = ()
    """The contenders that answer one question at a time."""
