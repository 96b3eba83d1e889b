"""The convolution in plain JAX."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from pallas_kernels.convolution.layout import NORM_EPS, Parts, Windows
from pallas_kernels.rows import read_rows, write_rows


def prefill(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, pool: jax.Array, windows: Windows, parts: Parts
) -> tuple[list[jax.Array], jax.Array]:
    loaded, pool = read_rows(pool, windows.read_slots)
    sources = jnp.concatenate([x, loaded.reshape(-1, x.shape[1])])
    earlier = (sources.at[indices].get(mode="clip") for indices in windows.token_sources.T)
    out = _convolve(x, earlier, weight, bias, parts)
    return out, write_rows(pool, windows.write_slots, sources.at[windows.window_sources].get(mode="clip"))


def decode(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, pool: jax.Array, slots: jax.Array, parts: Parts
) -> tuple[list[jax.Array], jax.Array]:
    loaded, pool = read_rows(pool, jnp.maximum(slots, 0))
    out = _convolve(x, jnp.unstack(loaded, axis=1), weight, bias, parts)
    return out, write_rows(pool, slots, jnp.concatenate([loaded[:, 1:], x[:, None]], axis=1))


def _convolve(
    x: jax.Array, earlier: Iterable[jax.Array], weight: jax.Array, bias: jax.Array | None, parts: Parts
) -> list[jax.Array]:
    *earlier_taps, own_tap = weight.T
    total = x * own_tap
    for tap, predecessors in zip(earlier_taps, earlier, strict=True):
        total += predecessors * tap
    if bias is not None:
        total += bias
    out = jnp.split(jax.nn.silu(total), parts.starts[1:], axis=1)
    for index, length in enumerate(parts.lengths):
        heads = out[index].reshape(len(x), -1, parts.head_size)
        unit = heads * jax.lax.rsqrt(jnp.sum(heads * heads, axis=-1, keepdims=True) + NORM_EPS)
        out[index] = (unit * length).reshape(len(x), -1)
    return [part.astype(x.dtype) for part in out]
