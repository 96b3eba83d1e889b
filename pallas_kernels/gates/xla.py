"""The gates in plain JAX."""

import jax
import jax.numpy as jnp


def gated_delta(
    x: jax.Array, a_weight: jax.Array, b_weight: jax.Array, a_log: jax.Array, dt_bias: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return -jnp.exp(a_log) * jax.nn.softplus(_project(x, a_weight) + dt_bias), jax.nn.sigmoid(_project(x, b_weight))


def ssd(
    x: jax.Array, weight: jax.Array, a_log: jax.Array, dt_bias: jax.Array, limits: tuple[float, float]
) -> tuple[jax.Array, jax.Array]:
    dt = jnp.clip(jax.nn.softplus(_project(x, weight) + dt_bias), *limits)
    return -jnp.exp(a_log) * dt, dt


def _project(x: jax.Array, weight: jax.Array) -> jax.Array:
    precision = jax.lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=jnp.float32)
