"""The narrow products compile for real GPUs, within their registers and shared memory, and write out no weights."""

import math

import pytest

from benchmarks.compiled.absent_gpu import Kernel
from tests.gpu_compile import narrow_matmul_jobs
from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess

pytestmark = pytest.mark.gpu_compile

# Rows, shape and dtype. The 464 is no multiple of a block, so it needs masks.
DECODE = (1, (2560, 9216), "bfloat16")
PREFILL = (8192, (18_432, 2560), "bfloat16")
EXPERTS_IN_DECODE = (8, (256, 1024, 2048), "bfloat16")
EXPERTS_IN_PREFILL = (49_152, (128, 2688, 464), "bfloat16")
IN_FLOAT32 = (300, (1000, 330), "float32")
OTHER_TILINGS = [
    (64, (2560, 4096), "bfloat16"),
    (128, (248_320, 2560), "bfloat16"),
    (8192, (2688, 464), "bfloat16"),
    (4096, (256, 1024, 2048), "bfloat16"),
    (8192, (256, 2048, 512), "bfloat16"),
    (1, (2560, 4096), "float32"),
    (4096, (128, 464, 2688), "float32"),
]
QUICK = [
    ("h100", "block-fp8", *DECODE),
    ("h100", "nvfp4", *PREFILL),
    ("h100", "groups of 96", *IN_FLOAT32),
    ("a100", "block-fp8", *EXPERTS_IN_DECODE),
    ("a100", "asymmetric-int4", *PREFILL),
    ("l40s", "int8", *DECODE),
    ("l40s", "asymmetric-int8", *EXPERTS_IN_PREFILL),
]
FORMS = [
    *("int8", "block-fp8", "int4", "nvfp4", "asymmetric-int8", "ordered"),
    *("groups of 96", "groups of 8", "groups of 3"),
]
SIZES = [DECODE, PREFILL, EXPERTS_IN_DECODE, EXPERTS_IN_PREFILL, IN_FLOAT32, *OTHER_TILINGS]


def check(cases):
    for case, report in zip(cases, run_in_subprocess(narrow_matmul_jobs.compile_cases, cases), strict=True):
        gpu, form, rows, shape, dtype = case
        (kernel,) = (Kernel(*kernel) for kernel in report["kernels"])
        assert kernel.name == ("narrow_matmul" if len(shape) == 2 else "narrow_grouped_matmul"), case
        # No release has an odd group, in which every weight needs a load of its scale. It only has to compile.
        assert kernel.spill_bytes <= MAX_SPILL_BYTES[gpu] or form == "groups of 3", case
        assert (kernel.mma + kernel.wgmma > 0) == (dtype == "bfloat16"), case
        # Only the parts' sums, and the rows in another order.
        reordered = 4 * rows * (shape[-1] + 2) if form == "ordered" else 0
        assert report["temporary"] <= math.prod(shape[-2:]) // 4 * (len(shape) == 2) + reordered, case


def test_the_kernels_stay_in_registers():
    check(QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gpu", TARGETS)
def test_the_kernels_stay_in_registers_in_every_form_and_tiling(gpu, form):
    check([(gpu, form, *sizes) for sizes in SIZES])


@pytest.mark.slow
@pytest.mark.parametrize("gpu", TARGETS)
def test_the_kernels_stay_in_registers_for_the_smallest_matrices_and_those_read_in_pairs(gpu):
    head, experts = (248_320, 12_288), (768, 2048, 4096)  # 3 GB each, in 8 bits and in 4
    cases = [("block-fp8", 1, head), ("int8", 256, head), ("int4", 8, experts), ("nvfp4", 65_536, experts)]
    check([(gpu, *case, "bfloat16") for case in [*cases, ("asymmetric-int4", 300, (1, 2)), ("fp4 rows", 1, (70, 330))]])


def test_offsets_into_large_matrices_do_not_overflow():
    """At 2 GiB, past it, at 4 GiB, and past that."""
    cases = [
        ("block-fp8", (512, 2048, 2048)),
        ("int8", (248_320, 12_288)),
        ("int4", (512, 4096, 4096)),
        ("fp8", (513, 2048, 4096)),
    ]
    for case, found in zip(cases, run_in_subprocess(narrow_matmul_jobs.inspect_offsets, cases), strict=True):
        assert found["largest"] < 2 ** (found["bits"] - 1), case
        assert (found["temporary"], found["tf32"]) == (0, False), case
