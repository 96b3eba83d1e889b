"""The contract of the grouped product: check the arguments and choose a back end."""

from functools import partial

import jax
import jax.numpy as jnp

from pallas_kernels.checks import ACTIVATION_DTYPES, Backend, check_array, check_backend
from pallas_kernels.grouped_matmul import pallas_matmul, xla


@partial(jax.jit, static_argnames="backend")
def matmul(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, *, backend: Backend) -> jax.Array:
    """out[r] = weights[group of r] @ x[r], at a cost that follows the groups that have rows.

    Args:
        x: [R, I], bfloat16 or float32, sorted by group. Rows past the last group are padding. NaN in a row, live or
            not, reaches no other row.
        weights: [G, O, I], of the same dtype. Those of an empty group may hold NaN.
        group_sizes: int32 [G]. None may be negative and their sum may not exceed R, which is not checked.

    Returns:
        [R, O] in x's dtype, accumulated in float32, unspecified in the padding rows.
    """
    check_backend(backend)
    check_array("x", x, (None, None), *ACTIVATION_DTYPES)
    check_array("weights", weights, (None, None, x.shape[1]), x.dtype)
    check_array("group_sizes", group_sizes, weights.shape[:1], jnp.int32)
    if backend == "xla":
        return xla.matmul(x, weights, group_sizes)
    return pallas_matmul.matmul(x, weights, group_sizes, interpret=backend == "interpret")
