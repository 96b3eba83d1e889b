"""The start-up check compiles for real GPUs at released sizes, as one program with every kernel in it."""

import pytest

from tests.gpu_compile.harness import run_in_subprocess
from tests.gpu_compile.self_check_jobs import compile_check

pytestmark = [pytest.mark.gpu_compile, pytest.mark.slow]


@pytest.mark.parametrize(
    ("gpu", "model", "dtype", "devices", "ring_length", "number"),
    [
        ("h100", "Qwen/Qwen3.5-4B", "bfloat16", 1, 0, None),
        ("l40s", "Qwen/Qwen3.5-35B-A3B", "bfloat16", 4, 16, None),
        ("a100", "ibm-granite/granite-4.0-h-tiny", "float32", 1, 16, None),
        ("a100", "Qwen/Qwen3.5-35B-A3B", "bfloat16", 2, 0, "fp8"),
    ],
)
def test_the_check_compiles_and_needs_little_memory(gpu, model, dtype, devices, ring_length, number):
    report = run_in_subprocess(compile_check, gpu, model, dtype, devices, ring_length, number)
    assert report["missing"] == []
    assert report["bytes"] < 2**30
