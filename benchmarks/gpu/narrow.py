"""Narrow weights and FP8 pages, each against the same work in bfloat16."""

import statistics
import time
from collections.abc import Iterator
from types import MappingProxyType

from benchmarks.gpu import inputs
from benchmarks.gpu.answers import require_greedy
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import answer_tokens, distinct_prompts, few_programs, time_decode
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.workload import Workload, checked_seconds
from hybridlm import LLM, SamplingParams
from hybridlm.loading.weights import size_in_bytes

DECODE_GOALS = MappingProxyType({"block-fp8": 1.6, "int4": None, "int8": None})
EXPERT_FORMS = ("block-fp8", "int4", "nvfp4")


def measure_decode(bench: Bench, engines: Engines, weights: str) -> Iterator[Row]:
    prompts = distinct_prompts(1, engines.step_context)
    max_tokens = answer_tokens(bench, engines.step_tokens, 1, engines.step_context)

    def seconds(llm: LLM) -> float:
        with few_programs(llm, 1):
            decoded = time_decode(bench, llm, prompts, max_tokens, temperature=0)
            require_greedy(llm, decoded.results[0])
        return decoded.seconds

    both = engines.single(None), engines.single(weights)
    name = f"Decode in {weights} over bfloat16, {engines.shape}, batch 1"
    yield _row(name, [seconds(llm) for llm in both], [llm.stats().weight_bytes for llm in both], DECODE_GOALS[weights])


def measure_prefill(bench: Bench, engines: Engines, weights: str) -> Iterator[Row]:
    """The arithmetic is the same, so this shows what widening costs, and our product against the library's."""
    prompts, params = distinct_prompts(1, engines.step_tokens), SamplingParams(temperature=0, max_tokens=2)

    def seconds(llm: LLM) -> float:
        samples = []
        with few_programs(llm, 1):
            require_greedy(llm, *llm.generate(prompts, params, use_tqdm=False))
            for _ in range(bench.rounds):
                llm.reset_prefix_cache()
                began = time.perf_counter()
                llm.generate(prompts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
                samples.append(time.perf_counter() - began)
        return statistics.median(samples)

    both = engines.single(None), engines.single(weights)
    name = f"Prefill in {weights} over bfloat16, {engines.shape}, {engines.step_tokens} tokens"
    yield _row(name, [seconds(llm) for llm in both], [llm.stats().weight_bytes for llm in both])


def measure_experts(bench: Bench, form: str) -> Iterator[Row]:
    """One grouped product of Qwen3.5-35B-A3B, with the rows of a decode step and with those of a prefill."""
    for tokens in bench.expert_tokens:
        mean_group = max(1, tokens * bench.active_experts // bench.experts[0])
        wide = inputs.grouped_matmul(bench, mean_group, "bfloat16")
        narrow = inputs.narrow_product(bench, mean_group * bench.experts[0], bench.experts, form)
        yield _kernels_row(bench, f"Experts in {form} over bfloat16, {tokens} tokens", wide, narrow, slice(1, 2))


def measure_pages(bench: Bench) -> Iterator[Row]:
    rows, context = bench.long_context
    wide = inputs.attention_decode(bench, rows, context)
    name = f"Attention on FP8 pages over bfloat16, {rows} x {context}"
    yield _kernels_row(bench, name, wide, inputs.with_fp8_pages(wide), slice(1, 3))


def _kernels_row(bench: Bench, name: str, wide: Workload, narrow: Workload, stored: slice) -> Row:
    """`stored` are the operands that differ."""
    sizes = [size_in_bytes(workload.operand_sets[0][stored]) for workload in (wide, narrow)]
    return _row(name, checked_seconds(bench, Variant(bench.backend), wide, narrow), sizes)


def _row(name: str, seconds: list[float], sizes: list[int], goal: float | None = None) -> Row:
    """Each list has the wide figure first."""
    (wide_ms, ms), (wide_bytes, narrow_bytes) = (1000 * each for each in seconds), sizes
    note = f"{ms:.3f} ms against {wide_ms:.3f} ms, with {narrow_bytes / wide_bytes:.2f} of the bytes"
    details = {"ms": ms, "wide_ms": wide_ms, "bytes": narrow_bytes, "wide_bytes": wide_bytes}
    return Row(name, wide_ms / ms, "x", goal, None, note, details)
