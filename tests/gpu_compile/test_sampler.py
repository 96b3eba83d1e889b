"""On a GPU, the sampler and the scorer never make the host wait and never sort. Each has one form for all settings."""

import re

import pytest

from benchmarks.compiled.absent_gpu import Kernel
from tests.gpu_compile.harness import MAX_SPILL_BYTES, run_in_subprocess
from tests.gpu_compile.sampler_jobs import compile_sampler
from tests.grid import grid

pytestmark = pytest.mark.gpu_compile

STAGES = {"sample": {"summarize", "edit", "cutoff", "draw", "rank"}, "score": {"summarize", "rank"}}


@pytest.mark.parametrize(
    ("gpu", "model", "devices", "rows"),
    grid(
        quick=[("h100", "0.8B", 1, 256)],
        full=[
            ("a100", "0.8B", 2, 1),
            ("l40s", "0.8B", 1, 8),
            ("a100", "ibm-granite/granite-4.0-h-tiny", 1, 64),
            ("l40s", "HuggingFaceTB/SmolLM2-135M-Instruct", 1, 64),
        ],
    ),
)
def test_the_sampler_and_the_scorer_hold_no_control_flow_and_no_sort(gpu, model, devices, rows):
    for kind, report in run_in_subprocess(compile_sampler, gpu, model, devices, rows).items():
        assert "parameter" in report["operations"]
        assert [name for name in report["operations"] if re.search("while|conditional|sort|top_?k", name, re.I)] == []
        kernels = [Kernel(*kernel) for kernel in report["kernels"]]
        assert {kernel.name.split("_")[1] for kernel in kernels} == STAGES[kind]
        assert all(kernel.spill_bytes <= MAX_SPILL_BYTES[gpu] for kernel in kernels), kernels
        assert report["temporary"] <= report["workspace"]
        if (model, devices) == ("0.8B", 1):  # elsewhere XLA gathers or scales the logits
            assert report["passes"] < 0.05
