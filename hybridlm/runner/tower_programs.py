"""The vision tower's programs: a few stages for each of a few buckets."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybridlm.inputs.images.settings import CHANNELS
from hybridlm.layers.vision import Walk
from hybridlm.loading.vision import Vision
from hybridlm.runner.definition import Definition, FlatModule, ProgramId, TowerStage
from hybridlm.runner.packing import padded
from hybridlm.scheduler.plan import NO_EMBEDDING, Encode
from pallas_kernels import Backend

STAGES: tuple[TowerStage, ...] = ("embed_pixels", "embed_patches", "tower_block", "merge_patches")
_SMALLEST_BUCKET = 64
_MAX_CHUNKS = 8


class TowerPrograms:
    """Needs only the shapes of the tower's weights. Buckets and chunks count tokens."""

    def __init__(self, vision: Vision, max_model_len: int, *, on_gpu: bool, backend: Backend | None = None) -> None:
        """`backend` is by default the one that `kernel_backend="auto"` selects."""
        tower = vision.tower
        self._backend: Backend = backend or ("pallas" if on_gpu else "xla")
        self._config, self._dtype, self._levels = tower.config, tower.dtype, vision.settings.levels
        self._embed, self._merger = FlatModule(tower.patch_embed), FlatModule(tower.merger)
        self._blocks = [FlatModule(block) for block in tower.blocks]
        self._chunk = 512 if on_gpu else _SMALLEST_BUCKET
        self.buckets = _buckets(min(vision.settings.max_tokens, max_model_len), self._chunk)

    @property
    def programs(self) -> list[ProgramId]:
        return [ProgramId(stage, size) for size in self.buckets for stage in STAGES]

    @property
    def covering(self) -> list[ProgramId]:
        """The fewest programs that can encode every image."""
        return _needed(self.buckets[-1])

    @property
    def workspace_bytes(self) -> int:
        """A bound on the largest image's patches, residual stream and attention arrays, and on one chunk's work."""
        config, per_token = self._config, self._config.patch.per_token
        patches, chunk = self.buckets[-1] * per_token, self._chunk_of(self.buckets[-1]) * per_token
        per_patch = 4 * config.patch.values + config.width * (4 + 4 * self._dtype.itemsize)
        scores = 2 * config.heads * chunk if self._backend == "xla" else 0
        per_chunk_patch = scores + 2 * config.mlp_width + 8 * config.width + 2 * config.patch.values
        return patches * per_patch + 4 * chunk * per_chunk_patch

    def _chunk_of(self, bucket: int) -> int:
        """On a GPU the host waits once for each chunk, so they are few, unless XLA must hold two chunks' scores."""
        chunk = min(bucket, self._chunk)
        return max(chunk, bucket // _MAX_CHUNKS) if self._backend == "pallas" else chunk

    def define(self, program: ProgramId, pool: jax.ShapeDtypeStruct) -> Definition:
        patch = self._config.patch
        bucket = program.size * patch.per_token
        chunk = self._chunk_of(program.size) * patch.per_token
        grid, hidden = np.zeros(2, np.int32), jax.ShapeDtypeStruct((bucket, self._config.width), jnp.float32)

        def call(stage: FlatModule[Any], *arguments: Any, donated: tuple[int, ...] = (0,)) -> Definition:
            def function(*given: Any) -> jax.Array:
                *operands, weights, grid = given
                walk = Walk(grid[0], grid[1], patch.merge, chunk, bucket, self._backend)
                return stage.rebuild(weights)(*operands, walk)

            return Definition(function, (*arguments, stage.weights, grid), donated)

        match program.kind:
            case "tower_block":
                return call(self._blocks[0], hidden)
            case "merge_patches":
                return call(self._merger, pool, padded([], program.size, 0), hidden)
            case "embed_pixels":
                patches = jax.ShapeDtypeStruct((bucket, CHANNELS, patch.side**2), jnp.uint8)
            case _:
                patches = jax.ShapeDtypeStruct((bucket, patch.values), jnp.float32)
        return call(self._embed, patches, self._levels, donated=())

    def encode(
        self,
        compiled: Callable[[ProgramId], Any],
        pool: jax.Array,
        encodes: list[Encode],
        is_ready: Callable[[ProgramId], bool] = lambda _: True,
    ) -> jax.Array:
        """Start the work, and return the pool that will hold it. It uses only programs that are ready, or `covering`.

        Each image has a pass of its own, so its embedding does not depend on what else the step holds.
        """
        staged = 0
        for image, rows in encodes:
            ready = (size for size in self.buckets if size >= image.num_tokens and all(map(is_ready, _needed(size))))
            size = next(ready, self.buckets[-1])
            if staged + size > self.buckets[-1]:  # the workspace has room for no more patches than that
                staged, pool = 0, jax.block_until_ready(pool)
            staged += size
            patch = self._config.patch
            grid = np.array([image.rows, image.columns], np.int32) * patch.merge
            given = image.patches
            if given.dtype == np.uint8 and not is_ready(ProgramId("embed_pixels", size)):
                given = np.tile(self._levels[np.arange(CHANNELS)[:, None], given], patch.frames).reshape(len(given), -1)
            patches = np.zeros((size * patch.per_token, *given.shape[1:]), given.dtype)
            patches[: len(given)] = given
            embed = ProgramId("embed_pixels" if patches.dtype == np.uint8 else "embed_patches", size)
            hidden = compiled(embed)(patches, self._levels, self._embed.weights, grid)
            for block in self._blocks:
                hidden = compiled(ProgramId("tower_block", size))(hidden, block.weights, grid)
            merge = compiled(ProgramId("merge_patches", size))
            pool = merge(pool, padded(rows, size, NO_EMBEDDING), hidden, self._merger.weights, grid)
        return pool


def _needed(bucket: int) -> list[ProgramId]:
    """The host can turn pixels into patches, at some cost."""
    return [ProgramId(stage, bucket) for stage in STAGES if stage != "embed_pixels"]


def _buckets(largest: int, chunk: int) -> list[int]:
    """Up to one chunk, padding is computed, so they double. Past that it is skipped, and they can grow faster."""
    sizes = [_SMALLEST_BUCKET]
    while sizes[-1] < largest:
        sizes.append(2 * sizes[-1] if sizes[-1] < chunk else min(4 * sizes[-1], -(-largest // chunk) * chunk))
    return sizes
