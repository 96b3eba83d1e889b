"""The XLA versions update pools in place and keep no temporary that grows with a pool or a table."""

import math
from functools import partial

import jax
import pytest

from tests.kernels.shapes import MODELS, ROWS, SSD_MODELS, operations

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads the CPU compiler's output")

# Above the activations of 2,048 tokens, and below a quarter of any pool here.
MAX_TEMPORARY_BYTES = 96 * 2**20
SHAPE = MODELS["0.8B"]._replace(slots=1024, pages=2**19)


def memory(function, args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile().memory_analysis()


@pytest.mark.parametrize(
    "shape", [SHAPE, SSD_MODELS["granite-350m"]._replace(slots=1024)], ids=lambda shape: shape.rule
)
def test_decode_then_scan_updates_the_pool_in_place(shape):
    ops = operations(shape, "bfloat16")
    (scan, args, pool), (decode, decode_args, _) = ops["scan"], ops["delta_decode"]

    def mixed_step(q, k, v, log_gate, beta, pool, table, read_slots, write_slots):
        first_rows = (x[:ROWS] for x in (q, k, v, log_gate, beta))
        decoded, pool = decode(*first_rows, pool, read_slots, write_slots, backend="xla")
        return decoded, *scan(q, k, v, log_gate, beta, pool, table, backend="xla")

    analysis = memory(mixed_step, (*args, *decode_args[-2:]), donate_argnums=pool)
    assert analysis.alias_size_in_bytes == 4 * math.prod(args[pool].shape)
    assert analysis.temp_size_in_bytes < MAX_TEMPORARY_BYTES


@pytest.mark.parametrize("name", ["prefill", "attention_decode"])
def test_attention_neither_copies_nor_converts_its_pools(name):
    function, args, _ = operations(SHAPE, "bfloat16")[name]
    assert memory(partial(function, backend="xla"), args).temp_size_in_bytes < MAX_TEMPORARY_BYTES
