"""The vision tower, which turns one image's patches into embeddings for the decoder.

Its arrays have the length of a bucket, but each stage walks only the chunks that hold patches. So padding costs less
than a chunk, and no temporary grows with the square of the image. Weights keep transformers' names.
"""

from collections.abc import Callable
from dataclasses import dataclass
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
from pallas_kernels import Backend, vision_attention
from pallas_kernels.attention_inputs import rotate
from pallas_kernels.rows import write_rows

_NORM_EPS = 1e-6

type Operands = tuple[jax.Array, ...]
"""Queries, keys and values, each [heads, bucket, head size]."""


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
    backend: Backend = "xla"

    @property
    def length(self) -> jax.Array:
        return self.height * self.width

    def each_chunk[T](self, visit: Callable[[jax.Array, T], T], carry: T) -> T:
        """`visit` is given the chunk's first patch."""
        if self.bucket == self.chunk:
            return visit(jnp.int32(0), carry)
        count = (self.length + self.chunk - 1) // self.chunk
        return lax.fori_loop(0, count, lambda index, carry: visit(index * self.chunk, carry), carry)

    def read(self, array: jax.Array, start: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start, self.chunk)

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

    def empty_operands(self, walk: Walk) -> Operands:
        config = self.config
        return (jnp.zeros((config.heads, walk.bucket, config.width // config.heads), self.qkv.weight.dtype),) * 3

    def add_operands(self, operands: Operands, x: jax.Array, start: jax.Array, walk: Walk) -> Operands:
        q, k, v = self.qkv(x).reshape(walk.chunk, 3, self.config.heads, -1).transpose(1, 2, 0, 3)
        rates = frequencies(q.shape[-1] // 2, self.config.rotary_base)
        angles = jnp.concatenate([axis[:, None] * rates for axis in walk.coordinates(start)], axis=-1)
        return tuple(
            lax.dynamic_update_slice_in_dim(whole, chunk.astype(whole.dtype), start, 1)
            for whole, chunk in zip(operands, (rotate(q, angles), rotate(k, angles), v), strict=True)
        )

    def attend(self, operands: Operands, walk: Walk) -> jax.Array:
        """[bucket, width], before the projection. A row of padding may hold anything, and reaches no other."""
        out = vision_attention.attend(*operands, walk.length, xla_block=walk.chunk, backend=walk.backend)
        return out.reshape(walk.bucket, -1)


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
        def prepare(start: jax.Array, operands: Operands) -> Operands:
            return self.attn.add_operands(operands, self.norm1(walk.read(hidden, start)), start, walk)

        attended = self.attn.attend(walk.each_chunk(prepare, self.attn.empty_operands(walk)), walk)

        def update(start: jax.Array, hidden: jax.Array) -> jax.Array:
            x = walk.read(hidden, start) + self.attn.proj(walk.read(attended, start))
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
