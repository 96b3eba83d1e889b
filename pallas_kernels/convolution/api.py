"""The contract of the convolution: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend, check_head_size
from pallas_kernels.convolution import pallas_convolution, xla
from pallas_kernels.convolution.layout import Parts, Windows


@partial(jax.jit, static_argnames=("parts", "backend"))
def prefill(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    pool: jax.Array,
    windows: Windows,
    *,
    parts: Parts,
    backend: Backend,
) -> tuple[list[jax.Array], jax.Array]:
    """SiLU of each channel's convolution over packed tokens, divided and normed as `parts` says.

    Args:
        x: [T, C], bfloat16 or float32.
        weight: [C, W + 1] float32. The last tap is the token's own.
        bias: [C] float32, or None.
        pool: [slots, W, C] in x's dtype; updated in place when the caller's jit donates it.
        windows: every window is read before any is written, so a slot may be both. Write slots are distinct, and all
            other indices are in range, which is not checked.

    Returns:
        An array [T, width] in x's dtype for each part, and the pool.
    """
    _check(x, weight, bias, pool, parts, backend)
    size = pool.shape[1]
    check_array("read_slots", windows.read_slots, (None,), jnp.int32)
    check_array("token_sources", windows.token_sources, (len(x), size), jnp.int32)
    check_array("write_slots", windows.write_slots, (None,), jnp.int32)
    check_array("window_sources", windows.window_sources, (len(windows.write_slots), size), jnp.int32)
    if backend == "xla":
        return xla.prefill(x, weight, bias, pool, windows, parts)
    return pallas_convolution.prefill(x, weight, bias, pool, windows, parts, interpret=backend == "interpret")


@partial(jax.jit, static_argnames=("parts", "backend"))
def decode(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    pool: jax.Array,
    slots: jax.Array,
    *,
    parts: Parts,
    backend: Backend,
) -> tuple[list[jax.Array], jax.Array]:
    """As `prefill`, for R independent rows that each move the window in their own slot on by one token.

    `slots` is int32 [R], distinct and in range, which is not checked. Padding has slot -1 and an unspecified result.
    """
    _check(x, weight, bias, pool, parts, backend)
    check_array("slots", slots, x.shape[:1], jnp.int32)
    if backend == "xla":
        return xla.decode(x, weight, bias, pool, slots, parts)
    return pallas_convolution.decode(x, weight, bias, pool, slots, parts, interpret=backend == "interpret")


def _check(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, pool: jax.Array, parts: Parts, backend: Backend
) -> None:
    check_backend(backend)
    channels = sum(parts.widths)
    check_array("x", x, (None, channels), *ACTIVATION_DTYPES)
    check_array("pool", pool, (None, None, channels), x.dtype)
    check_array("weight", weight, (channels, pool.shape[1] + 1), jnp.float32)
    if bias is not None:
        check_array("bias", bias, (channels,), jnp.float32)
    if any(width < 1 or width % 16 for width in parts.widths):
        raise ValueError(f"The parts have widths {parts.widths}, expected multiples of 16.")
    if parts.lengths:
        check_head_size("normed head size", parts.head_size)
        in_heads = parts.widths[: max(len(parts.lengths), len(parts.widths) - 1)]
        if len(in_heads) < len(parts.lengths) or any(width % parts.head_size for width in in_heads):
            raise ValueError(f"In {parts}, each part must hold whole heads, except a last one that is not normed.")
