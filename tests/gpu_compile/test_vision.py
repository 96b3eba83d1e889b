"""Vision attention compiles for real GPUs within their registers, and the tower's scores never reach memory."""

import pytest

from tests.gpu_compile import vision_jobs
from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess

pytestmark = pytest.mark.gpu_compile

# The released towers have heads of 64 and 72.
QUICK = [*((gpu, 72, "bfloat16") for gpu in TARGETS), ("l40s", 64, "float32")]
THOROUGH = [
    (gpu, size, dtype) for gpu in TARGETS for size in (24, 64, 72, 128, 256) for dtype in ("bfloat16", "float32")
]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(THOROUGH, marks=pytest.mark.slow)], ids=["quick", "thorough"])
def test_the_kernel_stays_in_registers(cases):
    for case, report in zip(cases, run_in_subprocess(vision_jobs.compile_cases, cases), strict=True):
        ((name, _, spill_bytes),) = report["kernels"]
        assert (name, report["temporary"]) == ("vision_attention", 0), case
        assert spill_bytes <= MAX_SPILL_BYTES[case[0]], case


@pytest.mark.slow
def test_a_block_holds_no_scores_and_has_no_loop_over_pairs_of_chunks():
    patches, width = 4 * 2048, 768
    report = run_in_subprocess(vision_jobs.compile_block, "h100", "0.8B", patches // 4, "pallas")
    assert report["kernels"] == ["vision_attention"]
    assert report["loops"] == 2  # over the chunks, before attention and after it
    assert report["largest array"] <= patches * width
    assert report["temporary"] <= report["workspace"]
