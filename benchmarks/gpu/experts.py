"""One expert layer of Qwen3.5-35B-A3B, with its router and its sorting, after a check against XLA."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from flax import nnx

from benchmarks.experts import compile_layer
from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.bandwidth import measure_bandwidth
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.rows import Row
from benchmarks.gpu.timing import seconds_per_launch
from hybridlm.layers.experts import Experts, ExpertsConfig, RouterConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.loading.weights import randomize_weights, size_in_bytes
from hybridlm.runner.device import find_group

_DTYPE = "bfloat16"


def measure_decode(bench: Bench) -> Iterator[Row]:
    """The experts that the batch chooses are far larger than the L2 cache, so one set of inputs is enough."""
    tokens, count, bandwidth = bench.expert_tokens[0], bench.experts[0], measure_bandwidth(bench)
    layer, x, seconds = _time(bench, tokens)
    chosen = len(np.unique(layer.router(x)[0]))
    moved = size_in_bytes(layer) - size_in_bytes(layer.experts) * (count - chosen) // count
    note = f"{1000 * seconds:.3f} ms for {moved / 1e6:.1f} MB of weights, with {chosen} of {count} experts chosen"
    details = {"ms": 1000 * seconds, "bytes": moved, "bandwidth_bytes_per_second": bandwidth}
    share = 100 * moved / seconds / bandwidth
    yield Row(f"An expert layer, batch {tokens}, share of bandwidth", share, "%", None, None, note, details)


def measure_prefill(bench: Bench) -> Iterator[Row]:
    tokens, (_, width, hidden) = bench.expert_tokens[1], bench.experts
    ms = 1000 * _time(bench, tokens)[2]
    operations = 2 * tokens * (bench.active_experts + 1) * 3 * width * hidden
    note, details = (
        f"{operations / ms / 1e9:.0f} TFLOP/s in the experts' products",
        {"ms": ms, "operations": operations},
    )
    yield Row(f"An expert layer, {tokens} tokens, time", ms, "ms", None, None, note, details, lower_is_better=True)


def _time(bench: Bench, tokens: int) -> tuple[Experts, jax.Array, float]:
    count, width, hidden = bench.experts
    mlp = MLPConfig(width)
    layer = ExpertsConfig(RouterConfig(count, bench.active_experts), mlp, mlp, shared_gate=True).build(hidden, _DTYPE)
    randomize_weights(layer, 0, find_group(1))
    x = jax.device_put(np.random.default_rng(0).standard_normal((tokens, hidden), np.float32))
    ours, xla = (partial(compile_layer(layer, x, backend), nnx.state(layer), x) for backend in (bench.backend, "xla"))
    require_close("The Pallas kernel and XLA", ours(), xla(), _DTYPE)
    return layer, x, seconds_per_launch(bench, ours)[0]
