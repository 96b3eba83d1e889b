"""Whole decode steps against the roofline: the time that the bytes which they must move take at full bandwidth."""

from collections.abc import Iterator

from benchmarks.gpu.answers import require_greedy
from benchmarks.gpu.bandwidth import measure_bandwidth
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.decoding import answer_tokens, distinct_prompts, few_programs, time_decode
from benchmarks.gpu.engines import Engines
from benchmarks.gpu.rows import Row
from benchmarks.work import decode_bytes
from hybridlm.layers.batch import PoolSizes
from hybridlm.models.decoder import Decoder
from hybridlm.runner.sizing import pool_bytes


def measure(bench: Bench, engines: Engines, batch: int) -> Iterator[Row]:
    bandwidth, length = measure_bandwidth(bench), engines.step_context
    max_tokens = answer_tokens(bench, engines.step_tokens, batch, length)
    with few_programs(engines.plain, batch):
        decoded = time_decode(bench, engines.plain, distinct_prompts(batch, length), max_tokens, temperature=0)
        require_greedy(engines.plain, decoded.results[-1])
    moved = step_bytes(engines.shapes, batch, decoded.context)
    ms, least_ms = 1000 * decoded.seconds, 1000 * moved / bandwidth
    yield Row(
        f"Decode, {engines.shape}, batch {batch}, share of the roofline",
        100 * least_ms / ms,
        "%",
        must_reach=75,
        aim=None,
        note=f"{ms:.2f} ms a step against {least_ms:.2f} ms, for {moved / 1e9:.2f} GB at {bandwidth / 1e9:.0f} GB/s, "
        f"with rows of {decoded.context:.0f} tokens",
        details={"ms": ms, "bytes": moved, "context": decoded.context, "bandwidth_bytes_per_second": bandwidth},
    )


def step_bytes(model: Decoder, batch: int, context: float) -> float:
    """The weights are read once. Each row reads and writes its state, and reads its keys and values."""
    state, page = (pool_bytes(model, sizes) for sizes in (PoolSizes(slots=1), PoolSizes(pages=1)))
    weights = decode_bytes(model) - 2 * state
    return weights + batch * (2 * state + context * page)
