"""A tree of small arrays as one array of int32. Between host and device, each array costs far more than its bytes."""

import math
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Wire[T]:
    """For trees with the shapes and dtypes of `example`: booleans, and numbers of four bytes.

    It takes NumPy's arrays on the host, and JAX's inside a program.
    """

    def __init__(self, example: T) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        assert all(leaf.dtype == np.bool_ or leaf.dtype.itemsize == 4 for leaf in leaves)
        ends = list(accumulate(math.prod(leaf.shape) for leaf in leaves))
        self._parts = [
            (slice(start, end), leaf.shape, leaf.dtype)
            for leaf, start, end in zip(leaves, [0, *ends], ends, strict=False)
        ]
        self.words = jax.ShapeDtypeStruct((ends[-1],), np.int32)

    def pack(self, tree: T) -> Any:
        leaves = jax.tree.leaves(tree)
        words = [(leaf.astype(np.int32) if leaf.dtype == np.bool_ else leaf.view(np.int32)).ravel() for leaf in leaves]
        return (np if isinstance(leaves[0], np.ndarray) else jnp).concatenate(words)

    def unpack(self, words: Any) -> T:
        leaves = [
            (words[span] != 0 if dtype == np.bool_ else words[span].view(dtype)).reshape(shape)
            for span, shape, dtype in self._parts
        ]
        return jax.tree.unflatten(self._structure, leaves)
