"""FP8 pages compile for real GPUs: in registers, in place, and with offsets that reach the whole pool."""

import pytest

from benchmarks.compiled.absent_gpu import Kernel
from tests.gpu_compile.fp8_page_jobs import compile_operations, compile_steps
from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess
from tests.grid import grid

pytestmark = pytest.mark.gpu_compile

GIB = 2**30
ADDRESSES = {1: ["i8", "i32"], 3: ["i16", "i32"], 5: ["i8", "i64"]}
"""By the GiB in a pool: what a pointer points to, and its offset's type. An int32 counts up to 2^31 of them."""
MAX_TEMPORARY_BYTES = GIB // 4
"""Far less than a copy of a pool."""


@pytest.mark.parametrize(
    ("gpu", "dtype", "heads", "gib"),
    grid(
        quick=[("a100", "bfloat16", (16, 4, 256), 3)],
        full=[
            *((gpu, "bfloat16", (16, 4, 256), gib) for gpu in TARGETS for gib in ADDRESSES),
            ("h100", "bfloat16", (16, 2, 256), 3),
            ("h100", "bfloat16", (32, 8, 128), 1),
            ("l40s", "float32", (8, 2, 256), 1),
        ],
    ),
)
def test_the_kernels_stay_in_registers_and_address_the_whole_pool(gpu, dtype, heads, gib):
    for operation, report in run_in_subprocess(compile_operations, gpu, dtype, *heads, gib * GIB).items():
        assert max(report["spills"].values()) <= MAX_SPILL_BYTES[gpu], operation
        assert report["addresses"] == [ADDRESSES[gib]], operation
        assert report["aliased"] == (2 if operation == "inputs" else 0)
        assert report["temporary"] < MAX_TEMPORARY_BYTES, operation


STEPS = (("decode", 32), ("prefill", 256), ("write_pages", 256), ("read_pages", 256))


@pytest.mark.parametrize(
    ("gpu", "model", "devices", "method", "gib", "programs"),
    grid(
        quick=[("h100", "0.8B", 1, None, 3, STEPS[:1])],
        full=[
            ("h100", "0.8B", 2, "mtp", 3, (*STEPS[:2], ("draft", 32))),
            ("l40s", "0.8B", 1, None, 1, STEPS[:2]),
            ("h100", "ibm-granite/granite-4.0-h-350m", 1, None, 3, STEPS),  # XLA writes its pages
        ],
    ),
)
def test_no_step_copies_or_widens_a_pool(gpu, model, devices, method, gib, programs):
    reports = run_in_subprocess(compile_steps, gpu, model, devices, method, gib * GIB, programs)
    for program, report in zip(programs, reports, strict=True):
        assert report["aliased"] >= report["donated"], program
        assert report["copies"] == [] and report["added"] < MAX_TEMPORARY_BYTES, program
        assert all(Kernel(*kernel).spill_bytes <= MAX_SPILL_BYTES[gpu] for kernel in report["kernels"]), program
    assert any(name.startswith("paged_attention_decode") for name, *_ in reports[0]["kernels"])
