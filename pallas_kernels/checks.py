"""Argument checks that every operation shares. They run on the host or at trace time, alike on all back ends."""

from collections.abc import Iterable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

Backend = Literal["xla", "pallas", "interpret"]
"""Plain JAX, the Pallas kernels on an NVIDIA GPU, or the same Pallas source in the interpreter."""

HEAD_SIZES = (32, 64, 128, 256)
ACTIVATION_DTYPES = (jnp.bfloat16, jnp.float32)
# A recurrence's program owns whole blocks of a state's columns, and the narrowest tensor-core product has this many.
MIN_COLUMNS = 16


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"Unknown backend {backend!r}: choose one of {get_args(Backend)}.")


def check_head_size(name: str, size: int) -> None:
    if size not in HEAD_SIZES:
        raise ValueError(f"The {name} is {size}, but the kernels support only {HEAD_SIZES}.")


def check_columns(name: str, size: int) -> None:
    if size % MIN_COLUMNS or not 0 < size <= max(HEAD_SIZES):
        supported = f"multiples of {MIN_COLUMNS} up to {max(HEAD_SIZES)}"
        raise ValueError(f"The {name} is {size}, but the kernels support only {supported}.")


def check_groups(name: str, heads: int, shared_name: str, shared_heads: int) -> None:
    if not 0 < shared_heads <= heads or heads % shared_heads:
        raise ValueError(f"{heads} {name} cannot be grouped evenly over {shared_heads} {shared_name}.")


def check_array(name: str, array: jax.Array, shape: tuple[int | None, ...], *dtypes: jax.typing.DTypeLike) -> None:
    """Require one of `dtypes`, and `shape`, in which None stands for any size of at least 1."""
    if array.ndim != len(shape) or not all(
        size > 0 and wanted in (None, size) for size, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(array.shape)}, expected [{expected}].")
    if array.dtype not in dtypes:
        expected = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
        raise ValueError(f"{name} has dtype {array.dtype}, expected {expected}.")


def check_spans(name: str, spans: Iterable[tuple[int, int]], num_tokens: int) -> None:
    """Require (start, length) spans to be non-empty, disjoint and inside the packed token axis."""
    previous_stop = 0
    for start, length in sorted(spans):
        if length < 1:
            raise ValueError(f"The {name} at token {start} has length {length}, expected at least 1.")
        if start < 0 or start + length > num_tokens:
            raise ValueError(f"The {name} over tokens {start}..{start + length} lies outside 0..{num_tokens}.")
        if start < previous_stop:
            raise ValueError(f"The {name} at token {start} overlaps another.")
        previous_stop = start + length
