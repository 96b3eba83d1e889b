"""The noise of a draw, for any tokens of the vocabulary without the others.

A token's noise is, bit for bit, its element of `jax.random.gumbel(jax.random.fold_in(key, position), [V])` with JAX's
default Threefry keys. Seeded draws rest on that.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Key = tuple[jax.Array, jax.Array]
"""Two uint32 words."""

# The constants of Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_BITS_OF_ONE = 0x3F800000


def fold_in(key: Key, number: jax.Array) -> Key:
    """Threefry of the counter (0, `number`). The arguments broadcast."""
    words = *key, key[0] ^ key[1] ^ _PARITY
    first, second = words[0], words[1] + number.astype(jnp.uint32)
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            first += second
            second = first ^ (second << distance | second >> (32 - distance))
        first, second = first + words[group % 3], second + (words[(group + 1) % 3] + group)
    return first, second


def gumbel(key: Key, tokens: jax.Array) -> jax.Array:
    first, second = fold_in(key, tokens)
    uniform = lax.bitcast_convert_type((first ^ second) >> 9 | _BITS_OF_ONE, jnp.float32) - 1
    return -jnp.log(-jnp.log(jnp.maximum(uniform, np.finfo(np.float32).tiny)))
