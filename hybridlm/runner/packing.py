"""Lays a plan out as the padded arrays of one bucket."""

from typing import Any

import numpy as np

from hybridlm.cache import ZERO_SLOT
from hybridlm.layers.batch import Batch, DecodeRows, Prefill, Windows
from hybridlm.scheduler import NO_PAGE, Decode, Limits, Plan
from pallas_kernels import gated_delta, paged_attention


def pack(plan: Plan, limits: Limits, window_size: int, *, num_tokens: int, with_prefill: bool) -> Batch:
    num_rows = min(num_tokens, limits.max_num_seqs)
    rows, positions, pages, slots, ring_counts = np.array(plan.decodes, np.int32).reshape(-1, len(Decode._fields)).T
    decode = DecodeRows(
        padded(positions + 1, num_rows, 0), padded(slots, num_rows, -1), padded(ring_counts, num_rows, 0)
    )
    segments = plan.segments
    rows = np.concatenate([rows, *(np.full(len(s.tokens), s.row) for s in segments)])
    positions = np.concatenate([positions, *(s.position + np.arange(len(s.tokens)) for s in segments)])
    pages = np.concatenate([pages, *(s.pages for s in segments)])
    return Batch(
        rows=padded(rows, num_tokens, 0),
        positions=padded(positions, num_tokens, 0),
        write_pages=padded(pages, num_tokens, NO_PAGE),
        windows=_windows(plan, window_size, num_tokens, num_rows, min(num_tokens, limits.max_slots_written)),
        decode=decode,
        prefill=_prefill(plan, limits, num_tokens, num_rows) if with_prefill else None,
    )


def padded(values: Any, length: int, fill: int) -> Any:
    """As int32, filled up to `length` along the first axis."""
    values = np.asarray(values)
    result = np.full((length, *values.shape[1:]), fill, np.int32)
    result[: len(values)] = values
    return result


def _prefill(plan: Plan, limits: Limits, num_tokens: int, num_rows: int) -> Prefill:
    start = len(plan.decodes)
    tokens = padded([], num_tokens, -1)
    sampled = list(range(start))
    trees: list[list[gated_delta.Segment]] = []
    runs = []
    for tree in plan.trees:
        trees.append([])
        for segment in tree:
            length = len(segment.tokens)
            tokens[start : start + length] = segment.tokens
            trees[-1].append(gated_delta.Segment(start, length, segment.read_slot, segment.write_slot))
            runs.append(paged_attention.QueryRun(start, length, segment.row, segment.position))
            start += length
            if segment.samples:
                sampled.append(start - 1)
    max_segments = min(num_tokens, limits.max_segments)
    return Prefill(
        tokens=tokens,
        chunks=gated_delta.build_chunk_table(
            trees, num_tokens=num_tokens, max_segments=max_segments, max_trees=num_rows, num_slots=limits.num_slots
        ),
        queries=paged_attention.build_query_table(runs, num_tokens=num_tokens, max_runs=max_segments),
        sampled=padded(sampled, num_rows, 0),
    )


def _windows(plan: Plan, size: int, num_tokens: int, num_rows: int, max_writes: int) -> Windows:
    """Follow each slot through the step, as the sources of the last `size` tokens that its state has consumed."""
    start = len(plan.decodes)
    read_slots = [decode.slot for decode in plan.decodes]
    loaded = num_tokens + np.arange(num_rows * size).reshape(num_rows, size)
    token_sources = padded(loaded[:start], num_tokens, 0)
    after_decode = np.column_stack([loaded[:start, 1:], np.arange(start)])
    written: dict[int, Any] = {}
    unwritten: dict[int, Any] = {}
    for segment in plan.segments:
        slot, end = segment.read_slot, start + len(segment.tokens)
        if slot not in written and slot not in unwritten:
            unwritten[slot] = loaded[len(read_slots)]
            read_slots.append(slot)
        history = np.concatenate([written[slot] if slot in written else unwritten[slot], np.arange(start, end)])
        token_sources[start:end] = np.lib.stride_tricks.sliding_window_view(history[:-1], size)
        written[segment.write_slot] = history[-size:]
        start = end
    return Windows(
        read_slots=padded(read_slots, num_rows, ZERO_SLOT),
        token_sources=token_sources,
        write_slots=padded([*read_slots[: len(plan.decodes)], *written], max_writes, -1),
        window_sources=padded(np.vstack([after_decode, *written.values()]), max_writes, 0),
    )
