"""What tells one recurrence from another."""

from collections.abc import Callable
from typing import NamedTuple

import jax


class Tokens(NamedTuple):
    """The operands that have a row for each token. Value head h uses key head h // (Hv // Hk)."""

    q: jax.Array  # [T, Hk, Dk]
    k: jax.Array  # [T, Hk, Dk]
    v: jax.Array  # [T, Hv, Dv]
    log_gate: jax.Array  # [T, Hv]
    beta: jax.Array  # [T, Hv]


class Rule(NamedTuple):
    """A token's update is beta * (v - k S) if the rule `corrects`, with S already gated, and beta * v if not."""

    name: str  # begins the names of its Pallas kernels
    corrects: bool
    operands: tuple[str, str, str, str, str]  # what its callers call the fields of `Tokens`
    check_sizes: Callable[[int, int, int, int], None]  # refuses an Hk, Hv, Dk, Dv that it cannot take
    xla_chunk: Callable[..., tuple[jax.Array, jax.Array]]  # see `xla.scan`
    pallas_scan: Callable[..., tuple[jax.Array, jax.Array]]  # (tokens, pool, table, *, interpret) -> out, pool
