"""The contract of the gates: check the arguments and choose a back end."""

import math
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend
from pallas_kernels.gates import pallas_gates, xla


@partial(jax.jit, static_argnames="backend")
def gated_delta(
    x: jax.Array, a_weight: jax.Array, b_weight: jax.Array, a_log: jax.Array, dt_bias: jax.Array, *, backend: Backend
) -> tuple[jax.Array, jax.Array]:
    """log_gate = -exp(a_log) * softplus(x a_weight^T + dt_bias), and beta = sigmoid(x b_weight^T).

    Args:
        x: [T, I], bfloat16 or float32. NaN in a row reaches no other row.
        a_weight, b_weight: [heads, I], of the same dtype. The products are accumulated in float32, never TF32.
        a_log, dt_bias: [heads] float32.

    Returns:
        log_gate and beta, [T, heads] float32.
    """
    _check(x, {"a_weight": a_weight, "b_weight": b_weight}, a_log, dt_bias, backend)
    if backend == "xla":
        return xla.gated_delta(x, a_weight, b_weight, a_log, dt_bias)
    return pallas_gates.gates(x, (a_weight, b_weight), a_log, dt_bias, None, interpret=backend == "interpret")


@partial(jax.jit, static_argnames=("limits", "backend"))
def ssd(
    x: jax.Array,
    weight: jax.Array,
    a_log: jax.Array,
    dt_bias: jax.Array,
    *,
    limits: tuple[float, float] = (0.0, math.inf),
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    """log_gate = -exp(a_log) * dt, and dt = softplus(x weight^T + dt_bias) within `limits`. Arrays are as above."""
    _check(x, {"weight": weight}, a_log, dt_bias, backend)
    if backend == "xla":
        return xla.ssd(x, weight, a_log, dt_bias, limits)
    return pallas_gates.gates(x, (weight,), a_log, dt_bias, limits, interpret=backend == "interpret")


def _check(
    x: jax.Array, weights: Mapping[str, jax.Array], a_log: jax.Array, dt_bias: jax.Array, backend: Backend
) -> None:
    check_backend(backend)
    check_array("x", x, (None, None), *ACTIVATION_DTYPES)
    check_array("a_log", a_log, (None,), jnp.float32)
    check_array("dt_bias", dt_bias, a_log.shape, jnp.float32)
    for name, weight in weights.items():
        check_array(name, weight, (len(a_log), x.shape[1]), x.dtype)
