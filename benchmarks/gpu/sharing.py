"""How much of the tokens that sharing saves the whole model turns into time."""

import statistics
from collections.abc import Iterator

import numpy as np

from benchmarks.common import TOKEN_IDS
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.engines import Engines, require_same_answers
from benchmarks.gpu.rows import Row
from hybridlm import SamplingParams
from hybridlm.inputs import Prompt
from serving.cli.demo import measure_cold


def measure(bench: Bench, engines: Engines) -> Iterator[Row]:
    (shared, suffixes, suffix_tokens), llm, rng = bench.fan_out, engines.plain, np.random.default_rng(0)
    prefix, tails = rng.integers(*TOKEN_IDS, shared).tolist(), rng.integers(*TOKEN_IDS, (suffixes, suffix_tokens))
    tails[:, 0] = TOKEN_IDS[0] + np.arange(suffixes)  # they part at once
    together: list[Prompt] = [{"prompt_token_ids": prefix + tail} for tail in tails.tolist()]
    apart: list[Prompt] = [
        {"prompt_token_ids": prefix + tail, "cache_salt": str(index)} for index, tail in enumerate(tails.tolist())
    ]
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    first, second = (measure_cold(llm, prompts, params) for prompts in (together, apart))
    require_same_answers(first.results, second.results)

    rounds = [
        [measure_cold(llm, prompts, params).seconds for prompts in (together, apart)] for _ in range(bench.rounds)
    ]
    with_ms, without_ms = (1000 * statistics.median(samples) for samples in zip(*rounds, strict=True))
    # From the prompts, not from what the engine computed: a token that it failed to share must count against it.
    token_ratio = suffixes * (shared + suffix_tokens) / (shared + suffixes * suffix_tokens)
    yield Row(
        f"{shared} shared + {suffixes} x {suffix_tokens}, {engines.shape}, share of the token ratio",
        100 * without_ms / with_ms / token_ratio,
        "%",
        must_reach=90,
        aim=98,
        note=f"{with_ms:.1f} ms against {without_ms:.1f} ms, for {first.prefill_tokens} tokens against "
        f"{second.prefill_tokens}, in steps of up to {engines.step_tokens}",
        details={
            "with_ms": with_ms,
            "without_ms": without_ms,
            "with_tokens": first.prefill_tokens,
            "without_tokens": second.prefill_tokens,
        },
    )
