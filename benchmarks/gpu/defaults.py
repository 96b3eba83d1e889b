"""Whether an engine with no options starts, and whether the sizes that it chose hold under a full load."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.gpu import models
from benchmarks.gpu.answers import answer, require_greedy
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import answer_tokens, distinct_prompts, few_programs
from benchmarks.gpu.engines import Engines, open_default
from benchmarks.gpu.rows import Row
from benchmarks.gpu.vision import photo_prompt
from hybridlm import LLM, RequestOutput, SamplingParams
from hybridlm.runner.device import find_device

_SIZES = ("max_num_seqs", "max_num_batched_tokens", "max_model_len", "kv_cache_tokens", "num_snapshot_slots")
_MOST_PROGRAMS = 12
_SPARSE_CARD_BYTES = 75 * 10**9


def measure_start(bench: Bench, engines: Engines) -> Iterator[Row]:
    start, name = engines.default, f"A default engine, {engines.shape}"
    sizes = _sizes(start.llm)
    note = "it chose " + ", ".join(f"{option}={size}" for option, size in sizes.items())
    yield Row(f"{name}, time to its first answer", start.seconds, "s", None, None, note, sizes, lower_is_better=True)
    hits = start.cache_hits
    note = f"the start had {hits} hits in the compilation cache, where a cold one has none"
    name = f"{name}, programs before it"
    yield Row(name, start.programs, "", _MOST_PROGRAMS + 1, None, note, {"cache_hits": hits}, lower_is_better=True)


def measure_background(bench: Bench, engines: Engines) -> Iterator[Row]:
    """For a while, not until all programs are compiled, which would take minutes of the card."""
    llm, times = engines.default.llm, list[float]()
    params, before = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True), llm.stats().compilations
    while not times or sum(times) < bench.background_seconds:
        llm.reset_prefix_cache()
        for index, prompt in enumerate(distinct_prompts(4, 24)):
            llm.engine.add_request(str(index), prompt, params)
        while llm.engine.has_unfinished_requests():
            began, results = time.perf_counter(), llm.engine.step()
            times.append(time.perf_counter() - began)
    require_greedy(llm, results[-1])
    if finished := llm._core.runner.compiler.finished.done():
        llm.wait_until_compiled()  # raises if a program did not compile
    details = {"median_ms": 1000 * statistics.median(times), "programs": llm.stats().compilations - before}
    note = (
        f"the median of {len(times)} steps is {details['median_ms']:.1f} ms; in their {sum(times):.0f} s, "
        f"{details['programs']} programs were compiled, and {'none' if finished else 'more'} are left"
    )
    name = f"A default engine, {engines.shape}, longest step while it compiles"
    yield Row(name, 1000 * max(times), "ms", None, None, note, details, lower_is_better=True)


def measure_sizing(bench: Bench, engines: Engines) -> Iterator[Row]:
    yield _under_load(bench, engines.default_sized, engines.shape)


def measure_experts(bench: Bench) -> Iterator[Row]:
    """The weights leave so little of an 80 GB card that any error in the sizing shows."""
    if not bench.is_toy and find_device().total_bytes < _SPARSE_CARD_BYTES:
        yield Row(_name(models.SPARSE), None, "", None, None, "the model needs a card of 80 GB", {})
    else:
        llm = open_default(bench, models.SPARSE, enforce_eager=True)
        yield _under_load(bench, llm, "toy with experts" if bench.is_toy else models.SPARSE)


def _under_load(bench: Bench, llm: LLM, shape: str) -> Row:
    """Every row runs, in full steps and with the sampler's costliest settings. A large photo follows."""
    sizes = _sizes(llm)
    rows, step_tokens = int(sizes["max_num_seqs"]), int(sizes["max_num_batched_tokens"])
    length = max(1, min(2 * step_tokens, int(sizes["kv_cache_tokens"]) // 2) // rows)
    usual: dict[str, Any] = {"max_tokens": answer_tokens(bench, step_tokens, rows, length), "ignore_eos": True}
    costly: dict[str, Any] = {"top_k": 20, "top_p": 0.8, "presence_penalty": 1.5, "logprobs": 20, "prompt_logprobs": 1}
    most, results = 0, dict[str, RequestOutput]()
    for index, prompt in enumerate(distinct_prompts(rows, length)):
        settings = costly if index else {"temperature": 0}
        llm.engine.add_request(str(index), prompt, SamplingParams(**usual, **settings))
    with few_programs(llm, rows):
        while llm.engine.has_unfinished_requests():
            advanced = llm.engine.step()
            most = max(most, len(advanced))
            results |= {result.request_id: result for result in advanced}
        (results["photo"],) = answer(llm, [photo_prompt(llm, *bench.photos[-1])], 1)
        if broken := sum(result.outputs[0].finish_reason != "length" for result in results.values()):
            raise RuntimeError(f"{broken} of {len(results)} requests ended with an error.")
        require_greedy(llm, results["0"])

    note = (
        f"of max_num_seqs={rows}, beside {sizes['kv_cache_tokens']} tokens and {sizes['num_snapshot_slots']} snapshots"
    )
    if memory := jax.devices()[0].memory_stats():
        sizes |= {"peak_bytes": memory["peak_bytes_in_use"], "limit_bytes": memory["bytes_limit"]}
        note += f"; at most {sizes['peak_bytes'] / 2**30:.1f} of {sizes['limit_bytes'] / 2**30:.1f} GiB were in use"
    return Row(_name(shape), most, "", rows, None, note, sizes)


def _name(shape: str) -> str:
    return f"Default sizes, {shape}, sequences at once"


def _sizes(llm: LLM) -> dict[str, float]:
    return {name: getattr(llm._core._limits, name) for name in _SIZES}
