"""Seeded traffic. A session is a list of rounds; a round is sent at once, when the round before has been answered.

Chats follow Qwen3.5's template: the generation prompt opens a think block, and the next user message removes the think
blocks of all turns before it.
"""

import random
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

_START, _END, _USER, _ASSISTANT, _THINK, _END_THINK = range(6)
_ASSISTANT_HEADER = [_START, _ASSISTANT]
_GENERATION_PROMPT = [*_ASSISTANT_HEADER, _THINK]


class Call(NamedTuple):
    prompt: list[int]
    boundary: int
    answer: list[int]


type Session = list[list[Call]]


def _text(rng: random.Random, median: int, spread: float = 0.6) -> list[int]:
    """Random tokens, of a log-normal length."""
    return rng.choices(range(10, 50_000), k=2 + int(median * rng.lognormvariate(0, spread)))


def _plain(prompt: list[int], answer: list[int]) -> Call:
    return Call(prompt, len(prompt) - 1, answer)


def _conversation(rng: random.Random, system: list[int], turns: int, tool_calls: Callable[[], int]) -> Session:
    history, rounds = list(system), []
    for turn in range(turns):
        history += [_START, _USER, *(_text(rng, 60) if turn else _text(rng, 400, spread=1)), _END]
        in_loop = list(history)
        for calls_left in range(tool_calls(), -1, -1):
            reply = [*_text(rng, 30 if calls_left else 80), _END]
            answer = [*_text(rng, 40), _END_THINK, *reply]
            rounds.append([Call(in_loop + _GENERATION_PROMPT, len(in_loop), answer)])
            result = [_START, _USER, *_text(rng, 200), _END] if calls_left else []
            in_loop += _GENERATION_PROMPT + answer + result
            history += _ASSISTANT_HEADER + reply + result
    return rounds


def chat(rng: random.Random, system: list[int]) -> Session:
    return _conversation(rng, system, rng.randint(2, 14), lambda: 0)


def agent(rng: random.Random, system: list[int]) -> Session:
    return _conversation(rng, system, rng.randint(1, 4), lambda: rng.randint(1, 6))


def fan_out(rng: random.Random, system: list[int]) -> Session:
    """Three rounds of eight questions on one document, with no markers."""
    document = system + _text(rng, 800)
    return [[_plain(document + _text(rng, 24), _text(rng, 6)) for _ in range(8)] for _ in range(3)]


def edits(rng: random.Random, system: list[int]) -> Session:
    """A long document that is sent again and again, each time changed at a random place."""
    document, rounds = _text(rng, 8000, spread=0.3), []
    for _ in range(4):
        rounds.append([_plain(system + document, _text(rng, 6))])
        place = rng.randrange(len(document))
        document = document[:place] + _text(rng, 20) + document[place:]
    return rounds


WORKLOADS: Mapping[str, Callable[[random.Random, list[int]], Session]] = MappingProxyType(
    {"fan-out": fan_out, "chat": chat, "agent": agent, "edits": edits}
)


def sessions(workload: str, count: int, seed: int) -> list[Session]:
    rng = random.Random(seed)
    system = _text(rng, 200, spread=0)
    return [WORKLOADS[workload](rng, system) for _ in range(count)]
