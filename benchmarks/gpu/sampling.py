"""What the sampler's settings cost in a whole step of the full batch, and whether the draws obey them."""

import math
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.answers import require_greedy
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import Decoded, answer_tokens, distinct_prompts, few_programs, time_decode
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row
from hybridlm import RequestOutput

_TEMPERATURE, _TOP_K, _TOP_P = 0.7, 20, 0.8  # what Qwen recommends
_GREEDY = "greedy"
SETTINGS: MappingProxyType[str, dict[str, Any]] = MappingProxyType(
    {
        _GREEDY: {"temperature": 0},
        "top-k with top-p": {"temperature": _TEMPERATURE, "top_k": _TOP_K, "top_p": _TOP_P},
        "logprobs": {"temperature": 0, "logprobs": 5},
    }
)


def measure(bench: Bench, engines: Engines, setting: str) -> Iterator[Row]:
    length, name = engines.step_tokens // bench.batch, f"Sampling, batch {bench.batch}, {setting}"
    prompts = distinct_prompts(bench.batch, length)
    max_tokens = answer_tokens(bench, engines.step_tokens, bench.batch, length)

    def run(settings: dict[str, Any]) -> Decoded:
        with few_programs(engines.plain, bench.batch):
            decoded = time_decode(bench, engines.plain, prompts, max_tokens, **settings)
            if not settings["temperature"]:
                require_greedy(engines.plain, decoded.results[-1])
        return decoded

    greedy = run(SETTINGS[_GREEDY])
    greedy_ms = 1000 * greedy.seconds
    if setting == _GREEDY:
        note = f"with rows of only {greedy.context:.0f} tokens, so that the sampler's part is at its largest"
        yield Row(f"{name}, a whole step", greedy_ms, "ms", None, None, note, {"ms": greedy_ms}, lower_is_better=True)
        return
    settings = SETTINGS[setting]
    require_obeyed(run(settings | {"logprobs": _TOP_K}).results, truncated="top_k" in settings)
    ms = 1000 * run(settings).seconds
    note, details = f"{ms:.2f} ms a step against {greedy_ms:.2f} ms", {"ms": ms, "greedy_ms": greedy_ms}
    yield Row(f"{name}, time added", 100 * (ms / greedy_ms - 1), "%", None, None, note, details, lower_is_better=True)


def require_obeyed(results: list[RequestOutput], *, truncated: bool) -> None:
    """By the log-probabilities that came with each token. Greedy draws take the best, and others one that is kept."""
    all_best = True
    for completion in (result.outputs[0] for result in results):
        for token, entry in zip(completion.token_ids, completion.logprobs or [], strict=True):
            values = [each.logprob for each in sorted(entry.values(), key=lambda each: each.rank)]
            if values != sorted(values, reverse=True) or not sum(map(math.exp, values)) < 1.001:
                raise Disagreement("The log-probabilities are out of order, or add up to more than 1.")
            weights = [math.exp((value - values[0]) / _TEMPERATURE) for value in values[:_TOP_K]]
            better = sum(value > entry[token].logprob for value in values)
            if better and not (truncated and sum(weights[:better]) < (_TOP_P + 1e-3) * sum(weights)):
                raise Disagreement(f"A token was drawn that its settings exclude: {better} others were likelier.")
            all_best &= not better
    if truncated and all_best:
        raise Disagreement("Every draw took the likeliest token.")
