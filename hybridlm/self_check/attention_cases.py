"""The kernels of an attention layer, and that of the vision tower."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from hybridlm.layers.attention import AttentionConfig
from hybridlm.parallel.split import Section
from hybridlm.self_check.case import Case, Draws, integers
from hybridlm.self_check.shapes import Shapes
from pallas_kernels import Backend, attention_inputs, paged_attention, vision_attention
from pallas_kernels.paged_attention import QueryRun

_NUM_PAGES = 512
_SCORE_SPREAD = 2.0
"""The scores' standard deviation. With nearly even weights, a wrong score would hardly show."""


def attention_cases(config: AttentionConfig, shapes: Shapes, draws: Draws) -> Iterator[Case]:
    heads, size = config.heads // shapes.devices, config.head_size
    key_heads = Section("shared", config.kv_heads).part_length(shapes.devices)
    pools = tuple(draws.activations(2, _NUM_PAGES, key_heads, size))
    if config.head_norm_offset is not None or config.rotary_size:
        yield _inputs(config, heads, pools, draws)

    q = draws.activations(128, heads, size, scale=_SCORE_SPREAD / ((config.scale or size**-0.5) * size**0.5))
    yield from _unshared(q, pools, config.scale, draws)


def _inputs(config: AttentionConfig, heads: int, pools: tuple[np.ndarray, ...], draws: Draws) -> Case:
    tokens, size = 70, config.head_size
    prepare = partial(
        attention_inputs.prepare,
        norm_offset=config.head_norm_offset or 0.0,
        rotary_gain=config.rotary_scaling.gain if config.rotary_scaling else 1.0,
    )

    def run(operands: Any, norm_weights: Any, angles: jax.Array | None, *, backend: Backend) -> Any:
        return prepare(*operands, norm_weights=norm_weights, angles=angles, backend=backend)

    q = draws.activations(tokens, heads, (1 + config.gated) * size)
    k, v = draws.activations(2, tokens, *pools[0].shape[1:])
    pages = integers(*range(3 * (tokens - 2), 0, -3), -1, -1)
    norm_weights = None if config.head_norm_offset is None else tuple(draws.between(0.5, 1.5, 2, size))
    angles = draws.between(-4, 4, tokens, config.rotary_size // 2) if config.rotary_size else None
    return Case(("attention_inputs",), run, ((q, k, v, *pools, pages), norm_weights, angles))


def _unshared(q: np.ndarray, pools: tuple[np.ndarray, ...], scale: float | None, draws: Draws) -> Iterator[Case]:
    # The longest row has more spans than the merge takes at a time.
    rows, lengths = integers(1, 2, 0, 0), integers(1100, 1, 67, 0)
    runs = [QueryRun(0, 70, 0, 0), QueryRun(70, 5, 1, 300), QueryRun(75, 40, 2, 77)]
    pages = *pools, draws.indices(_NUM_PAGES, 3, max(lengths))

    def prefill(*inputs: Any, backend: Backend) -> jax.Array:
        return paged_attention.prefill(*inputs, scale=scale, backend=backend)[: sum(run.length for run in runs)]

    def decode(*inputs: Any, backend: Backend) -> jax.Array:
        return paged_attention.decode(*inputs, scale=scale, backend=backend)[: np.count_nonzero(lengths)]

    table = paged_attention.build_query_table(runs, num_tokens=len(q), max_runs=4)
    yield Case(("paged_attention_prefill",), prefill, (q, *pages, table))
    yield Case(("paged_attention_decode", "paged_attention_merge"), decode, (q[: len(rows)], *pages, rows, lengths))


def vision_case(heads: int, size: int, draws: Draws) -> Case:
    patches, length = 256, 204

    def run(*inputs: Any, backend: Backend) -> jax.Array:
        return vision_attention.attend(*inputs, backend=backend)[:length]

    q = draws.activations(heads, patches, size, scale=_SCORE_SPREAD)
    return Case(("vision_attention",), run, (q, *draws.activations(2, heads, patches, size), np.int32(length)))
