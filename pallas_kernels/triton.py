"""What the Pallas kernels share, and the only file that imports Pallas's Triton back end.

It does so only once a kernel is traced, so the XLA versions work with a JAX that lacks that back end.

Kernels take whole arrays and index them axis by axis. Pallas then computes addresses in 64 bits for an array of more
than 4 GiB, which an offset flattened by hand in int32 would defeat.
"""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import e4m3

# JAX warns while it lowers the caller's jit, after our functions have returned, so a scoped filter would miss it.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning, r"jax\.")

type Ref = Any

# The least size of a tensor-core product along any axis.
MIN_DOT_SIZE = 16
_FIRST_WITH_FP8 = 89  # compute capability
_OVERFLOWING_SIZES = range(2**31 + 1, 2**32 + 1)


def back_end() -> ModuleType:
    try:
        return importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise ImportError(
            f"The Pallas kernels need Pallas's Triton back end, which jax {jax.__version__} does not provide. "
            'Install jax 0.11.2 to 0.12.1, or call the kernels with backend="xla".'
        ) from error


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    grid: tuple[int, ...],
    outputs: Sequence[jax.ShapeDtypeStruct],
    warps: int,
    interpret: bool,
    stages: int = 1,
    aliases: Mapping[int, int] | None = None,
) -> Callable[..., Sequence[jax.Array]]:
    """The kernel as a function of arrays. `aliases` maps the index of an input to the output that reuses it."""
    return pl.pallas_call(
        kernel,
        out_shape=outputs,
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=back_end().CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=name,
    )


def dot(a: jax.Array, b: jax.Array, *, transpose_a: bool = False, transpose_b: bool = False) -> jax.Array:
    """A matrix product accumulated in float32. Float32 operands keep all their bits, where the default is TF32."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    contracted = ((0 if transpose_a else 1,), (1 if transpose_b else 0,))
    return lax.dot_general(a, b, (contracted, ((), ())), precision=precision, preferred_element_type=jnp.float32)


def split(x: jax.Array, dtype: jax.typing.DTypeLike) -> list[jax.Array]:
    """Arrays of `dtype` that add up to `x`. In bfloat16, its rounded value and the remainder keep 16 bits of it.

    Use it only inside a kernel. On a GPU, XLA drops a conversion to `dtype` and back, so the remainder would be zero.
    """
    if x.dtype == dtype:
        return [x]
    high = x.astype(dtype)
    return [high, (x - high.astype(x.dtype)).astype(dtype)]


def split_dot(a: Sequence[jax.Array], b: Sequence[jax.Array], *, transpose_a: bool = False) -> jax.Array:
    """`dot` of two results of `split`, at one more tensor-core product for each remainder."""
    (a_high, *a_low), (b_high, *b_low) = a, b
    pairs = [*((low, b_high) for low in a_low), *((a_high, low) for low in b_low), (a_high, b_high)]
    first, *rest = (dot(left, right, transpose_a=transpose_a) for left, right in pairs)
    return sum(rest, first)


def fine_dot(a: jax.Array, b: jax.Array, dtype: jax.typing.DTypeLike, *, transpose_a: bool = False) -> jax.Array:
    """`dot` from products in `dtype`, for sums whose terms may cancel."""
    return split_dot(split(a, dtype), split(b, dtype), transpose_a=transpose_a)


def full_dot(a: jax.Array, b: jax.Array, **transposes: bool) -> jax.Array:
    """`dot` with the precision of float32, but on tensor cores.

    Three bfloat16 parts hold all 24 bits of a float32, each at most 2^-8 of the one before. The products that are as
    small as float32's rounding are left out, and the rest are added from the smallest up.
    """

    def parts(x: jax.Array) -> list[jax.Array]:
        high = x.astype(jnp.bfloat16)
        return [x] if x.dtype == high.dtype else [high, *split(x - high.astype(x.dtype), jnp.bfloat16)]

    left, right = parts(a), parts(b)
    pairs = [(i, order - i) for order in (2, 1, 0) for i in range(len(left)) if 0 <= order - i < len(right)]
    first, *rest = (dot(left[i], right[j], **transposes) for i, j in pairs)
    return sum(rest, first)


def e4m3_to_float(codes: jax.Array, dtype: jax.typing.DTypeLike, *, keep_nan: bool = False) -> jax.Array:
    """The FP8 numbers whose bits are the uint8 `codes`, exactly. Without `keep_nan`, NaN may give 480 instead.

    A kernel takes FP8 as bytes, because Triton refuses the type itself on a card that has no instruction for it.
    """
    if back_end().is_gpu_device() and back_end().get_gpu_info().compute_capability >= _FIRST_WITH_FP8:
        return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(dtype)
    numbers = e4m3.in_float16(codes) * 256
    return (jnp.where(jnp.abs(numbers) > e4m3.LARGEST, jnp.nan, numbers) if keep_nan else numbers).astype(dtype)


def addressable(array: jax.Array) -> jax.Array:
    """`array` as a kernel must take it: itself, or its bytes in uint16 pairs, which `unpair` undoes after a load.

    Pallas's offsets are int32 up to 4 GiB, so they overflow for a one-byte array of more than 2 GiB. Pairs halve them,
    and XLA makes that view without a copy.
    """
    if array.dtype.itemsize > 1 or array.size not in _OVERFLOWING_SIZES:
        return array
    if array.shape[-1] % 2:
        raise ValueError(f"A one-byte array of 2 to 4 GiB needs an even last axis, and has shape {list(array.shape)}.")
    return lax.bitcast_convert_type(array.reshape(*array.shape[:-1], -1, 2), jnp.uint16)


def unpair(pairs: jax.Array) -> jax.Array:
    """uint16 [..., N] -> uint8 [..., 2 N]."""
    return interleave(pairs.astype(jnp.uint8), (pairs >> 8).astype(jnp.uint8))


def interleave(even: jax.Array, odd: jax.Array) -> jax.Array:
    """Two of [..., N] -> [..., 2 N]."""
    return jnp.stack([even, odd], axis=-1).reshape(*even.shape[:-1], -1)


def load(ref: Ref, index: tuple[Any, ...], mask: jax.Array) -> jax.Array:
    """`ref[index]`, with zeros where `mask` is false. Those addresses are not read, and may be out of range."""
    return back_end().load(ref.at[index], mask=mask, other=0)


def store(ref: Ref, index: tuple[Any, ...], value: jax.Array, mask: jax.Array) -> None:
    """`ref[index] = value` where `mask` is true."""
    back_end().store(ref.at[index], value.astype(ref.dtype), mask=mask)


def vectors(ref: Ref, first: jax.Array, second: jax.Array) -> tuple[jax.Array, ...]:
    """The index of `ref[first, second, :]` for scalars or [N] arrays, spelled without the slice.

    The interpreter cannot mix arrays and slices in a masked access.
    """
    first, second = (index[:, None] if index.ndim else index for index in (first, second))
    return first, second, jnp.arange(ref.shape[2])[None, :]


def barrier(*, interpret: bool) -> None:
    """Order memory accesses among the threads of one program. The interpreter has a single thread."""
    if not interpret:
        back_end().debug_barrier()


def ceil_div(a: jax.Array, b: jax.Array | int) -> jax.Array:
    """For a >= 0 and b > 0."""
    return lax.div(a + b - 1, b)


def for_each_item(count: jax.Array, body: Callable[[jax.Array], None], *, axis: int) -> None:
    """Share items 0..count among the programs along grid axis `axis`.

    A table is sized for the worst step and is mostly empty. A program for every entry would pay a launch for each.
    """
    first, stride = pl.program_id(axis), pl.num_programs(axis)
    turns = ceil_div(jnp.maximum(count - first, 0), stride)
    lax.fori_loop(0, turns, lambda turn, _: body(first + turn * stride), None)
