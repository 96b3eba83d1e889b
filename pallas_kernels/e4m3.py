"""FP8 numbers (E4M3) as uint8 codes, converted with integer operations.

An A100 has no such type, XLA's own conversion makes NaN of a number beyond the range, and on a CPU it is slow.
"""

import jax
import jax.numpy as jnp
from jax import lax

LARGEST = 448.0
NAN_CODE = 0x7F
_SMALLEST_NORMAL = 2.0**-6
_DROPPED_BITS = 20  # of float32's mantissa
_BIAS_DIFFERENCE = 127 - 7


def narrow(x: jax.Array) -> jax.Array:
    """The nearest code, and the even one in a tie. NaN stays NaN, and all else saturates. Also for use in a kernel."""
    x = x.astype(jnp.float32)
    size = jnp.minimum(jnp.abs(x), LARGEST)
    rounded = _bits(size) + (2 ** (_DROPPED_BITS - 1) - 1) + ((_bits(size) >> _DROPPED_BITS) & 1)
    normal = (rounded >> _DROPPED_BITS) - (_BIAS_DIFFERENCE << 3)
    # Beside 2^14, float32 counts in steps of 2^-9, as the subnormals do.
    subnormal = _bits(size + 2.0**14) & 0xF
    codes = jnp.where(size < _SMALLEST_NORMAL, subnormal, normal) | ((_bits(x) >> 24) & 0x80)
    return jnp.where(jnp.isnan(x), NAN_CODE, codes).astype(jnp.uint8)


def widen(codes: jax.Array) -> jax.Array:
    """To float32, exactly. A kernel has `triton.e4m3_to_float`."""
    x = in_float16(codes).astype(jnp.float32) * 256
    return jnp.where(jnp.abs(x) > LARGEST, jnp.nan, x)


def in_float16(codes: jax.Array) -> jax.Array:
    """2^-8 of each number, subnormals too, and of 480 for NaN. Also for use in a kernel."""
    # The bits are laid over a float16's sign, low exponent bits and mantissa.
    bits = (lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(bits, jnp.float16)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)
