"""Time one layer's ReplaySSM decode against plain decode, over whole flush cycles, at Qwen3.5-0.8B's shape."""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels import Backend, gated_delta
from pallas_kernels.gated_delta import replay

HEADS, HEAD_SIZE = 16, 128
# Batches take turns through 256 MiB of states, so that none is still in cache when its turn comes again.
STATES = 256


def measure(batch: int, length: int, backend: Backend, repeats: int) -> tuple[float, float]:
    """The best seconds per request and step of plain decode and of ReplaySSM."""
    q, k, v = (jax.random.normal(jax.random.key(0), (3, batch, HEADS, HEAD_SIZE)) * HEAD_SIZE**-0.5).astype("bfloat16")
    tokens = q, k, v, jnp.full((batch, HEADS), -0.01), jnp.full((batch, HEADS), 0.5)
    pool = jnp.ones((STATES, HEADS, HEAD_SIZE, HEAD_SIZE))
    ring = replay.empty_ring(STATES, length, HEADS, HEADS, HEAD_SIZE, HEAD_SIZE, k.dtype)
    batches = [jnp.arange(first, first + batch) for first in range(0, STATES - batch + 1, batch)]
    cycle = [(slots, (slots + step) % length) for step in range(length) for slots in batches]
    plain_step = jax.jit(partial(gated_delta.decode, backend=backend), donate_argnums=5)
    replay_step = jax.jit(partial(replay.decode, backend=backend), donate_argnums=(5, 6))

    plain_seconds, replay_seconds = [], []
    for _ in range(1 + repeats):  # the first pass compiles
        start = time.perf_counter()
        for slots, _counts in cycle:
            _, pool = plain_step(*tokens, pool, slots, slots)
        pool.block_until_ready()
        middle = time.perf_counter()
        for slots, counts in cycle:
            _, pool, ring = replay_step(*tokens, pool, ring, slots, slots, counts)
        pool.block_until_ready()
        plain_seconds.append(middle - start)
        replay_seconds.append(time.perf_counter() - middle)
    steps = len(cycle) * batch
    return min(plain_seconds[1:]) / steps, min(replay_seconds[1:]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["xla", "pallas"], default="xla")
    parser.add_argument("--lengths", type=int, nargs="+", default=[8, 16])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32], help=f"each at most {STATES}")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| Ring length | Batch | Plain, µs | ReplaySSM, µs | Speed-up |\n|---|---|---|---|---|")
    for length in args.lengths:
        for batch in args.batches:
            plain, replayed = measure(batch, length, args.backend, args.repeats)
            print(f"| {length} | {batch} | {plain * 1e6:.1f} | {replayed * 1e6:.1f} | {plain / replayed:.2f}x |")


if __name__ == "__main__":
    main()
