"""ReplaySSM against plain decode, by whole steps of the engine and whole flush cycles."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import distinct_prompts
from benchmarks.gpu.engines import Engines, require_same_answers
from benchmarks.gpu.rows import Row
from hybridlm import LLM, SamplingParams
from hybridlm.inputs import Prompt


def measure(bench: Bench, engines: Engines) -> Iterator[Row]:
    # One step prefills them all, so every later step decodes the whole batch.
    length = engines.step_tokens // bench.batch
    prompts = distinct_prompts(bench.batch, length)
    past_a_flush = SamplingParams(temperature=0, max_tokens=bench.ring_length + 2, ignore_eos=True, logprobs=0)
    both = engines.without_replay, engines.replay
    require_same_answers(*(llm.generate(prompts, past_a_flush, use_tqdm=False) for llm in both))

    rounds = [[_seconds_per_step(llm, prompts, bench.ring_length) for llm in both] for _ in range(bench.rounds)]
    plain, replay = (1000 * statistics.median(samples) for samples in zip(*rounds, strict=True))
    yield Row(
        f"ReplaySSM against plain decode, {engines.shape}, batch {bench.batch}",
        plain / replay,
        "x",
        must_reach=1.15,
        aim=1.3,
        note=f"{replay:.2f} ms a step against {plain:.2f} ms, after prompts of only {length} tokens",
        details={"plain_ms": plain, "replay_ms": replay},
    )


def _seconds_per_step(llm: LLM, prompts: list[Prompt], cycle: int) -> float:
    """Over two cycles, between tokens that both have a step in flight behind them."""
    steps, arrivals = 2 * cycle, []
    llm.reset_prefix_cache()
    for index, prompt in enumerate(prompts):
        llm.engine.add_request(str(index), prompt, SamplingParams(temperature=0, max_tokens=steps + 3, ignore_eos=True))
    while llm.engine.has_unfinished_requests():
        if outputs := llm.engine.step():
            arrivals.append(time.perf_counter())
            if len(outputs) != len(prompts):
                raise RuntimeError(f"A step advanced {len(outputs)} requests, not the batch of {len(prompts)}.")
    return (arrivals[1 + steps] - arrivals[1]) / steps
