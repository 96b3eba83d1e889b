"""What the fan-out benchmark needs of an engine."""

from collections.abc import Callable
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
