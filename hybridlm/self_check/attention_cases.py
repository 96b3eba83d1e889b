"""The kernels of an attention layer, and that of the vision tower."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybridlm.layers.attention import AttentionConfig
from hybridlm.parallel.split import Section
from hybridlm.self_check.case import Case, Draws, integers
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, attention_inputs, e4m3, paged_attention, vision_attention
from pallas_kernels.attention_inputs.reference import norm_and_rotate
from pallas_kernels.paged_attention import Group, Prefix, QueryRun

_NUM_PAGES = 512
_LONGEST_ROW = 2200
"""It has more spans than the merge takes at a time."""
_SCORE_SPREAD = 2.0
"""The scores' standard deviation. With nearly even weights, a wrong score would hardly show."""
_EPS = 1e-6
_ROUNDING_MARGIN = 2**-12
"""Far more than two back ends differ in a key before it is rounded."""


def attention_cases(config: AttentionConfig, shapes: Shapes, draws: Draws) -> Iterator[Case]:
    heads, size = config.heads // shapes.devices, config.head_size
    key_heads = Section("shared", config.kv_heads).part_length(shapes.devices)
    pools = tuple(draws.activations(2, _NUM_PAGES, key_heads, size))
    if shapes.kv_cache_dtype == "fp8":
        pools = tuple(map(_codes, pools))
    if config.head_norm_offset is not None or config.rotary_size:
        yield _inputs(config, heads, pools, draws)

    q = draws.activations(128, heads, size, scale=_SCORE_SPREAD / ((config.scale or size**-0.5) * size**0.5))
    pages = *pools, draws.indices(_NUM_PAGES, 3, _LONGEST_ROW)
    # A group that fills the widest tile and starts another, a narrow one on a second level, and one beside them.
    groups = [Group(range(70), 0, 0, 600), Group([3, 40, 69], 1, 600, 677), Group([70, 71], 2, 0, 130)]
    yield _shared(q, pages, groups, config.scale)
    for rows in (4, 16):  # a small step has smaller blocks
        yield _shared(q[:rows], pages, [Group(range(rows - 1), 0, 0, 300)], config.scale)
    yield _prefill(q, pages, config.scale, draws)
    yield _decode(q, pages, config.scale, draws)


def _inputs(config: AttentionConfig, heads: int, pools: tuple[np.ndarray, ...], draws: Draws) -> Case:
    tokens, size = 70, config.head_size
    offset, gain = config.head_norm_offset or 0.0, config.rotary_scaling.gain if config.rotary_scaling else 1.0
    prepare = partial(attention_inputs.prepare, eps=_EPS, norm_offset=offset, rotary_gain=gain)

    def run(operands: Any, norm_weights: Any, angles: Any, near_tie: jax.Array | None, *, backend: Backend) -> Any:
        q, keys, values = prepare(*operands, norm_weights=norm_weights, angles=angles, backend=backend)
        if near_tie is None:
            return q, keys, values
        return q, jnp.where(near_tie, 0, e4m3.widen(keys)), e4m3.widen(values)

    q = draws.activations(tokens, heads, (1 + config.gated) * size)
    k, v = draws.activations(2, tokens, *pools[0].shape[1:])
    pages = integers(*range(3 * (tokens - 2), 0, -3), -1, -1)
    norm_weights = None if config.head_norm_offset is None else tuple(draws.between(0.5, 1.5, 2, size))
    angles = draws.between(-4, 4, tokens, config.rotary_size // 2) if config.rotary_size else None
    near_tie = None
    if pools[0].dtype == np.uint8:
        # A key that lies halfway between two FP8 numbers may rightly become either, so it is left out.
        exact = norm_and_rotate(k, None if norm_weights is None else norm_weights[1], _EPS, angles, offset, gain)
        near_tie = np.zeros(pools[0].shape, bool)
        near_tie[pages[:-2]] = (_codes(exact - _ROUNDING_MARGIN) != _codes(exact + _ROUNDING_MARGIN))[:-2]
    return Case(("attention_inputs",), run, ((q, k, v, *pools, pages), norm_weights, angles, near_tie))


def _codes(x: np.ndarray) -> np.ndarray:
    return x.astype(jnp.float8_e4m3fn).view(np.uint8)


def _shared(q: np.ndarray, pages: tuple[np.ndarray, ...], groups: list[Group], scale: float | None) -> Case:
    members = 1 + max(groups[-1].queries)

    def run(*inputs: Any, backend: Backend) -> Any:
        prefix = paged_attention.attend_shared(*inputs, scale=scale, backend=backend)
        return prefix.out[:members], jnp.exp(prefix.log_total[:members, :, None])

    table = paged_attention.build_shared_table(groups, num_tokens=len(q), max_groups=4, max_members=len(q))
    return Case(("paged_attention_shared", "paged_attention_merge"), run, (q, *pages, table))


def _prefill(q: np.ndarray, pages: tuple[np.ndarray, ...], scale: float | None, draws: Draws) -> Case:
    runs = [QueryRun(0, 70, 0, 0), QueryRun(70, 5, 1, 300), QueryRun(75, 40, 2, 77)]
    prefix = _prefix(q, np.repeat(integers(0, 250, 0), [70, 5, len(q) - 75]), draws)

    def run(operands: Any, prefix: Prefix, *, backend: Backend) -> jax.Array:
        out = paged_attention.prefill(*operands, scale=scale, prefix=prefix, backend=backend)
        return out[: sum(run.length for run in runs)]

    table = paged_attention.build_query_table(runs, num_tokens=len(q), max_runs=4)
    return Case(("paged_attention_prefill",), run, ((q, *pages, table), prefix))


def _decode(q: np.ndarray, pages: tuple[np.ndarray, ...], scale: float | None, draws: Draws) -> Case:
    """A batch, and its first row as a step of one token, which has no prefix."""
    rows, lengths = integers(1, 2, 0, 0), integers(_LONGEST_ROW, 1, 200, 0)
    q = q[: len(rows)]

    def run(q: jax.Array, pages: Any, rows: Any, lengths: Any, prefix: Prefix, *, backend: Backend) -> Any:
        decode = partial(paged_attention.decode, scale=scale, backend=backend)
        return decode(q, *pages, rows, lengths, prefix=prefix)[:-1], decode(q[:1], *pages, rows[:1], lengths[:1])

    prefix = _prefix(q, integers(0, 0, 133, 0), draws)
    return Case(("paged_attention_decode", "paged_attention_merge"), run, (q, pages, rows, lengths, prefix))


def _prefix(q: np.ndarray, lengths: np.ndarray, draws: Draws) -> Any:
    """Made up, so that a fault in the shared kernel is not laid on another. It weighs about as much as 100 keys."""
    fields: Any = draws.floats(*q.shape, scale=0.3), draws.between(5, 7, *q.shape[:2]), lengths
    return Prefix(*fields)


def vision_case(heads: int, size: int, draws: Draws) -> Case:
    patches, length = 256, 204

    def run(*inputs: Any, backend: Backend) -> jax.Array:
        return vision_attention.attend(*inputs, backend=backend)[:length]

    q = draws.activations(heads, patches, size, scale=_SCORE_SPREAD)
    return Case(("vision_attention",), run, (q, *draws.activations(2, heads, patches, size), np.int32(length)))
