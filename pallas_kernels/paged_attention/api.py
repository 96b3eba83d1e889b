"""The contract of paged attention: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend, check_groups, check_head_size
from pallas_kernels.paged_attention import pallas_decode, pallas_prefill, pallas_shared, xla
from pallas_kernels.paged_attention.shared import Prefix, SharedTable
from pallas_kernels.paged_attention.table import Pages, QueryTable


@partial(jax.jit, static_argnames=("backend", "scale"))
def prefill(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    page_table: jax.Array,
    table: QueryTable,
    *,
    backend: Backend,
    scale: float | None = None,
    prefix: Prefix | None = None,
) -> jax.Array:
    """Attend from each query of `table` to the positions of its row, up to and including its own.

    Args:
        q: [T, H, D], bfloat16 or float32. Head h uses key head h // (H // Hkv).
        keys, values: [pages, Hkv, D], of the same dtype or FP8 codes in uint8, already holding the queries' own tokens.
        page_table: int32 [table_rows, max_model_len], the page of each position. It must cover every run. Entries
            past the end of a run may name pages that hold anything, NaN included.
        table: from `build_query_table`, for this T.
        scale: multiplies the scores; D ** -0.5 by default.
        prefix: from `attend_shared`, for these queries. Its positions are then not read again. All queries of a run
            must have the same length in it, which is at most the run's position.

    Returns:
        [T, H, D] in q's dtype, unspecified in rows that no run covers.
    """
    _check(q, pages := Pages(keys, values, page_table), backend, prefix)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    if backend == "xla":
        return xla.prefill(q, pages, table, scale, prefix)
    return pallas_prefill.prefill(q, pages, table, scale, prefix=prefix, interpret=backend == "interpret")


@partial(jax.jit, static_argnames=("backend", "scale"))
def decode(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    page_table: jax.Array,
    rows: jax.Array,
    lengths: jax.Array,
    *,
    backend: Backend,
    scale: float | None = None,
    prefix: Prefix | None = None,
) -> jax.Array:
    """Attend from query r to the first lengths[r] positions of table row rows[r]. Arrays are as in `prefill`.

    `rows` and `lengths` are int32 [R], and a length counts the query's own token. Live rows come first; padding rows
    have length 0 and an unspecified output. A `prefix` may have more rows than R, and must leave each live row at
    least its own token.
    """
    _check(q, pages := Pages(keys, values, page_table), backend, prefix)
    check_array("rows", rows, q.shape[:1], jnp.int32)
    check_array("lengths", lengths, q.shape[:1], jnp.int32)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    if backend == "xla":
        return xla.decode(q, pages, rows, lengths, scale, prefix)
    return pallas_decode.decode(q, pages, rows, lengths, scale, prefix=prefix, interpret=backend == "interpret")


@partial(jax.jit, static_argnames=("backend", "scale"))
def attend_shared(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    page_table: jax.Array,
    table: SharedTable,
    *,
    backend: Backend,
    scale: float | None = None,
) -> Prefix:
    """Attend from the queries of each group to the group's positions, which are read for up to 64 queries at once.

    Arrays are as in `prefill`, and `table` is from `build_shared_table`, for this T. Pass the result to `prefill` and
    `decode`, which add each query's other positions.
    """
    _check(q, pages := Pages(keys, values, page_table), backend, None)
    if len(table.covered) != len(q):
        raise ValueError(f"The table was built for {len(table.covered)} tokens, and q has {len(q)}.")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    if backend == "xla":
        return xla.attend_shared(q, pages, table, scale)
    return pallas_shared.attend_shared(q, pages, table, scale, interpret=backend == "interpret")


def _check(q: jax.Array, pages: Pages, backend: Backend, prefix: Prefix | None) -> None:
    check_backend(backend)
    check_array("q", q, (None, None, None), *ACTIVATION_DTYPES)
    _, heads, size = q.shape
    check_head_size("attention head size", size)
    check_array("keys", pages.keys, (None, None, size), q.dtype, jnp.uint8)
    check_array("values", pages.values, pages.keys.shape, pages.keys.dtype)
    check_groups("query heads", heads, "key heads", pages.keys.shape[1])
    check_array("page_table", pages.table, (None, None), jnp.int32)
    if prefix is not None:
        check_array("prefix.out", prefix.out, (max(len(q), len(prefix.out)), heads, size), jnp.float32)
