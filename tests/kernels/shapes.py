"""Abstract arguments for each operation, for the tests that trace or compile without running."""

from typing import NamedTuple

import jax

from pallas_kernels import gated_delta, paged_attention
from tests.kernels.rules import RULES


class Shape(NamedTuple):
    delta_key_heads: int
    delta_value_heads: int
    delta_key_size: int
    delta_value_size: int
    heads: int
    key_heads: int
    head_size: int
    slots: int = 512
    pages: int = 2**18
    rule: str = "gated_delta"  # for "ssd", the first four fields are groups, heads, N and P


MODELS = {
    "0.8B": Shape(16, 16, 128, 128, 8, 2, 256),
    # These pools hold more than 2^31 elements, so that addresses take 64 bits and the most registers.
    "9B": Shape(16, 32, 128, 128, 16, 4, 256, slots=5000, pages=2**21 + 2**18),
}
SSD_MODELS = {
    "granite-350m": Shape(1, 48, 128, 32, 12, 4, 64, rule="ssd"),
    # These pools of states hold more than 2^31 elements.
    "granite-small": Shape(1, 128, 128, 64, 32, 8, 128, slots=2500, rule="ssd"),
    "nemotron-h": Shape(8, 128, 128, 64, 32, 8, 128, slots=2500, rule="ssd"),
    "nemotron-nano": Shape(8, 128, 128, 80, 40, 8, 128, slots=2500, rule="ssd"),
}
TOKENS, ROWS, MAX_SEGMENTS = 2048, 256, 784


def operations(shape, dtype):
    """For each operation: the function, its abstract arguments, and the index of its (first) pool among them."""
    array = jax.ShapeDtypeStruct
    per_row = array((ROWS,), "int32")
    states = array((shape.slots, shape.delta_value_heads, shape.delta_key_size, shape.delta_value_size), "float32")
    pages = array((shape.pages, shape.key_heads, shape.head_size), dtype)
    chunks = gated_delta.build_chunk_table(
        [], num_tokens=TOKENS, max_segments=MAX_SEGMENTS, max_trees=ROWS, num_slots=shape.slots
    )
    tiles = paged_attention.build_query_table([], num_tokens=TOKENS, max_runs=MAX_SEGMENTS)
    groups = paged_attention.build_shared_table([], num_tokens=64, max_groups=64, max_members=128)

    def delta(tokens):
        keys = array((tokens, shape.delta_key_heads, shape.delta_key_size), dtype)
        gates = array((tokens, shape.delta_value_heads), "float32")
        return keys, keys, array((*gates.shape, shape.delta_value_size), dtype), gates, gates, states

    def attention(tokens):
        return array((tokens, shape.heads, shape.head_size), dtype), pages, pages, array((ROWS, 32768), "int32")

    return {
        "scan": (RULES[shape.rule].api.scan, (*delta(TOKENS), chunks), 5),
        "delta_decode": (RULES[shape.rule].api.decode, (*delta(ROWS), per_row, per_row), 5),
        "prefill": (paged_attention.prefill, (*attention(TOKENS), tiles), 1),
        "attention_decode": (paged_attention.decode, (*attention(ROWS), per_row, per_row), 1),
        "attention_shared": (paged_attention.attend_shared, (*attention(64), groups), 1),
    }
