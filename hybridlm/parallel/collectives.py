"""What a layer may ask of the other devices, inside a program of a `DeviceGroup`."""

import jax
from jax import lax

AXIS = "tensor"


def rank() -> jax.Array:
    return lax.axis_index(AXIS)


def num_devices() -> int:
    return lax.axis_size(AXIS)


def total(x: jax.Array) -> jax.Array:
    return x if num_devices() == 1 else lax.psum(x, AXIS)


def joined(x: jax.Array) -> jax.Array:
    """Every device's `x`, end to end along the last axis."""
    return x if num_devices() == 1 else lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True)
