"""The whole prefill and decode steps, at released sizes and with the pools that each GPU would get.

A whole model takes a minute or more to compile, so the quick cases keep only a few of its layers.
"""

import pytest

from benchmarks.compiled.absent_gpu import Kernel
from benchmarks.compiled.steps import LayerCost
from tests.gpu_compile.harness import MAX_SPILL_BYTES, TARGETS, run_in_subprocess
from tests.gpu_compile.step_jobs import compile_small_steps, compile_steps, compile_tower
from tests.grid import grid

pytestmark = pytest.mark.gpu_compile

MOE, GRANITE = "Qwen/Qwen3.5-35B-A3B", "ibm-granite/granite-4.0-h-350m"
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
# (GPU, model, devices, ReplaySSM)
QUICK = [("l40s", "9B", 1, False), ("h100", MOE, 2, False), ("h100", GRANITE, 1, True), ("a100", LLAMA, 1, False)]
THOROUGH = [
    *((gpu, size, 1, False) for gpu in TARGETS for size in ("0.8B", "9B", GRANITE, LLAMA)),
    ("h100", "9B", 1, True),
    ("h100", GRANITE, 1, True),
    ("h100", MOE, 2, False),
    ("h200", MOE, 1, False),
    ("h100", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 2, False),
]
# Bound by memory, and in float32 on purpose. Every other kernel must use the tensor cores.
WITHOUT_PRODUCTS = (
    *(f"{rule}_{step}" for rule in ("gated_delta", "ssd") for step in ("decode", "replay")),
    *("convolution", "attention_inputs", "paged_attention_merge"),
)
MAX_LAUNCHES = {
    "prefill": {"recurrent": 12, "attention": 16, "mlp": 6},
    "decode": {"recurrent": 10, "attention": 17, "mlp": 6},
}


def check_layers(kind, costs):
    assert costs.keys() == MAX_LAUNCHES[kind].keys()
    for layer, cost in costs.items():
        assert cost.products >= 2, "the launches were not traced to their layer"
        assert layer != "mlp" or cost.products == 2, "gate and up take one product"
        assert cost.launches <= MAX_LAUNCHES[kind][layer], (kind, layer, cost)


@pytest.mark.parametrize(
    ("gpu", "model", "devices", "replay", "all_layers"),
    grid([(*case, False) for case in QUICK], [(*case, True) for case in THOROUGH]),
)
def test_the_steps_compile_with_our_kernels_in_place_and_within_memory(gpu, model, devices, replay, all_layers):
    report = run_in_subprocess(compile_steps, gpu, model, devices, replay, all_layers)
    rule = "gated_delta" if model in ("0.8B", "9B", MOE) else "ssd"
    decode_kernels = {f"{rule}_replay" if replay else f"{rule}_decode", "paged_attention_decode"}
    decode_kernels |= {f"{rule}_gates", "convolution"} | ({"attention_inputs"} if rule == "gated_delta" else set())
    decode_kernels |= {"grouped_matmul"} if "A3B" in model else set()
    prefill_kernels = decode_kernels | {f"{rule}_prepare", f"{rule}_walk", "paged_attention_prefill"}
    if model == LLAMA:
        decode_kernels = {"attention_inputs", "paged_attention_decode"}
        prefill_kernels = decode_kernels | {"paged_attention_prefill"}
    for kind, expected in (("decode", decode_kernels), ("prefill", prefill_kernels)):
        step = report[kind]
        assert step["control flow"] == []
        kernels = [Kernel(*kernel) for kernel in step["kernels"]]
        for kernel in (*expected, "paged_attention_shared"):
            assert any(found.name.startswith(kernel) for found in kernels), kernel
        for kernel in kernels:
            assert kernel.spill_bytes <= MAX_SPILL_BYTES[gpu], kernel
            assert kernel.name.startswith(WITHOUT_PRODUCTS) or kernel.mma + kernel.wgmma > 0, kernel
        if model in ("0.8B", "9B"):
            check_layers(kind, {name: LayerCost(*cost) for name, cost in step["layers"].items()})
        assert step["aliased"] >= step["donated"]
        assert (step["copies"], step["recomputed"]) == ([], False)
        assert step["temporary"] <= report["step workspace"]
        # One sum for the embeddings, and one for each mixer and MLP.
        assert step["collectives"] == (1 + report["sublayers"] if devices > 1 else 0)
    # Activations alone can outgrow a small card's pool in prefill. In decode only a copy could.
    assert report["decode"]["temporary"] < report["smallest_state_or_page_pool"]
    assert report["resident"] + report["workspace"] <= 0.9 * report["memory"]
    if sample := report["sample"]:
        assert sample["control flow"] == []
        assert sample["temporary"] <= report["workspace"] - report["step workspace"]
        assert sample["aliased"] >= sample["donated"]
    for transfer in report["transfers"]:
        assert transfer["aliased"] >= transfer["donated"]
        assert transfer["copies"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "devices"),
    [
        ("0.8B", 1),
        (MOE, 2),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", 4),
        ("ibm-granite/granite-4.0-h-tiny", 1),
        ("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", 4),
        (LLAMA, 1),
    ],
)
def test_small_steps_read_every_weight_where_it_lies_and_never_branch(model, devices):
    """XLA rewrites small products most. One row has a form of its own, and cuBLAS needs its operands written out."""
    steps = [("decode", 1, False), ("decode", 16, True), ("prefill", 128, True)]
    for step, report in zip(steps, run_in_subprocess(compile_small_steps, model, devices, steps), strict=True):
        assert (report["control flow"], report["copies"]) == ([], []), step
        assert LayerCost(*report["layers"]["mlp"]).products >= 2, "the launches were not traced to their layer"


def test_the_vision_tower_compiles_for_the_largest_image_within_its_workspace():
    report = run_in_subprocess(compile_tower, "h100", "9B")
    assert report["buckets"][-1] == 16_384
    for stage in report["stages"].values():
        assert stage["held"] <= report["workspace"]
        assert stage["aliased"] >= stage["donated"]
    merge = report["stages"]["merge_patches"]
    assert merge["temporary"] < merge["donated"] / 10, "a copy of the embedding pool"
