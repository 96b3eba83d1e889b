"""How often the sampling kernels pass over a row of logits: `python -m benchmarks.sampling`. It needs no GPU.

The kernels run in the interpreter, and every element that they load or store is counted, even if a cache would hold it.
"""

import argparse
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import sampling, triton
from pallas_kernels.sampling import pallas_blocks, pallas_draw, pallas_rank
from pallas_kernels.sampling.examples import settings_of

SCENARIOS: Mapping[str, Mapping[str, float]] = MappingProxyType(
    {
        "greedy": {"temperature": 0},
        "greedy, 20 log-probabilities": {"temperature": 0, "num_likeliest": 21},
        "temperature alone": {},
        "top-k 20, top-p 0.95": {"top_k": 20, "top_p": 0.95},
        "the same with a penalty": {"top_k": 20, "top_p": 0.95, "adjusted": True, "presence_penalty": 1.5},
        "min-p 0.05": {"min_p": 0.05},
        "top-p 0.95": {"top_p": 0.95},
        "top-k 1000": {"top_k": 1000},
        "top-k 50000, top-p 0.95": {"top_k": 50_000, "top_p": 0.95},
    }
)
_BLOCK_ARRAYS = 8  # maxima and masses, each time that they are written or read at most


def made_up_logits(vocab_size: int) -> dict[str, np.ndarray]:
    """In a peaked row, 30 tokens hold nearly all the probability. A flat row, as random weights give, is the worst."""
    rng = np.random.default_rng(0)
    flat = rng.normal(size=(1, vocab_size)).astype(np.float32)
    peaked = 2 * flat
    peaked[0, rng.integers(vocab_size, size=30)] += 18
    return {"peaked": peaked, "flat": flat}


def count_passes(vocab_size: int, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """By scenario and kind of logits: the elements moved, over the size of the vocabulary."""
    moved: list[int] = []

    def counting(function: Callable[..., Any], elements: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any, **keywords: Any) -> Any:
            jax.debug.callback(lambda count: moved.append(int(count)), elements(*arguments))
            return function(*arguments, **keywords)

        return counted

    def accessed(ref: Any, _index: Any, *rest: Any) -> Any:
        """An entry of a list of blocks, or a word of a mask, serves many tokens."""
        return jnp.sum(rest[-1]) * ref.shape[1] // max(vocab_size, ref.shape[1])

    rows, tables = made_up_logits(vocab_size), jax.tree.map(lambda table: table[:1], sampling.example(vocab_size)[2])
    with ExitStack() as patches:
        for name in ("load", "store"):
            patches.enter_context(mock.patch.object(triton, name, counting(getattr(triton, name), accessed)))
        for module in (pallas_draw, pallas_rank):
            listing = counting(pallas_blocks.list_blocks, lambda ref, *_: ref.shape[1])
            patches.enter_context(mock.patch.object(module, "list_blocks", listing))
        # Past `sample`'s own jit, whose cache must not keep the counters.
        sample = partial(inspect.unwrap(sampling.sample), num_ranked=21, backend="interpret")
        program = jax.jit(sample).lower(rows["flat"], settings_of([{}]), tables).compile()

    def passes(name: str, logits: Any) -> float:
        moved[:] = [_BLOCK_ARRAYS * pallas_blocks.num_blocks(logits)]
        jax.block_until_ready(program(logits, settings_of([SCENARIOS[name]]), tables))
        jax.effects_barrier()
        return sum(moved) / vocab_size

    return {name: {kind: passes(name, logits) for kind, logits in rows.items()} for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab-size", type=int, default=248_320)
    print(f"{'passes over the logits':<30}{'peaked':>8}{'flat':>8}")
    for name, passes in count_passes(parser.parse_args().vocab_size, list(SCENARIOS)).items():
        print(f"{name:<30}{passes['peaked']:>8.1f}{passes['flat']:>8.1f}")


if __name__ == "__main__":
    main()
