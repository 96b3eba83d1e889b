"""The rotation of rotary positions, in plain JAX."""

import jax
import jax.numpy as jnp


def rotate(x: jax.Array, angles: jax.Array, gain: float = 1.0) -> jax.Array:
    """With n angles, turn feature i with feature n + i, and multiply both by `gain`. The others stay as they are."""
    count = angles.shape[-1]
    cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
    first, second, rest = jnp.split(x, [count, 2 * count], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
