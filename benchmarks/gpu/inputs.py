"""Seeded random workloads for each kernel. Every output row is live, so whole arrays can be compared."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import operations
from benchmarks.gpu.bench import Bench, Heads
from benchmarks.gpu.workload import Workload
from hybridlm.scheduler.grouping import max_members
from pallas_kernels import e4m3
from pallas_kernels.narrow_matmul.examples import FORMS, random_like
from pallas_kernels.paged_attention import Group, QueryRun, build_query_table, build_shared_table
from pallas_kernels.recurrent.ring import Ring
from pallas_kernels.recurrent.rule import Rule, Tokens
from pallas_kernels.recurrent.table import MAX_LANES, ChunkTable, Segment, build_chunk_table

type Trees = Sequence[Sequence[Segment]]

SCAN_SLOTS = 20
# Drawing a billion numbers takes many seconds, so large arrays repeat. A prime period puts no row on top of another.
_PERIOD = 4_194_301


def sequences(count: int, length: int) -> Trees:
    """Sequence n advances slot n + 1 in place."""
    return [[Segment(index * length, length, index + 1, index + 1)] for index in range(count)]


def chunk_table(trees: Trees) -> ChunkTable:
    """On the device, and with as many lanes as the engine's, most of them idle."""
    tokens = sum(segment.length for tree in trees for segment in tree)
    sizes = {"max_segments": SCAN_SLOTS, "max_trees": MAX_LANES, "num_slots": SCAN_SLOTS}
    return jax.device_put(build_chunk_table(trees, num_tokens=tokens, **sizes))


def scan(bench: Bench, rule: Rule, heads: Heads, trees: Trees, dtype: str = "bfloat16") -> Workload:
    rng, table = np.random.default_rng(0), chunk_table(trees)
    count = sum(segment.length for tree in trees for segment in tree)
    sets = [(_tokens(rng, count, heads, dtype), table) for _ in range(bench.operand_sets)]
    return Workload(operations.Scan(rule), dtype, (_pool(rng, SCAN_SLOTS, heads),), sets)


def decode(bench: Bench, rule: Rule, heads: Heads, dtype: str = "bfloat16") -> Workload:
    rng = np.random.default_rng(0)
    slots = _integers(1 + rng.permutation(bench.batch))
    sets = [(_tokens(rng, bench.batch, heads, dtype), slots) for _ in range(bench.operand_sets)]
    return Workload(operations.Decode(rule), dtype, (_pool(rng, 1 + bench.batch, heads),), sets)


def replay(bench: Bench, rule: Rule, heads: Heads, dtype: str) -> Workload:
    """The rows' counts are spread evenly, so every call does the mean work of a whole flush cycle."""
    plain, rng = decode(bench, rule, heads, dtype), np.random.default_rng(1)
    rows, length = np.arange(bench.batch), bench.ring_length
    ring = Ring(
        updates=_normal(rng, (bench.batch, heads.heads, length, heads.value_size), "float32"),
        keys=_normal(rng, (bench.batch, heads.key_heads, length, heads.key_size), dtype, heads.key_size**-0.5),
        log_gates=jax.device_put(-0.1 * rng.random((bench.batch, heads.heads, length), np.float32)),
    )
    sets = [
        (*operands, _integers(rows), _integers((rows + step) % length))
        for step, operands in enumerate(plain.operand_sets)
    ]
    return Workload(operations.Replay(rule), dtype, (*plain.state, ring), sets)


def attention_decode(bench: Bench, rows: int, context: int, dtype: str = "bfloat16") -> Workload:
    """No two rows or sets share a page, and the pages lie in random order."""
    rng, indices = np.random.default_rng(0), (_integers(np.arange(rows)), _integers(np.full(rows, context)))
    sets = [
        (*_attention(rng, bench.attention, rows, rows, context, dtype), *indices) for _ in range(bench.operand_sets)
    ]
    return Workload(operations.attend_decode, dtype, (), sets)


def with_fp8_pages(attention: Workload) -> Workload:
    narrow = jax.jit(e4m3.narrow)
    sets = [(q, narrow(keys), narrow(values), *rest) for q, keys, values, *rest in attention.operand_sets]
    return replace(attention, operand_sets=sets)


def attention_shared(bench: Bench, rows: int, shared: int, own: int, dtype: str = "bfloat16") -> Workload:
    """The rows are one group on `shared` pages, and go on with pages of their own."""
    rng, groups = np.random.default_rng(0), [Group(range(rows), 0, 0, shared)]
    table = build_shared_table(groups, num_tokens=rows, max_groups=rows, max_members=max_members(rows))
    indices = _integers(np.arange(rows)), _integers(np.full(rows, shared + own)), jax.device_put(table)
    sets = []
    for _ in range(bench.operand_sets):
        *arrays, pages = _attention(rng, bench.attention, rows, 1, shared + rows * own, dtype)
        prefix, tails = np.split(np.asarray(pages)[0], [shared])
        sets.append((*arrays, _integers(np.hstack([np.tile(prefix, (rows, 1)), tails.reshape(rows, own)])), *indices))
    return Workload(operations.attend_grouped, dtype, (), sets)


def attention_prefill(bench: Bench, rows: int, length: int, dtype: str) -> Workload:
    rng, runs = np.random.default_rng(0), [QueryRun(row * length, length, row, 0) for row in range(rows)]
    table = jax.device_put(build_query_table(runs, num_tokens=rows * length, max_runs=rows))
    sets = [
        (*_attention(rng, bench.attention, rows * length, rows, length, dtype), table)
        for _ in range(bench.operand_sets)
    ]
    return Workload(operations.attend_prefill, dtype, (), sets)


def grouped_matmul(bench: Bench, mean_group: int, dtype: str) -> Workload:
    rng, (groups, outputs, inputs) = np.random.default_rng(0), bench.experts
    rows = mean_group * groups
    sets = [
        (
            _normal(rng, (rows, inputs), dtype),
            _normal(rng, (groups, outputs, inputs), dtype),
            _integers(rng.multinomial(rows, np.full(groups, 1 / groups))),
        )
        for _ in range(bench.operand_sets)
    ]
    return Workload(operations.multiply_groups, dtype, (), sets)


def narrow_product(bench: Bench, rows: int, shape: tuple[int, ...], form: str, dtype: str = "bfloat16") -> Workload:
    """With a matrix of `shape`, or a stack over which the rows fall evenly, in one of `FORMS`."""
    rng, (*stack, outputs, inputs) = np.random.default_rng(0), shape
    first_rows = random_like(FORMS[form]((min(outputs, _PERIOD // inputs), inputs)), rng)
    matrix = first_rows.map_rows(lambda array: np.resize(array, (*stack, outputs, array.shape[-1])))
    sets = [
        (
            _normal(rng, (rows, inputs), dtype),
            jax.device_put(matrix),
            *(_integers(rng.multinomial(rows, np.full(groups, 1 / groups))) for groups in stack),
        )
        for _ in range(bench.operand_sets)
    ]
    return Workload(operations.multiply_narrow_groups if stack else operations.multiply_narrow, dtype, (), sets)


def _tokens(rng: np.random.Generator, count: int, heads: Heads, dtype: str) -> Tokens:
    """Heads forget at rates from thousands of tokens to a few, so that a wrong first state cannot fade unnoticed."""
    q, k = rng.standard_normal((2, count, heads.key_heads, heads.key_size), np.float32)
    q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k))
    log_gate, beta = rng.random((2, count, heads.heads), np.float32)
    log_gate *= -np.geomspace(1e-3, 0.5, heads.heads, dtype=np.float32)
    q, k = (x.astype(jnp.dtype(dtype)) for x in (q * heads.key_size**-0.5, k))
    v = _normal(rng, (count, heads.heads, heads.value_size), dtype)
    return Tokens(*jax.device_put((q, k, v, log_gate, beta)))


def _pool(rng: np.random.Generator, slots: int, heads: Heads) -> jax.Array:
    """Slot 0 is not zero here, and no workload reads it. The scale is about that of a running state."""
    return _normal(rng, (slots, heads.heads, heads.key_size, heads.value_size), "float32", 0.1)


def _attention(
    rng: np.random.Generator, heads: Heads, queries: int, rows: int, length: int, dtype: str
) -> tuple[jax.Array, ...]:
    keys, values = (_normal(rng, (rows * length, heads.key_heads, heads.key_size), dtype) for _ in range(2))
    page_table = _integers(rng.permutation(rows * length).reshape(rows, length))
    return _normal(rng, (queries, heads.heads, heads.key_size), dtype, 2), keys, values, page_table


def _normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1) -> jax.Array:
    period = scale * rng.standard_normal(min(math.prod(shape), _PERIOD), np.float32)
    return jax.device_put(np.resize(period.astype(jnp.dtype(dtype)), shape))


def _integers(values: np.ndarray) -> jax.Array:
    return jax.device_put(values.astype(np.int32))
