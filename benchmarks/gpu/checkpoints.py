"""What checkpoints inside chunks add to the longest scan."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from benchmarks.gpu import inputs
from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.workload import checked_seconds
from pallas_kernels.gated_delta import Segment
from pallas_kernels.gated_delta.api import RULE


def measure(bench: Bench) -> Iterator[Row]:
    length, variant = max(length for _, length in bench.scans), Variant(bench.backend)
    whole = inputs.scan(bench, RULE, bench.gated_delta, inputs.sequences(1, length))
    table = inputs.chunk_table([with_checkpoints(length, bench.checkpoints)])
    cut = replace(whole, operand_sets=[(tokens, table) for tokens, _ in whole.operand_sets])
    (outs, (pool,)), (cut_outs, (cut_pool,)) = whole.result(variant), cut.result(variant)
    require_close("The scans with checkpoints and without", (cut_outs, cut_pool[1]), (outs, pool[1]), whole.dtype)

    without, with_them = (1000 * seconds for seconds in checked_seconds(bench, variant, whole, cut))
    yield Row(
        f"GDN scan, 1 x {length}, time added by {bench.checkpoints} checkpoints",
        100 * (with_them / without - 1),
        "%",
        must_reach=15,
        aim=5,
        note=f"{with_them:.3f} ms against {without:.3f} ms",
        details={"with_ms": with_them, "without_ms": without},
        lower_is_better=True,
    )


def with_checkpoints(length: int, count: int) -> list[Segment]:
    """From slot 1 back to slot 1, through a slot for each checkpoint. They are evenly spread, at odd positions."""
    positions = [0, *(length * index // (count + 1) | 1 for index in range(1, count + 1)), length]
    slots = [*range(1, count + 2), 1]
    return [
        Segment(start, stop - start, *pair)
        for (start, stop), pair in zip(pairwise(positions), pairwise(slots), strict=True)
    ]
