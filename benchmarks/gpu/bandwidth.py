"""How much of the memory's bandwidth the two decode kernels use, by the bytes that they cannot avoid moving."""

from collections.abc import Iterator
from functools import cache, partial

import jax
import numpy as np

from benchmarks.gpu import inputs
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.timing import seconds_per_launch
from benchmarks.gpu.workload import Workload, checked_seconds
from pallas_kernels.gated_delta.api import RULE


def measure_decode(bench: Bench) -> Iterator[Row]:
    decode = inputs.decode(bench, RULE, bench.gated_delta)
    (pool,) = decode.state
    yield _row(bench, f"GDN decode, batch {bench.batch}", decode, 2 * bench.batch * pool.nbytes // len(pool))


def measure_attention(bench: Bench) -> Iterator[Row]:
    attention = inputs.attention_decode(bench, bench.batch, bench.context)
    yield _row(bench, f"Paged attention, {bench.batch} x {bench.context}", attention, state_bytes=0)


def _row(bench: Bench, name: str, workload: Workload, state_bytes: int) -> Row:
    bandwidth = measure_bandwidth(bench)
    (seconds,) = checked_seconds(bench, Variant(bench.backend), workload)
    operands_and_output = jax.tree.leaves((workload.operand_sets[0], workload.expected[0][0]))
    moved = state_bytes + sum(array.nbytes for array in operands_and_output)
    note = f"{1000 * seconds:.3f} ms for {moved / 1e6:.1f} MB, and a plain pass moves {bandwidth / 1e9:.0f} GB/s"
    details = {"ms": 1000 * seconds, "bytes": moved, "bandwidth_bytes_per_second": bandwidth}
    return Row(f"{name}, share of bandwidth", 100 * moved / seconds / bandwidth, "%", 70, 85, note, details)


@cache
def measure_bandwidth(bench: Bench) -> float:
    """Bytes read and written in a second by one pass over an array far larger than any cache."""
    array = jax.device_put(np.resize(np.random.default_rng(0).random(2**16 + 1, np.float32), bench.copy_bytes // 4))

    def launch() -> jax.Array:
        nonlocal array
        array = _negate(array)
        return array

    return 2 * bench.copy_bytes / seconds_per_launch(bench, launch)[0]


@partial(jax.jit, donate_argnums=0)
def _negate(array: jax.Array) -> jax.Array:
    return -array
