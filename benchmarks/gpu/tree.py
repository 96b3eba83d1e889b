"""A producer and its consumers in one call, against a call from Python for each. Both share the producer's state."""

from collections.abc import Iterator

import jax
import numpy as np

from benchmarks.gpu import inputs
from benchmarks.gpu.agreement import require_close
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.operations import State, Variant
from benchmarks.gpu.rows import Row
from benchmarks.gpu.timing import seconds_per_launch
from benchmarks.gpu.workload import run
from pallas_kernels.gated_delta import Segment
from pallas_kernels.gated_delta.api import RULE
from pallas_kernels.recurrent.rule import Tokens


def measure(bench: Bench) -> Iterator[Row]:
    (produced, consumers, consumed), variant = bench.tree, Variant(bench.backend)
    segments = [Segment(0, produced, 1, 2)]
    segments += [Segment(produced + index * consumed, consumed, 2, 3 + index) for index in range(consumers)]
    # One set of operands, so that both sides pay for every dispatch.
    tree = inputs.scan(bench._replace(operand_sets=1), RULE, bench.tree_heads, [segments])
    ((tokens, _),) = tree.operand_sets
    calls = [(_rows(tokens, segment), inputs.chunk_table([[segment._replace(start=0)]])) for segment in segments]
    state = tree.fresh_state()

    def call_each() -> tuple[list[jax.Array], State]:
        nonlocal state
        outs = []
        for operands in calls:
            (out,), state = run(tree.operation, variant, state, [operands])
            outs.append(out)
        return outs, state

    tree.check(variant)
    outs, _ = call_each()
    require_close("The separate calls and XLA", (np.concatenate(outs), state), tree.expected, tree.dtype)
    together, apart = (1000 * seconds for seconds in seconds_per_launch(bench, tree.launcher(variant), call_each))
    yield Row(
        f"A producer of {produced} and {consumers} consumers of {consumed}, against {len(calls)} calls",
        apart / together,
        "x",
        must_reach=7.6,
        aim=15,
        note=f"{together:.3f} ms against {apart:.3f} ms",
        details={"one_call_ms": together, "separate_calls_ms": apart},
    )


def _rows(tokens: Tokens, segment: Segment) -> Tokens:
    return jax.device_put(jax.tree.map(lambda x: np.asarray(x)[segment.start :][: segment.length], tokens))
