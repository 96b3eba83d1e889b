"""The harness cannot pass by seeing nothing."""

import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks.compiled.absent_gpu import compile_for, lowered_for
from benchmarks.compiled.launches import control_flow, find_launches
from hybridlm.runner.programs import COMPILER_OPTIONS
from pallas_kernels import triton
from tests.gpu_compile import harness


def compile_wasteful_program():
    """A kernel that spills in one layer, a weight transposed for it in another, and a few rows of a pool in a third."""

    def kernel(x_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = x / jnp.sum(x)

    def program(weight, pool, rows):
        with jax.named_scope("mlp_0"):
            flat = weight.T.ravel()
        with jax.named_scope("recurrent_1"):
            (out,) = launch(kernel)(flat)
        with jax.named_scope("attention_2"):
            return out, pool.at[rows].get(mode="clip")

    array = jax.ShapeDtypeStruct((2**13,), "float32")  # 256 values for each thread, which has 255 registers
    launch = partial(triton.launch, name="gated_delta_oversized", grid=(1,), outputs=(array,), warps=1, interpret=False)
    weight, pool = jax.ShapeDtypeStruct((64, 128), "float32"), jax.ShapeDtypeStruct((1000, 32), "bfloat16")
    compiled, kernels = compile_for("h100", program, weight, pool, jax.ShapeDtypeStruct((5,), "int32"))
    return kernels, find_launches(compiled.as_text(), {weight.shape, pool.shape})


@pytest.mark.gpu_compile
def test_spills_copies_and_bytes_are_reported():
    ((name, _, spill_bytes, mma, wgmma),), launches = harness.run_in_subprocess(compile_wasteful_program)
    assert (name, mma, wgmma) == ("gated_delta_oversized", 0, 0)
    assert spill_bytes > 0
    assert sorted(launch[1:] for launch in launches) == [
        ["kernel", "recurrent_1", 0, []],
        ["other", "attention_2", 5 * (4 + 2 * 32 * 2), []],
        ["other", "mlp_0", 2 * 64 * 128 * 4, [[64, 128]]],
    ]


def compile_two_products_and_a_loop():
    """The weights that XLA concatenates, left alone and with the engine's options, and the control flow of a loop."""
    x, weight = jax.ShapeDtypeStruct((16, 512), "bfloat16"), jax.ShapeDtypeStruct((256, 512), "bfloat16")
    copies = []
    for options in ({}, dict(COMPILER_OPTIONS)):
        compiled, _ = compile_for(
            "h100", lambda x, a, b: x @ a.T * (x @ b.T), x, weight, weight, compiler_options=options
        )
        copies.append(
            [shape for launch in find_launches(compiled.as_text(), {weight.shape}) for shape in launch.copies]
        )
    loop, _ = compile_for("h100", partial(jax.lax.while_loop, lambda x: x[0, 0] < 9, jnp.exp), x)
    return copies, control_flow(loop.as_text())


@pytest.mark.gpu_compile
def test_concatenated_weights_and_loops_are_reported_and_the_engine_allows_no_concatenation():
    copies, loops = harness.run_in_subprocess(compile_two_products_and_a_loop)
    assert copies == [[[256, 512], [256, 512]], []]
    assert len(loops) == 1


def launch_library_products():
    """What the host launches for a chain of cuBLAS products, once XLA has gathered what it can into CUDA graphs."""

    def program(x):
        for _ in range(3):
            x = jnp.tanh(x @ x)
        return x

    square = jax.ShapeDtypeStruct((512, 512), "bfloat16")
    with lowered_for("h100", program, square) as lowered, tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(compiler_options={"xla_dump_to": folder, "xla_gpu_enable_triton_gemm": False})
        # The later dump is there only if some graph was made.
        last = max(Path(folder).glob("*thunk_sequence*.txt"), key=lambda path: len(path.name))
        return compiled.as_text().count('target="__cublas'), re.findall(r"(?m)^\d+: (\w+)", last.read_text())


@pytest.mark.gpu_compile
def test_library_calls_join_one_cuda_graph_as_under_a_real_driver():
    assert harness.run_in_subprocess(launch_library_products) == [3, ["kCommandBuffer"]]


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_missing_tools_skip_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(shutil, "which", lambda *args, **kwargs: None)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs ptxas and nvlink") as raised:
        harness.require_toolchain()
    assert raised.type is outcome
