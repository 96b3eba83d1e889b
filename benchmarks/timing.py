"""Clocks that several benchmarks use."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from benchmarks.common import greedy
from hybridlm import LLM, RequestOutput
from hybridlm.inputs import Prompt


def in_turns[K](runs: Mapping[K, Callable[[], float]], repeats: int) -> dict[K, float]:
    """The median of what each run returns. They take turns, so that a change in the machine's load meets all."""
    rounds = [[run() for run in runs.values()] for _ in range(repeats)]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_token_seconds(llm: LLM, prompt: Prompt) -> float:
    return seconds(lambda: llm.generate(prompt, greedy(1), use_tqdm=False))


def cold_prefill_seconds(llm: LLM, prompt: Prompt) -> float:
    llm.reset_prefix_cache()
    return first_token_seconds(llm, prompt)


def decode_steps(llm: LLM, prompts: Sequence[Prompt], steps: int) -> tuple[list[RequestOutput], float]:
    """The outputs, and the seconds per step from one token of the whole batch to the token `steps` later."""
    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, greedy(steps + 3))
    outputs: list[RequestOutput] = []
    arrivals = []
    while llm.engine.has_unfinished_requests():
        if len(advanced := llm.engine.step()) == len(prompts):
            outputs = advanced
            arrivals.append(time.perf_counter())
    if len(arrivals) < steps + 2:
        raise SystemExit(f"The {len(prompts)} requests did not decode together. Raise the engine's limits.")
    return outputs, (arrivals[1 + steps] - arrivals[1]) / steps
