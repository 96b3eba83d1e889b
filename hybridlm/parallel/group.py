"""The devices that share a model: puts arrays on them, and runs a function on each.

Inside such a function, a layer may call `rank`, `num_devices`, `total` and `joined`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hybridlm.parallel.split import Split

AXIS = "tensor"


class DeviceGroup:
    """Where a method takes a tree of arrays and `splits`, one split may stand for a whole subtree."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.size = len(devices)
        self._devices = devices
        self._mesh = jax.sharding.Mesh(devices, AXIS)

    def sharding(self, split: Split, memory_kind: str | None = None) -> jax.NamedSharding:
        return jax.NamedSharding(self._mesh, _spec(split), memory_kind=memory_kind)

    def describe(self, arrays: Any, splits: Any) -> Any:
        """The shapes, dtypes and shardings of the spread arrays."""

        def spread(array: Any, split: Split) -> jax.ShapeDtypeStruct:
            shape = split.spread_shape(array.shape, self.size)
            return jax.ShapeDtypeStruct(shape, array.dtype, sharding=self.sharding(split))

        return jax.tree.map(spread, arrays, jax.tree.broadcast(splits, arrays))

    def zeros(self, arrays: Any, splits: Any) -> Any:
        """One device's parts, for a function of `on_each`."""

        def part(array: Any, split: Split) -> jax.Array:
            return jnp.zeros(split.part_shape(array.shape, self.size), array.dtype)

        return jax.tree.map(part, arrays, jax.tree.broadcast(splits, arrays))

    def place(self, whole: np.ndarray | jax.Array, split: Split, dtype: DTypeLike) -> jax.Array:
        """Each part goes straight to its device, one after another."""
        parts = []
        for index, device in enumerate(self._devices):
            part = split.part(whole, index, self.size)
            # Always a copy: a CPU device may keep the memory that it is given, and that may be a mapped file.
            part = np.array(part, dtype, order="C") if isinstance(part, np.ndarray) else part.astype(dtype)
            parts.append(jax.device_put(part, device).block_until_ready())
        shape = split.spread_shape(whole.shape, self.size)
        return jax.make_array_from_single_device_arrays(shape, self.sharding(split), parts)

    def on_each(self, function: Callable[..., Any], splits: Any, result_splits: Any) -> Callable[..., Any]:
        """`function` sees one device's parts. It must give the same on all devices for a result that is replicated."""
        in_specs, out_specs = jax.tree.map(_spec, (splits, result_splits))
        return jax.shard_map(function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def rank() -> jax.Array:
    return jax.lax.axis_index(AXIS)


def num_devices() -> int:
    return jax.lax.axis_size(AXIS)


def total(x: jax.Array) -> jax.Array:
    return x if num_devices() == 1 else jax.lax.psum(x, AXIS)


def joined(x: jax.Array) -> jax.Array:
    """Every device's `x`, end to end along the last axis."""
    return x if num_devices() == 1 else jax.lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True)


def gather(spread: jax.Array, split: Split) -> np.ndarray:
    """The inverse of `DeviceGroup.place`."""
    devices = spread.sharding.num_devices
    # Through a passing copy, as JAX keeps the host's view of what it reads. A single CPU device needs no copy.
    if jax.default_backend() != "cpu" or devices > 1:
        spread = jax.device_put(spread, spread.sharding.with_memory_kind("pinned_host"))
    return split.whole(np.asarray(spread), devices)


def bytes_per_device(arrays: Any, splits: Any, devices: int) -> int:
    def size(array: Any, split: Split) -> int:
        return math.prod(split.part_shape(array.shape, devices)) * array.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(size, arrays, jax.tree.broadcast(splits, arrays))))


def _spec(split: Split) -> jax.P:
    return jax.P(*[None] * split.axis, AXIS) if split.sections else jax.P()
