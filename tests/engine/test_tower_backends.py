"""The vision tower gives the same embeddings whichever back end attends, and whichever programs are ready."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from hybridlm.inputs.images.settings import read_settings
from hybridlm.layers.vision import VisionTower
from hybridlm.loading.vision import Vision
from hybridlm.models.families import qwen_vision
from hybridlm.runner.definition import ProgramId
from hybridlm.runner.tower_programs import TowerPrograms
from tests.engine.support import released_shapes
from tests.kernels.accuracy import assert_close
from tests.vision_model import IMAGE_PAD, PREPROCESSOR, VIDEO_PAD, tiny_vision_config

KERNEL = "pallas" if jax.default_backend() == "gpu" else "interpret"
NO_POOL = jax.ShapeDtypeStruct((1, 1), np.float32)


@pytest.fixture(scope="module")
def vision():
    tower = VisionTower(qwen_vision.tower_config(tiny_vision_config(), 64), "float32")
    ids = {"token_id": IMAGE_PAD, "video_token_id": VIDEO_PAD}
    return Vision(tower, read_settings(PREPROCESSOR, {}, tower.config.patch, **ids, max_per_prompt=1))


@pytest.mark.usefixtures("unoptimized")
def test_a_block_with_the_kernel_agrees_with_xla_and_ignores_its_padding(vision):
    grid, live, results = np.array([14, 22], np.int32), 14 * 22, {}
    for backend in ("xla", KERNEL):
        block = TowerPrograms(vision, 256, on_gpu=False, backend=backend).define(ProgramId("tower_block", 256), NO_POOL)
        rng = np.random.default_rng(0)
        hidden, *weights = (rng.normal(0, 0.4, x.shape).astype(x.dtype) for x in jax.tree.leaves(block.arguments[:2]))
        hidden[live:] = np.nan
        traced = jax.jit(block.function).trace(hidden, weights, grid)
        assert ("vision_attention" in str(traced.jaxpr)) == (backend != "xla")
        results[backend] = np.asarray(traced.lower().compile()(hidden, weights, grid))[:live]
    assert_close(results[KERNEL], results["xla"], "float32")


def test_the_workspace_holds_scores_only_for_xla():
    _, vision = released_shapes("9B", "bfloat16")
    xla, pallas = (TowerPrograms(vision, 2048, on_gpu=True, backend=backend) for backend in ("xla", "pallas"))
    assert xla.workspace_bytes - pallas.workspace_bytes >= 4 * vision.tower.config.heads * 2048**2


@pytest.mark.usefixtures("unoptimized")
def test_an_image_takes_the_smallest_bucket_that_is_ready_and_the_host_can_convert_its_pixels(vision):
    tower, rng = TowerPrograms(vision, 256, on_gpu=False), np.random.default_rng(0)
    image = SimpleNamespace(
        num_tokens=6, rows=2, columns=3, patches=rng.integers(256, size=(24, 3, 256), dtype=np.uint8)
    )

    def encode(ready):
        """The programs that ran, and what the first one makes of the image's patches."""
        calls = {}

        def compiled(program):
            return lambda *arguments: calls.setdefault(program, arguments)

        tower.encode(compiled, None, [(image, np.arange(6))], ready.__contains__)
        embed, (patches, levels, shapes, grid) = next(iter(calls.items()))
        weights = [np.random.default_rng(1).normal(0, 1, x.shape).astype(x.dtype) for x in shapes]
        return list(calls), np.asarray(jax.jit(tower.define(embed, NO_POOL).function)(patches, levels, weights, grid))[
            :24
        ]

    programs, from_pixels = encode(tower.programs)
    assert programs == [ProgramId(stage, 64) for stage in ("embed_pixels", "tower_block", "merge_patches")]
    programs, from_patches = encode([*tower.covering, ProgramId("embed_pixels", 64), ProgramId("tower_block", 64)])
    assert programs == tower.covering and len(programs) == 3
    assert_close(from_patches, from_pixels, "float32")
