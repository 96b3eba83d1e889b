"""How a step is sized, and how its arrays travel."""

import jax
import numpy as np
import pytest

from hybridlm.runner.buckets import Buckets
from hybridlm.runner.packing import Wire
from tests.prompts import distinct_tokens, three_level_tree
from tests.scheduler.simulation import Simulation


def fit():
    return Buckets.fit(Simulation(budget=512).limits, 800_000_000, on_gpu=False)


@pytest.mark.parametrize(("ready", "taken"), [(1, 1), (33, 33), (384, 384), (400, 384), (448, 384), (449, 449)])
def test_a_cpu_splits_a_step_whose_padding_costs_more_than_another(ready, taken):
    assert fit().trim(ready) == taken


def test_a_split_step_computes_no_token_twice():
    sim, prompts = Simulation(seqs=16), [prompt for prompt, _ in three_level_tree()]
    sim.trim = lambda tokens, *_: min(tokens, 48)
    for prompt in prompts:
        sim.add(prompt)
    assert sum(len(segment.tokens) for segment in sim.step().segments) == 48
    sim.drain()
    assert sim.counters.prefill_tokens == distinct_tokens(prompts)


def test_a_wire_keeps_every_bit_both_ways():
    tree = {
        "floats": np.float32([[-0.0, np.nan], [-np.inf, 1e-45]]),
        "flags": np.array([True, False, True]),
        "seeds": np.uint32([2**32 - 1]),
        "empty": np.zeros((0, 3), np.int32),
        "absent": None,
    }
    wire = Wire(tree)
    returned = wire.unpack(np.asarray(jax.jit(lambda words: wire.pack(wire.unpack(words)))(wire.pack(tree))))
    described = jax.tree.map(lambda leaf: (leaf.dtype, leaf.shape, leaf.tobytes()), [tree, returned])
    assert described[0] == described[1]
