"""Copies to pinned host memory and back, and the answers after a prefix has made that trip."""

import statistics
import time
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.common import random_tokens
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.answers import answer, difference_row, largest_difference
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row
from hybridlm import RequestOutput
from hybridlm.inputs import Prompt
from hybridlm.parallel.split import REPLICATED
from hybridlm.runner.device import find_group

_BLOCKS = 32


def measure_copies(bench: Bench) -> Iterator[Row]:
    """As the engine copies: many blocks at once. The first round may have to pin its memory, and is reported apart."""
    values = np.random.default_rng(0).integers(2**32, size=(_BLOCKS, bench.host_bytes // _BLOCKS // 4), dtype=np.uint32)
    group, rates = find_group(1), dict[str, list[float]](pinned_host=[], device=[])
    blocks = jax.block_until_ready(jax.device_put(list(values), group.sharding(REPLICATED)))
    for _ in range(1 + bench.rounds):
        for kind, samples in rates.items():
            began = time.perf_counter()
            blocks = jax.block_until_ready(jax.device_put(blocks, group.sharding(REPLICATED, kind)))
            samples.append(values.nbytes / (time.perf_counter() - began) / 1e9)
            if {block.sharding.memory_kind for block in blocks} != {kind}:
                raise Disagreement(f"A copy did not arrive in memory of the kind {kind}.")
    if not all(map(np.array_equal, blocks, values)):
        raise Disagreement("The blocks changed on their way to the host and back.")
    for direction, (first, *later) in zip(("to", "from"), rates.values(), strict=True):
        note = f"{_BLOCKS} blocks of {values[0].nbytes / 2**20:.3g} MiB; the first round reached {first:.1f} GB/s"
        name = f"Copies {direction} pinned host memory"
        yield Row(name, statistics.median(later), " GB/s", None, None, note, {"first_bytes_per_second": 1e9 * first})


def measure_load(bench: Bench, engines: Engines) -> Iterator[Row]:
    llm, length = engines.short, bench.short_tokens * 3 // 4

    def ask(tokens: list[int]) -> tuple[list[RequestOutput], float]:
        prompt: Prompt = {"prompt_token_ids": tokens, "checkpoint_positions": [len(tokens) - 2]}
        began = time.perf_counter()
        return answer(llm, [prompt]), 1000 * (time.perf_counter() - began)

    for _ in range(2):  # the first round compiles
        llm.reset_prefix_cache()
        cold, cold_ms = ask(random_tokens(length))
        ask(random_tokens(bench.short_tokens - 4, seed=1))  # takes every page
        before = llm.stats().host_hit_tokens
        loaded, loaded_ms = ask(random_tokens(length))
        if (tokens := llm.stats().host_hit_tokens - before) < length - 2:
            raise RuntimeError(f"Only {tokens} of {length - 2} tokens came from the host.")
        difference = largest_difference("The answers before and after a load from the host", cold, loaded)
    note = (
        f"{loaded_ms:.1f} ms with {tokens} tokens loaded, and {cold_ms:.1f} ms cold, through the model's first layers"
    )
    details = {"loaded_ms": loaded_ms, "cold_ms": cold_ms, "host_hit_tokens": tokens}
    yield difference_row(f"A load from the host, {engines.shape}", difference, note, details)
