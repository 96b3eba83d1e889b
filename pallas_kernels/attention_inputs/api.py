"""The contract of attention's inputs: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.attention_inputs import pallas_inputs, xla
from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend, check_head_size


@partial(jax.jit, static_argnames=("eps", "norm_offset", "rotary_gain", "backend"))
def prepare(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    pages: jax.Array,
    *,
    norm_weights: tuple[jax.Array, jax.Array] | None = None,
    eps: float = 1e-6,
    norm_offset: float = 1.0,
    angles: jax.Array | None = None,
    rotary_gain: float = 1.0,
    backend: Backend,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Norm and then rotate each head of q and k, and write k and v to their pages.

    Args:
        q: [T, H, D or more], bfloat16 or float32. A head's features past D, such as an output gate, are not read.
        k, v: [T, Hkv, D], of the same dtype.
        keys, values: [pages, Hkv, D], of the same dtype, or uint8 for FP8 (`e4m3.narrow`); updated in place when the
            caller's jit donates them.
        pages: int32 [T], -1 for none. The others are distinct and in range, which is not checked.
        norm_weights: for q and for k, [D] float32: an RMS norm with `eps` that scales by `norm_offset` + weight.
            None for no norm.
        angles: [T, n] float32, with 2n <= D: feature i turns with feature n + i. None for no rotation.
        rotary_gain: multiplies the 2n features that turn.

    Returns:
        The queries [T, H, D] in q's dtype, the keys and the values.
    """
    check_backend(backend)
    check_array("k", k, (None, None, None), *ACTIVATION_DTYPES)
    tokens, _, size = k.shape
    check_head_size("attention head size", size)
    check_array("q", q, (tokens, None, None), k.dtype)
    if q.shape[2] < size:
        raise ValueError(f"q has {q.shape[2]} features in a head, fewer than the {size} of k.")
    check_array("v", v, k.shape, k.dtype)
    check_array("keys", keys, (None, *k.shape[1:]), k.dtype, jnp.uint8)
    check_array("values", values, keys.shape, keys.dtype)
    check_array("pages", pages, (tokens,), jnp.int32)
    for weight in norm_weights or ():
        check_array("a norm's weight", weight, (size,), jnp.float32)
    if angles is not None:
        check_array("angles", angles, (tokens, None), jnp.float32)
        if 2 * angles.shape[1] > size:
            raise ValueError(f"{angles.shape[1]} angles turn more than the {size} features of a head.")
    operands = q, k, v, keys, values, pages, norm_weights, eps, angles
    # With nothing to compute, XLA's two writes are one pass already, and the queries need no pass at all.
    if backend == "xla" or (norm_weights is None and angles is None):
        return xla.prepare(*operands, norm_offset, rotary_gain)
    return pallas_inputs.prepare(*operands, norm_offset, rotary_gain, interpret=backend == "interpret")
