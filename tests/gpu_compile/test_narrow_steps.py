"""No program of an engine writes out a wide weight, and the narrow Qwen3.5-35B-A3B fits the cards that it should."""

import pytest

from benchmarks.gpu.models import SPARSE
from tests.gpu_compile.harness import MAX_SPILL_BYTES, run_in_subprocess
from tests.gpu_compile.narrow_step_jobs import compile_programs, fit
from tests.grid import grid

pytestmark = pytest.mark.gpu_compile

MTP = {"speculative_config": {"method": "mtp"}}
ORDERED = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": False}
# A pass looks up embeddings and has experts. `draft` has those too, with the draft layer and the head.
PASSES = [("decode", 1), ("decode", 64), ("prefill", 8192)]
WITH_HEAD = [("draft", 1), ("verify", 5), ("sample", 1), ("sample", 64), ("score", 32), ("sample_runs", 5)]


@pytest.mark.parametrize(
    ("gpu", "shape", "weights", "options", "programs"),
    grid(
        [("h100", SPARSE, "int8", MTP, [("draft", 1)])],
        [
            ("h100", SPARSE, "fp8", MTP | {"kv_cache_dtype": "fp8"}, PASSES + WITH_HEAD),
            ("a100", SPARSE, "block-fp8", {"tensor_parallel_size": 2}, PASSES),
            ("l40s", "9B", "nvfp4", {}, PASSES),
            ("h100", "4B", "int8", {"tensor_parallel_size": 2}, [("decode", 1), ("sample", 1)]),
            ("h100", SPARSE, None, {"hf_overrides": {"quantization_config": ORDERED}}, PASSES),
        ],
    ),
    ids=str,
)
def test_only_our_kernels_read_a_whole_narrow_matrix(gpu, shape, weights, options, programs):
    for report in run_in_subprocess(compile_programs, gpu, shape, weights, options, programs):
        assert report["narrow_kernels"] > 0 and report["widened"] == [], report
        assert report["spill_bytes"] <= MAX_SPILL_BYTES[gpu], report
        assert report["added_bytes"] <= report["allowed_bytes"], report


@pytest.mark.parametrize(
    ("shape", "weights", "programs"),
    grid(
        [("0.8B", "int8", [("score", 32)])],
        [(SPARSE, "int4", PASSES), ("9B", "fp8", [("sample", 1), ("sample", 128)]), ("9B", "nvfp4", PASSES)],
    ),
    ids=str,
)
def test_the_xla_back_end_is_seen_to_widen_and_has_room_for_it(shape, weights, programs):
    for report in run_in_subprocess(compile_programs, "h100", shape, weights, {"kernel_backend": "xla"}, programs):
        assert report["narrow_kernels"] == 0 and report["widened"], report
        assert report["added_bytes"] <= report["allowed_bytes"], report


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "weights", "sequences"), [("h100", "block-fp8", 128), ("l40s", "nvfp4", 32)])
def test_the_whole_35b_fits_with_the_default_options(gpu, weights, sequences):
    report = run_in_subprocess(fit, gpu, SPARSE, weights, timeout=1800)
    assert report["sequences"] >= sequences and report["peak_bytes"] <= report["usable_bytes"]
    assert [(program["widened"], program["spill_bytes"]) for program in report["programs"]] == [([], 0)] * 3
