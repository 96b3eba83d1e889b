"""Times whole decode steps of an engine, with the sampler and the host's work."""

import math
import statistics
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.common import TOKEN_IDS
from benchmarks.gpu.bench import Bench
from hybridlm import LLM, RequestOutput, SamplingParams
from hybridlm.inputs import Prompt
from hybridlm.runner.buckets import round_up

_SETTLING_STEPS = 2
"""The first steps of the full batch may compile, and have no step in flight behind them."""


class Decoded(NamedTuple):
    seconds: float
    """Of one step."""
    context: float
    """The mean length of a row while it was timed."""
    results: list[RequestOutput]


def distinct_prompts(count: int, length: int) -> list[Prompt]:
    tokens = np.random.default_rng(0).integers(*TOKEN_IDS, (count, length))
    return [{"prompt_token_ids": ids, "cache_salt": str(index)} for index, ids in enumerate(tokens.tolist())]


def answer_tokens(bench: Bench, step_tokens: int, rows: int, own_tokens: int) -> int:
    """Enough for the first row, which decodes while the others are prefilled in what it leaves of each step."""
    prefill_steps = sum(own_tokens / max(1, step_tokens - running) for running in range(rows))
    return math.ceil(1.25 * prefill_steps) + _SETTLING_STEPS + bench.rounds * bench.timed_steps + 4


def few_programs(llm: LLM, rows: int) -> AbstractContextManager[object]:
    """Inside the block, an engine that compiles at first use pads every step to its largest prefill, or to `rows`.

    A decode step of `rows` keeps its usual program. The untimed steps around it would each compile one more.
    """
    buckets = llm._core.runner.buckets
    few = buckets._replace(tokens=buckets.tokens[-1:], rows=[round_up(rows, buckets.rows)])
    return patch.object(llm._core.runner, "buckets", few)


def time_decode(bench: Bench, llm: LLM, prompts: Sequence[Prompt], max_tokens: int, **settings: Any) -> Decoded:
    """The median over a few stretches of steps in which every prompt decodes. `settings` are of `SamplingParams`."""
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)
    ids, wanted = [str(index) for index in range(len(prompts))], _SETTLING_STEPS + bench.rounds * bench.timed_steps
    arrivals: list[float] = []
    llm.reset_prefix_cache()
    try:
        for name, prompt in zip(ids, prompts, strict=True):
            llm.engine.add_request(name, prompt, params)
        while len(arrivals) < wanted:
            if len(results := llm.engine.step()) == len(prompts):
                arrivals.append(time.perf_counter())
            elif arrivals or any(result.finished for result in results):
                raise RuntimeError(f"A step advanced {len(results)} requests, not the batch of {len(prompts)}.")
    finally:
        llm.engine.abort_request(ids)
        llm.engine.step()
    marks = arrivals[_SETTLING_STEPS - 1 :: bench.timed_steps]
    lengths = [len(result.prompt_token_ids) + len(result.outputs[0].token_ids) for result in results]
    context = statistics.mean(lengths) - (bench.rounds * bench.timed_steps + 1) / 2
    return Decoded(float(np.median(np.diff(marks))) / bench.timed_steps, context, results)
