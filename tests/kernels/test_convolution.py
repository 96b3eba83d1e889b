"""Every back end of the convolution against the token-by-token reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import convolution
from pallas_kernels.convolution import Parts, Windows, reference
from tests.kernels.accuracy import assert_close

SLOTS = 8
# (parts, predecessors, bias, dtype). The first ends inside a block. The second needs several programs for one write.
CASES = {
    "gated delta, bfloat16": (Parts((128, 128, 96), 64, (0.125, 1.0)), 3, False, "bfloat16"),
    "ssd, float32": (Parts((1024, 128, 128)), 2, True, "float32"),
    "ssd, the widest block": (Parts((512, 256, 256)), 3, True, "bfloat16"),
}
each_case = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.smoke] if case.startswith("gated") else []) for case in CASES]
)


def make_inputs(case, tokens):
    parts, size, biased, dtype = CASES[case]
    rng, channels = np.random.default_rng(0), sum(parts.widths)
    x, pool = (rng.normal(size=(*shape, channels)).astype(jnp.dtype(dtype)) for shape in ((tokens,), (SLOTS, size)))
    pool[0] = 0
    weight, bias = rng.normal(size=(channels, size + 1)), rng.normal(size=channels)
    return x, weight.astype(np.float32), bias.astype(np.float32) if biased else None, pool, parts


def check(results, x, weight, bias, pool, parts, segments):
    """`segments` are (start, length, read slot, write slot), in order. Windows must be exact, in every slot."""
    out, new_pool = results
    assert [(part.shape, part.dtype) for part in out] == [((len(x), width), x.dtype) for width in parts.widths]
    expected_pool = np.array(pool, np.float64)
    for start, length, read_slot, write_slot in segments:
        rows = slice(start, start + length)
        expected, expected_pool[write_slot] = reference.convolve(x[rows], weight, bias, expected_pool[read_slot], parts)
        for part, expected_part in zip(out, expected, strict=True):
            assert_close(np.asarray(part)[rows], expected_part, x.dtype.name)
    np.testing.assert_array_equal(np.asarray(new_pool, np.float64), expected_pool)


def build_windows(segments, tokens, size, writes):
    """The new windows come last in their table, after the padding, so that they span tiles."""
    read_slots = np.arange(SLOTS, dtype=np.int32)[::-1]
    held = {slot: list(range(tokens + i * size, tokens + (i + 1) * size)) for i, slot in enumerate(read_slots)}
    token_sources = np.zeros((tokens, size), np.int32)
    for start, length, read_slot, write_slot in segments:
        window = held[read_slot]
        for token in range(start, start + length):
            token_sources[token], window = window, [*window[1:], token]
        held[write_slot] = window
    written = sorted({segment[3] for segment in segments})
    write_slots, window_sources = np.full(writes, -1, np.int32), np.zeros((writes, size), np.int32)
    write_slots[-len(written) :], window_sources[-len(written) :] = written, [held[slot] for slot in written]
    return Windows(read_slots, token_sources, write_slots, window_sources)


@each_case
def test_prefill_reads_every_window_before_it_writes_any(case, backend):
    x, weight, bias, pool, parts = make_inputs(case, tokens=45)
    segments = [
        (0, 1, 7, 7),  # a decode row, in the last slot
        (1, 1, 1, 2),  # branches shorter than a window, the last of which overwrites the slot that they share
        (2, 2, 1, 3),
        (4, 1, 1, 1),
        (5, 35, 0, 4),  # from the zero slot, across tiles
        (40, 1, 4, 5),  # from a window written in this call
    ]
    x[41:] = pool[2:7] = np.nan
    windows = build_windows(segments, len(x), pool.shape[1], writes=35)
    results = convolution.prefill(x, weight, bias, pool, windows, parts=parts, backend=backend)
    check(results, x, weight, bias, pool, parts, segments)


@each_case
def test_decode_moves_only_the_live_windows(case, backend):
    x, weight, bias, pool, parts = make_inputs(case, tokens=35)
    rows, slots = [0, 1, 31, 34], np.full(len(x), -1, np.int32)
    slots[rows] = 7, 2, 5, 1
    x[slots < 0] = pool[[3, 4, 6]] = np.nan
    results = convolution.decode(x, weight, bias, pool, slots, parts=parts, backend=backend)
    check(results, x, weight, bias, pool, parts, [(row, 1, slots[row], slots[row]) for row in rows])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (Parts((128, 128)), r"x has shape \[2, 352\], expected \[any, 256\]"),
        (Parts((344, 8)), "multiples of 16"),
        (Parts((176, 176), 176, (1.0,)), "normed head size is 176"),
        (Parts((128, 96, 128), 64, (1.0,)), "whole heads"),
        (Parts((128, 128, 96), 64, (1.0, 1.0, 1.0)), "whole heads"),
        (Parts((352,), 32, (1.0, 1.0)), "whole heads"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, message):
    *arrays, _ = make_inputs("gated delta, bfloat16", tokens=2)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(partial(convolution.decode, parts=parts, backend="xla"), *arrays, np.zeros(2, np.int32))
