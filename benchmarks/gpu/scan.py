"""The gated delta scan against flash-linear-attention, the published times, and the time that its bytes take."""

from collections.abc import Iterator
from types import MappingProxyType

from benchmarks.compiled.kernel_bytes import recurrent_traffic
from benchmarks.gpu import inputs
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bandwidth import measure_bandwidth
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.fla_peer import PeerUnavailable, open_peer
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.workload import checked_seconds
from hybridlm.layers.gated_delta import GatedDeltaConfig
from pallas_kernels.gated_delta.api import RULE

# FlashInfer's and flash-linear-attention's milliseconds on an H100, from FlashInfer's pull request 3788.
_PUBLISHED = MappingProxyType({(1, 2048): (0.108, 0.153), (1, 8192): (0.246, 0.553), (8, 1024): (0.115, 0.594)})


def measure(bench: Bench, peer_python: str, count: int, length: int) -> Iterator[Row]:
    name = f"GDN scan, {count} x {length}"
    workload = inputs.scan(bench, RULE, bench.gated_delta, inputs.sequences(count, length))
    ours = 1000 * checked_seconds(bench, Variant(bench.backend), workload)[0]
    speed_up, details = None, {"ms": ours}
    with open_peer(bench, peer_python) as peer:
        try:
            details["peer_ms"] = theirs = 1000 * peer.checked_seconds(workload, count)
            versions = ", ".join(f"{package} {number}" for package, number in (peer.versions or {}).items())
            speed_up, note = theirs / ours, f"{ours:.3f} ms against {theirs:.3f} ms ({versions})"
        except (PeerUnavailable, Disagreement) as reason:
            note = str(reason)
    yield Row(f"{name}, against flash-linear-attention", speed_up, "x", 1.0, None, note, details)

    aim, published = _PUBLISHED.get((count, length), (None, None))
    note = f"published for an H100: FlashInfer {aim} ms, flash-linear-attention {published} ms"
    note = note if aim else "no time is published for this shape"
    yield Row(f"{name}, time", ours, "ms", published, aim, note, {"ms": ours}, lower_is_better=True)
    yield _memory_row(bench, name, count, length, ours)


def _memory_row(bench: Bench, name: str, count: int, length: int, ms: float) -> Row:
    """The scan's first kernel hands its prepared chunks to the second through memory. This says what that costs."""
    layer, bandwidth = GatedDeltaConfig(*bench.gated_delta, convolution_width=4), measure_bandwidth(bench)
    traffic = recurrent_traffic(layer, 0, length, prefill=True)
    scan = next(each for each in traffic if "gated_delta_walk" in each.kernels)
    moved, least = count * scan.moved, count * scan.least
    moved_ms, least_ms = 1000 * moved / bandwidth, 1000 * least / bandwidth
    note = (
        f"of {ms:.3f} ms, its bytes take {moved_ms:.3f} ms at {bandwidth / 1e9:.0f} GB/s and the least bytes "
        f"{least_ms:.3f} ms, so passing no chunks through memory saves at most {moved_ms - least_ms:.3f} ms of traffic"
    )
    details = {"ms": ms, "bytes": moved, "least_bytes": least, "bandwidth_bytes_per_second": bandwidth}
    return Row(f"{name}, share of bandwidth", 100 * moved_ms / ms, "%", None, None, note, details)
