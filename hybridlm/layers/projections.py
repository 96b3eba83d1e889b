"""Several projections of one input."""

import jax

from hybridlm.layers.dense import Linear
from pallas_kernels import Backend


def project_each(x: jax.Array, *layers: Linear, backend: Backend) -> list[jax.Array]:
    """On a GPU, XLA joins the products of one input into one, over their weights laid end to end.

    A kernel takes whole arrays, so its part of that result would have to be copied out. The barriers give each product
    an input of its own, in the same memory.
    """
    x, results = x.astype(layers[0].weight[...].dtype), []
    for layer in layers:
        results.append(layer(x))
        if backend != "xla":
            x = jax.lax.optimization_barrier(x)
    return results
