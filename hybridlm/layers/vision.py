"""The vision tower, which turns one image's patches into embeddings for the decoder.

Its arrays have the length of a bucket, but each stage walks only the chunks that hold patches. So padding costs less
than a chunk, and no temporary grows with the square of the image. Weights keep transformers' names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from hybridlm.inputs.images.settings import CHANNELS, PatchShape
from hybridlm.layers.dense import Affine, LayerNorm
from hybridlm.layers.rotary import frequencies
from hybridlm.layers.weight import matrix, parameter
from pallas_kernels.attention_inputs import rotate
from pallas_kernels.rows import write_rows

_NORM_EPS = 1e-6


@dataclass(frozen=True)
class TowerConfig:
    depth: int
    width: int
    mlp_width: int
    heads: int
    out_size: int
    patch: PatchShape
    position_side: int
    """The learned positions form a square of this side, which is stretched over each image."""
    rotary_base: float


class Walk(NamedTuple):
    """How the stages go through one image, in patches."""

    height: jax.Array
    width: jax.Array
    merge: int
    chunk: int
    bucket: int

    def each_chunk[T](self, visit: Callable[[jax.Array, T], T], carry: T) -> T:
        """`visit` is given the chunk's first patch."""
        if self.bucket == self.chunk:
            return visit(jnp.int32(0), carry)
        count = (self.height * self.width + self.chunk - 1) // self.chunk
        return lax.fori_loop(0, count, lambda index, carry: visit(index * self.chunk, carry), carry)

    def read(self, array: jax.Array, start: jax.Array, axis: int = 0) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start, self.chunk, axis)

    def is_live(self, start: jax.Array) -> jax.Array:
        return start + np.arange(self.chunk) < self.height * self.width

    def coordinates(self, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The row and the column of each patch of a chunk."""
        token, corner = jnp.divmod(start + np.arange(self.chunk), self.merge**2)
        row, column = jnp.divmod(token, self.width // self.merge)
        return row * self.merge + corner // self.merge, column * self.merge + corner % self.merge


class PatchEmbedding(nnx.Module):
    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        patch = config.patch
        self.config = config
        self.weight = matrix(config.width, CHANNELS, patch.frames, patch.side, patch.side, dtype=dtype, input_axes=4)
        self.bias = parameter(config.width)
        self.positions = parameter(config.position_side**2, config.width)

    def __call__(self, patches: jax.Array, levels: jax.Array, walk: Walk) -> jax.Array:
        """`patches` are in either form of `PreparedImage`. Returns the residual stream, float32 [bucket, width]."""

        def embed(start: jax.Array, hidden: jax.Array) -> jax.Array:
            values = walk.read(patches, start)
            if values.dtype == jnp.uint8:
                frame = levels[np.arange(CHANNELS)[:, None], values.astype(jnp.int32)]
                values = jnp.tile(frame, self.config.patch.frames).reshape(walk.chunk, -1)
            embedded = self.weight.matmul(values, jnp.float32) + self.bias[...] + self._positions(start, walk)
            return lax.dynamic_update_slice_in_dim(hidden, embedded, start, 0)

        return walk.each_chunk(embed, jnp.zeros((walk.bucket, self.config.width), jnp.float32))

    def _positions(self, start: jax.Array, walk: Walk) -> jax.Array:
        """Bilinear, with the image's corners on the square's."""
        side = self.config.position_side
        square = self.positions[...].reshape(side, side, -1)

        def neighbours(index: jax.Array, size: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            place = index * (side - 1) / jnp.maximum(size - 1, 1)
            below = place.astype(jnp.int32)
            return [(below, below + 1 - place), (below + 1, place - below)]

        rows, columns = map(neighbours, walk.coordinates(start), (walk.height, walk.width))
        corners = [square.at[y, x].get(mode="clip") * (a * b)[:, None] for y, a in rows for x, b in columns]
        return sum(corners[1:], corners[0])


class PatchAttention(nnx.Module):
    """Every patch sees every other."""

    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.qkv = Affine(config.width, 3 * config.width, dtype)
        self.proj = Affine(config.width, config.width, dtype)

    def empty_operands(self, walk: Walk) -> jax.Array:
        """Queries, keys and values: [3, heads, bucket, head size]."""
        config = self.config
        return jnp.zeros((3, config.heads, walk.bucket, config.width // config.heads), self.qkv.weight.dtype)

    def add_operands(self, operands: jax.Array, x: jax.Array, start: jax.Array, walk: Walk) -> jax.Array:
        q, k, v = self.qkv(x).reshape(walk.chunk, 3, self.config.heads, -1).transpose(1, 2, 0, 3)
        rates = frequencies(q.shape[-1] // 2, self.config.rotary_base)
        angles = jnp.concatenate([axis[:, None] * rates for axis in walk.coordinates(start)], axis=-1)
        chunk = jnp.stack([rotate(q, angles), rotate(k, angles), v]).astype(operands.dtype)
        return lax.dynamic_update_slice_in_dim(operands, chunk, start, 2)

    def __call__(self, operands: jax.Array, start: jax.Array, walk: Walk) -> jax.Array:
        """For one chunk of queries, by a running softmax over the chunks of keys."""
        precision = lax.Precision.HIGHEST if operands.dtype == jnp.float32 else None
        einsum = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
        q = walk.read(operands, start, 2)[0]

        def attend(key_start: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, weighted = carry
            _, k, v = walk.read(operands, key_start, 2)
            scores = jnp.where(walk.is_live(key_start), einsum("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=2, keepdims=True))
            weights, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            weighted = rescale * weighted + einsum("hqk,hkd->hqd", weights.astype(v.dtype), v)
            return new_peak, rescale * total + weights.sum(axis=2, keepdims=True), weighted

        zeros = jnp.zeros((*q.shape[:2], 1), jnp.float32)
        initial: tuple[jax.Array, ...] = zeros - jnp.inf, zeros, jnp.zeros(q.shape, jnp.float32)
        _, total, weighted = walk.each_chunk(attend, initial)
        return self.proj((weighted / total).swapaxes(0, 1).reshape(walk.chunk, -1))


class PatchMLP(nnx.Module):
    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        self.linear_fc1 = Affine(config.width, config.mlp_width, dtype)
        self.linear_fc2 = Affine(config.mlp_width, config.width, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=True))


class TowerBlock(nnx.Module):
    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        self.norm1 = LayerNorm(config.width, _NORM_EPS)
        self.attn = PatchAttention(config, dtype)
        self.norm2 = LayerNorm(config.width, _NORM_EPS)
        self.mlp = PatchMLP(config, dtype)

    def __call__(self, hidden: jax.Array, walk: Walk) -> jax.Array:
        def prepare(start: jax.Array, operands: jax.Array) -> jax.Array:
            return self.attn.add_operands(operands, self.norm1(walk.read(hidden, start)), start, walk)

        operands = walk.each_chunk(prepare, self.attn.empty_operands(walk))

        def update(start: jax.Array, hidden: jax.Array) -> jax.Array:
            x = walk.read(hidden, start) + self.attn(operands, start, walk)
            return lax.dynamic_update_slice_in_dim(hidden, x + self.mlp(self.norm2(x)), start, 0)

        return walk.each_chunk(update, hidden)


class PatchMerger(nnx.Module):
    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        merged = config.width * config.patch.per_token
        self.norm = LayerNorm(config.width, _NORM_EPS)
        self.linear_fc1 = Affine(merged, merged, dtype)
        self.linear_fc2 = Affine(merged, config.out_size, dtype)

    def __call__(self, pool: jax.Array, rows: jax.Array, hidden: jax.Array, walk: Walk) -> jax.Array:
        """Write each token's embedding to its entry of `rows` in `pool`. Padding has the row -1."""
        per_token = walk.merge**2
        tokens = walk.chunk // per_token

        def merge(start: jax.Array, pool: jax.Array) -> jax.Array:
            x = self.norm(walk.read(hidden, start)).reshape(tokens, -1)
            embeddings = self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=False)).astype(pool.dtype)
            return write_rows(pool, lax.dynamic_slice_in_dim(rows, start // per_token, tokens), embeddings)

        return walk.each_chunk(merge, pool)


class VisionTower(nnx.Module):
    """The runner calls the stages in turn. One compiled program then serves all the blocks."""

    def __init__(self, config: TowerConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.patch_embed = PatchEmbedding(config, dtype)
        self.blocks = nnx.List([TowerBlock(config, dtype) for _ in range(config.depth)])
        self.merger = PatchMerger(config, dtype)
