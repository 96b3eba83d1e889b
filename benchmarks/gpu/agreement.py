"""The check that comes before every timing of a kernel."""

from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp

# The kernel tests hold each back end to half of this against float64, so two of them may be this far apart.
_RMS_LIMITS = MappingProxyType({"bfloat16": 2**-7, "float32": 2**-17})


class Disagreement(Exception):
    """Two ways to compute one thing gave different results, so timing them would mean nothing."""


def require_close(what: str, actual: Any, expected: Any, dtype: str) -> None:
    """Compare two like trees of arrays that were computed from inputs of `dtype`. NaN never passes."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if ours.shape != theirs.shape:
            raise Disagreement(f"{what} disagree on a shape: {ours.shape} and {theirs.shape}.")
        error = float(_relative_rms(ours, theirs))
        if not error <= _RMS_LIMITS[dtype]:
            raise Disagreement(f"{what} differ by {error:.1e} (relative RMS), and {_RMS_LIMITS[dtype]:.1e} is allowed.")


@jax.jit
def _relative_rms(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(actual - expected).sum() / jnp.square(expected).sum())
