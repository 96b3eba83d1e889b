"""The short causal convolution in front of a recurrent layer, over packed tokens."""

import jax
import jax.numpy as jnp
from flax import nnx

from hybridlm.layers.batch import Windows, read_rows, write_rows
from hybridlm.layers.dense import Features, parameter


class CausalConvolution(nnx.Module):
    def __init__(self, channels: Features, width: int, *, bias: bool = False) -> None:
        self.weight = parameter(channels, 1, width)
        self.bias = parameter(channels) if bias else None

    def __call__(self, x: jax.Array, pool: jax.Array, windows: Windows) -> tuple[jax.Array, jax.Array]:
        """x: [T, C]; pool: [slots, width - 1, C]. Returns float32 [T, C] and the pool with the new windows."""
        loaded, pool = read_rows(pool, windows.read_slots)
        sources = jnp.concatenate([x, loaded.reshape(-1, x.shape[1])])
        *earlier_taps, own_tap = self.weight[...][:, 0].T
        out = x * own_tap
        for tap, indices in zip(earlier_taps, windows.token_sources.T, strict=True):
            out += sources.at[indices].get(mode="clip") * tap
        if self.bias is not None:
            out += self.bias[...]
        return out, write_rows(pool, windows.write_slots, sources.at[windows.window_sources].get(mode="clip"))
