"""Attention's inputs in plain JAX."""

import jax
import jax.numpy as jnp

from pallas_kernels import e4m3
from pallas_kernels.rows import write_rows


def prepare(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    norm_weights: tuple[jax.Array, jax.Array] | None,
    eps: float,
    angles: jax.Array | None,
    norm_offset: float = 1.0,
    rotary_gain: float = 1.0,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    q = q[:, :, : k.shape[2]]
    if norm_weights is not None:
        q, k = _norm(q, norm_offset + norm_weights[0], eps), _norm(k, norm_offset + norm_weights[1], eps)
    if angles is not None:
        q, k = rotate(q, angles[:, None], rotary_gain), rotate(k, angles[:, None], rotary_gain)
    return q.astype(v.dtype), _write(keys, pages, k), _write(values, pages, v)


def _write(pool: jax.Array, pages: jax.Array, x: jax.Array) -> jax.Array:
    return write_rows(pool, pages, e4m3.narrow(x) if pool.dtype == jnp.uint8 else x.astype(pool.dtype))


def _norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale


def rotate(x: jax.Array, angles: jax.Array, gain: float = 1.0) -> jax.Array:
    """With n angles, turn feature i with feature n + i, and multiply both by `gain`. The others stay as they are."""
    count = angles.shape[-1]
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, [count, 2 * count], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
