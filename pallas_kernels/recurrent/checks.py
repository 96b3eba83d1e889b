"""Argument checks of the recurrences. They run at trace time, alike on all back ends."""

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, HEAD_SIZES, check_array, check_groups
from pallas_kernels.recurrent.ring import Ring, check_length
from pallas_kernels.recurrent.rule import Rule, Tokens

# A program owns whole blocks of a state's columns, and the narrowest tensor-core product has this many.
MIN_COLUMNS = 16


def check_columns(name: str, size: int) -> None:
    if size % MIN_COLUMNS or not 0 < size <= max(HEAD_SIZES):
        supported = f"multiples of {MIN_COLUMNS} up to {max(HEAD_SIZES)}"
        raise ValueError(f"The {name} is {size}, but the kernels support only {supported}.")


def check_operands(rule: Rule, tokens: Tokens, pool: jax.Array) -> None:
    q, k, v, log_gate, beta = tokens
    q_name, k_name, v_name, log_gate_name, beta_name = rule.operands
    check_array(q_name, q, (None, None, None), *ACTIVATION_DTYPES)
    rows, key_heads, key_size = q.shape
    check_array(k_name, k, q.shape, q.dtype)
    check_array(v_name, v, (rows, None, None), q.dtype)
    _, value_heads, value_size = v.shape
    rule.check_sizes(key_heads, value_heads, key_size, value_size)
    check_array(log_gate_name, log_gate, (rows, value_heads), jnp.float32)
    check_array(beta_name, beta, (rows, value_heads), jnp.float32)
    check_array("pool", pool, (None, value_heads, key_size, value_size), jnp.float32)


def check_indices(shape: tuple[int, ...], **indices: jax.Array) -> None:
    for name, array in indices.items():
        check_array(name, array, shape, jnp.int32)


def check_ring(ring: Ring, pool: jax.Array) -> None:
    _, value_heads, key_size, value_size = pool.shape
    if not len(ring.log_gates):
        raise ValueError("The ring has no rows.")
    check_array("ring.log_gates", ring.log_gates, (None, value_heads, None), jnp.float32)
    rows, _, length = ring.log_gates.shape
    check_length(length)
    check_array("ring.updates", ring.updates, (rows, value_heads, length, value_size), jnp.float32)
    check_array("ring.keys", ring.keys, (rows, None, length, key_size), *ACTIVATION_DTYPES)
    check_groups("value heads", value_heads, "key heads", ring.keys.shape[1])
