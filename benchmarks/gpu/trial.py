"""What the sweep measures for each operation of the tile table."""

import statistics

from benchmarks.gpu import inputs
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.worker import Rejected
from benchmarks.gpu.workload import Workload, checked_seconds
from pallas_kernels.gated_delta.api import RULE as GATED_DELTA
from pallas_kernels.ssd.api import RULE as SSD
from pallas_kernels.tiles import MATMUL_TIERS, NARROW_TIERS, Tiles

_NARROW_FORMS = ("block-fp8", "nvfp4")
"""One entry serves all formats. These have the fewest scales in a block, and the most."""


class Trial:
    def __init__(self, bench: Bench, operation: str, dtype: str) -> None:
        self._bench, self._workloads = bench, workloads(bench, operation, dtype)

    def __call__(self, tiles: Tiles) -> float:
        """The geometric mean of the workloads' seconds, so that a long one does not decide alone."""
        variant = Variant(self._bench.backend, tiles)
        try:
            for workload in self._workloads:
                workload.compile(variant)
        except Exception as error:  # Pallas, Triton and XLA each raise their own
            raise Rejected(f"does not compile: {error}") from None
        try:
            return statistics.geometric_mean(checked_seconds(self._bench, variant, *self._workloads))
        except Disagreement as error:
            raise Rejected(f"wrong: {error}") from None


def workloads(bench: Bench, operation: str, dtype: str) -> list[Workload]:
    """At the largest head sizes of the released models: tiles that fit these fit the smaller ones."""
    family, _, kind = operation.rpartition("_")
    rule, heads = (SSD, bench.ssd) if family == "ssd" else (GATED_DELTA, bench.gated_delta)
    match family, kind:
        case "grouped_matmul", _:
            return [inputs.grouped_matmul(bench, _mean_group(int(kind)), dtype)]
        case "narrow_grouped_matmul", _:
            rows = _mean_group(int(kind)) * bench.experts[0]
            return [inputs.narrow_product(bench, rows, bench.experts, form, dtype) for form in _NARROW_FORMS]
        case "narrow_matmul", _:
            rows = bench.step_tokens if int(kind) == NARROW_TIERS[-1] else int(kind)
            cases = zip(bench.matrices, _NARROW_FORMS, strict=True)
            return [inputs.narrow_product(bench, rows, shape, form, dtype) for shape, form in cases]
        case "paged_attention", "prefill":
            return [inputs.attention_prefill(bench, count, length, dtype) for count, length in bench.scans[-2:]]
        case "paged_attention", "decode":
            # Only a few long rows have to be split to fill the card.
            sizes = (bench.batch, bench.context), (4, 8 * bench.context)
            return [inputs.attention_decode(bench, rows, context, dtype) for rows, context in sizes]
        case "paged_attention", "shared":
            # A few rows wait for the keys, and many for their products.
            rows, shared, own = bench.shared_prefix
            return [inputs.attention_shared(bench, count, shared, own, dtype) for count in (rows, max(2, rows // 8))]
        case _, "scan":
            return [inputs.scan(bench, rule, heads, inputs.sequences(*shape), dtype) for shape in bench.scans[-2:]]
        case _, "decode":
            return [inputs.decode(bench, rule, heads, dtype)]
        case _, "replay":
            return [inputs.replay(bench, rule, heads, dtype)]
    raise ValueError(f"No workload is defined for {operation}.")


def _mean_group(tier: int) -> int:
    """The last tier has no upper end, and serves long prefills."""
    return 2 * tier if tier == MATMUL_TIERS[-1] else tier // 2
