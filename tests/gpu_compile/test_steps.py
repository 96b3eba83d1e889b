"""The whole prefill and decode steps, at released sizes and with the pools that each GPU would get."""

import pytest

from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess
from tests.gpu_compile.step_jobs import compile_steps, compile_tower

pytestmark = pytest.mark.gpu_compile

PREFILL_KERNELS = {"gated_delta_prepare", "gated_delta_walk", "paged_attention_prefill"}
CASES = [*((gpu, size, False) for gpu in TARGETS for size in ("0.8B", "9B")), ("h100", "9B", True)]


@pytest.mark.parametrize(("gpu", "size", "replay"), CASES)
def test_the_steps_compile_with_our_kernels_and_update_the_pools_in_place(gpu, size, replay):
    report = run_in_subprocess(compile_steps, gpu, size, replay)
    decode_kernels = {"gated_delta_replay" if replay else "gated_delta_decode", "paged_attention_decode"}
    for kind, expected in (("decode", decode_kernels), ("prefill", decode_kernels | PREFILL_KERNELS)):
        step = report[kind]
        for kernel in expected:
            assert any(name.startswith(kernel) for name, _, _ in step["kernels"]), kernel
        assert max(spill for _, _, spill in step["kernels"]) <= MAX_SPILL_BYTES[gpu], step["kernels"]
        assert step["aliased"] >= step["donated"]
        assert step["pool_copies"] == []
        assert step["temporary"] + report["sample"]["temporary"] <= report["workspace"]
    # Activations alone can outgrow a small card's pool in prefill. In decode only a copy could.
    assert report["decode"]["temporary"] < report["smallest_state_or_page_pool"]
    assert report["sample"]["aliased"] >= report["sample"]["donated"]
    for transfer in report["transfers"]:
        assert transfer["aliased"] >= transfer["donated"]
        assert transfer["pool_copies"] == []


def test_the_vision_tower_compiles_for_the_largest_image_within_its_workspace():
    report = run_in_subprocess(compile_tower, "h100", "9B")
    assert report["buckets"][-1] == 16_384
    for stage in report["stages"].values():
        assert stage["held"] <= report["workspace"]
        assert stage["aliased"] >= stage["donated"]
    merge = report["stages"]["merge_patches"]
    assert merge["temporary"] < merge["donated"] / 10, "a copy of the embedding pool"
