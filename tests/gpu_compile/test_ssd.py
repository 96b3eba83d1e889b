"""SSD's scan, decode and ReplaySSM decode compile for real GPUs, within their registers, and in place."""

import pytest

from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess
from tests.gpu_compile.kernel_jobs import compile_operations
from tests.gpu_compile.replay_jobs import compile_replay
from tests.gpu_compile.test_replay import assert_in_place
from tests.grid import grid
from tests.kernels.shapes import SSD_MODELS, Shape

pytestmark = pytest.mark.gpu_compile

KERNELS = {"ssd_prepare", "ssd_walk", "ssd_decode", "ssd_replay_decode"}
# A walk takes the most state columns, and registers, where the head size is a power of two, and otherwise 16.
WIDE, NARROW = SSD_MODELS["nemotron-h"], SSD_MODELS["nemotron-nano"]
QUICK = [("a100", WIDE, "bfloat16"), ("h100", NARROW, "bfloat16")]
FULL = [
    *((gpu, WIDE, "bfloat16") for gpu in TARGETS),
    ("h100", SSD_MODELS["granite-small"], "float32"),
]


def compile_both(gpu, shape, dtype):
    return *compile_operations(gpu, dtype, [shape]), *compile_replay(gpu, "pallas", ["decode"], [(shape, dtype, 8)])


@pytest.mark.parametrize(("gpu", "shape", "dtype"), grid(QUICK, FULL))
def test_model_shapes_stay_in_registers_and_in_place(gpu, shape, dtype):
    plain, replay = run_in_subprocess(compile_both, gpu, shape, dtype)
    spills = {name: spill_bytes for name, (_, spill_bytes) in (plain["kernels"] | replay["kernels"]).items()}
    assert set(spills) == KERNELS
    assert max(spills.values()) <= MAX_SPILL_BYTES[gpu], spills
    for operation, memory in plain["memory"].items():
        assert memory["aliased"] == memory["donated"], operation
        # C B^T for 2,048 tokens and 8 groups takes 4 MiB. For each of 128 heads it would take 64 MiB.
        assert memory["temporary"] < 5 * 2**20, operation
    assert_in_place(replay, max_temporary_mib=12)


def test_xla_updates_pool_and_ring_in_place():
    # At this shape XLA would transpose the pool for each of the three operations, if it were free to.
    cases = [(Shape(2, 2, 32, 16, 2, 2, 32, rule="ssd"), "float32", 8)]
    (report,) = run_in_subprocess(compile_replay, "h100", "xla", ["decode then scan", "plain decode"], cases)
    assert_in_place(report, max_temporary_mib=1)
