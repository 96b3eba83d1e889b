"""The gated delta scan against flash-linear-attention and the published times."""

from collections.abc import Iterator
from types import MappingProxyType

from benchmarks.gpu import inputs
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.fla_peer import PeerUnavailable, open_peer
from benchmarks.gpu.operations import Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.workload import checked_seconds
from pallas_kernels.gated_delta.api import RULE

# FlashInfer's and flash-linear-attention's milliseconds on an H100, from FlashInfer's pull request 3788.
_PUBLISHED = MappingProxyType({(1, 2048): (0.108, 0.153), (1, 8192): (0.246, 0.553), (8, 1024): (0.115, 0.594)})


def measure(bench: Bench, peer_python: str) -> Iterator[Row]:
    with open_peer(bench, peer_python) as peer:
        for count, length in bench.scans:
            name = f"GDN scan, {count} x {length}"
            workload = inputs.scan(bench, RULE, bench.gated_delta, inputs.sequences(count, length))
            ours = 1000 * checked_seconds(bench, Variant(bench.backend), workload)[0]
            speed_up, details = None, {"ms": ours}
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
