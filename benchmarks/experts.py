"""Times one expert layer of Qwen3.5-35B-A3B's shape, as the number of experts and of active ones changes."""

import time
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.common import hardware, write_report
from hybridlm.layers.dense import Linear
from hybridlm.layers.experts import Experts, ExpertsConfig, RouterConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.layers.weight import Weight
from hybridlm.loading.weights import randomize_weights
from hybridlm.runner.device import find_device, find_group
from pallas_kernels import Backend


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 512])
    parser.add_argument("--experts", type=int, nargs="+", default=[32, 64, 128, 256], help="each with 8 active")
    parser.add_argument("--active", type=int, nargs="+", default=[2, 4, 8, 16], help="each with the most experts")
    parser.add_argument("--hidden-size", type=int, default=2048)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args(argv)
    device = find_device()
    dtype, backend = device.dtype("auto"), device.backend("auto")
    mlp, usual = MLPConfig(arguments.width), min(8, *arguments.experts)
    cases = {(count, usual) for count in arguments.experts} | {(max(arguments.experts), k) for k in arguments.active}

    calls, figures = {}, {}
    weights: dict[int, Any] = {}
    for count, active in sorted(cases):
        layer = ExpertsConfig(RouterConfig(count, active), mlp, mlp).build(arguments.hidden_size, dtype)
        if count not in weights:
            randomize_weights(layer, 0, find_group(1))
            weights[count] = nnx.state(layer)
        nnx.update(layer, weights[count])
        for tokens in arguments.tokens:
            x = jax.random.normal(jax.random.key(tokens), (tokens, arguments.hidden_size))
            program = compile_layer(layer, x, backend)
            _check(layer, x, program(weights[count], x))
            name = f"{tokens} tokens, {active} of {count}"
            calls[name] = program, weights[count], x
            figures[name] = {"tokens": tokens, "experts": count, "active": active, "ms": np.inf}
            figures[name]["temporary_mib"] = program.memory_analysis().temp_size_in_bytes / 2**20
    for _ in range(arguments.repeats):  # in turns, so that a change in the machine's load meets all
        for name, (program, *operands) in calls.items():
            start = time.perf_counter()
            program(*operands).block_until_ready()
            figures[name]["ms"] = min(figures[name]["ms"], 1000 * (time.perf_counter() - start))

    print(f"{dtype} on {hardware()}, best of {arguments.repeats}")
    print(f"{'tokens':>7}{'experts':>9}{'active':>8}{'ms':>10}{'temporaries, MiB':>18}")
    for row in sorted(figures.values(), key=lambda row: row["tokens"]):
        print("{tokens:>7}{experts:>9}{active:>8}{ms:>10.1f}{temporary_mib:>18.1f}".format(**row))
    write_report(arguments, figures)


def compile_layer(layer: Experts, x: Any, backend: Backend) -> Any:
    """A function of the layer's state and `x`. It needs only their shapes."""
    graph, state = nnx.split(layer)

    def apply(state: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, state).mix(x, np.ones(len(x), bool), backend)

    return jax.jit(apply).lower(state, x).compile()


def _check(layer: Experts, x: jax.Array, result: jax.Array) -> None:
    """The last token, through its experts one at a time."""
    token = x[-1:]
    (chosen,), (shares,) = layer.router(token)
    expected = layer.shared.through(token).astype(np.float32)
    for expert, share in zip(chosen, shares, strict=True):
        expected += share * layer.experts.through(token, partial(_project_by, expert))
    if not np.allclose(result[-1:].astype(np.float32), expected, atol=1e-3 if result.dtype == np.float32 else 0.05):
        raise SystemExit("The layer disagrees with its experts taken one at a time.")


def _project_by(expert: jax.Array, stack: Linear, x: jax.Array) -> jax.Array:
    return Weight(stack.weight.plain()[expert]).matmul(x)


if __name__ == "__main__":
    main()
