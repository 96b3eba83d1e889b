"""Every kernel behind one signature, on the XLA back end or in Pallas with any tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from pallas_kernels import Backend, grouped_matmul, narrow_matmul, paged_attention
from pallas_kernels.grouped_matmul import pallas_matmul
from pallas_kernels.narrow_matmul import pallas_matmul as pallas_narrow
from pallas_kernels.paged_attention import pallas_decode as attention_decode
from pallas_kernels.paged_attention import pallas_prefill as attention_prefill
from pallas_kernels.paged_attention import pallas_shared as attention_shared
from pallas_kernels.paged_attention.table import Pages
from pallas_kernels.recurrent import dispatch, pallas_decode, pallas_replay
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.tiles import Tiles

type State = tuple[Any, ...]
"""What an operation updates in place: nothing, a pool, or a pool and a ring."""
type Operation = Callable[..., tuple[jax.Array, State]]
"""(variant, state, *operands) -> out, state. Equal operations share their compiled programs."""


class Variant(NamedTuple):
    backend: Backend
    tiles: Tiles | None = None  # None for those of the shipped table

    @property
    def keywords(self) -> dict[str, Any]:
        return {"interpret": self.backend == "interpret", "tiles": self.tiles}


XLA = Variant("xla")


@dataclass(frozen=True)
class Scan:
    rule: Rule

    def __call__(self, variant: Variant, state: State, tokens: Tokens, table: Any) -> tuple[jax.Array, State]:
        if variant == XLA:
            out, pool = dispatch.scan(self.rule, tokens, state[0], table, "xla")
        else:
            out, pool = self.rule.pallas_scan(tokens, state[0], table, **variant.keywords)
        return out, (pool,)


@dataclass(frozen=True)
class Decode:
    rule: Rule

    def __call__(self, variant: Variant, state: State, tokens: Tokens, slots: jax.Array) -> tuple[jax.Array, State]:
        arguments = self.rule, tokens, state[0], slots, slots
        if variant == XLA:
            out, pool = dispatch.decode(*arguments, "xla")
        else:
            out, pool = pallas_decode.decode(*arguments, **variant.keywords)
        return out, (pool,)


@dataclass(frozen=True)
class Replay:
    rule: Rule

    def __call__(
        self, variant: Variant, state: State, tokens: Tokens, slots: jax.Array, rows: jax.Array, counts: jax.Array
    ) -> tuple[jax.Array, State]:
        arguments = self.rule, tokens, state[0], state[1], slots, rows, counts
        if variant == XLA:
            out, pool, ring = dispatch.replay_decode(*arguments, "xla")
        else:
            out, pool, ring = pallas_replay.decode(*arguments, **variant.keywords)
        return out, (pool, ring)


def attend_prefill(variant: Variant, state: State, *operands: Any) -> tuple[jax.Array, State]:
    return _attend(paged_attention.prefill, attention_prefill.prefill, variant, operands), state


def attend_decode(variant: Variant, state: State, *operands: Any) -> tuple[jax.Array, State]:
    return _attend(paged_attention.decode, attention_decode.decode, variant, operands), state


def attend_grouped(variant: Variant, state: State, *operands: Any) -> tuple[jax.Array, State]:
    """Decode, with a table of groups after its operands. The tiles are those of the groups' kernel."""
    *arrays, rows, lengths, table = operands
    prefix = _attend(paged_attention.attend_shared, attention_shared.attend_shared, variant, (*arrays, table))
    return paged_attention.decode(*arrays, rows, lengths, backend=variant.backend, prefix=prefix), state


def _attend[T](public: Callable[..., T], kernel: Callable[..., T], variant: Variant, operands: tuple[Any, ...]) -> T:
    if variant == XLA:
        return public(*operands, backend="xla")
    q, keys, values, page_table, *rest = operands
    return kernel(q, Pages(keys, values, page_table), *rest, scale=q.shape[2] ** -0.5, **variant.keywords)


def multiply_groups(variant: Variant, state: State, *operands: jax.Array) -> tuple[jax.Array, State]:
    if variant == XLA:
        return grouped_matmul.matmul(*operands, backend="xla"), state
    return pallas_matmul.matmul(*operands, **variant.keywords), state


def multiply_narrow(variant: Variant, state: State, x: jax.Array, matrix: Any) -> tuple[jax.Array, State]:
    if variant == XLA:
        return narrow_matmul.matmul(x, matrix, backend="xla"), state
    return pallas_narrow.matmul(x, matrix, x.dtype, **variant.keywords), state


def multiply_narrow_groups(variant: Variant, state: State, *operands: Any) -> tuple[jax.Array, State]:
    if variant == XLA:
        return narrow_matmul.grouped_matmul(*operands, backend="xla"), state
    return pallas_narrow.grouped_matmul(*operands, **variant.keywords), state
