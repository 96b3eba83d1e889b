"""The harness cannot pass by seeing nothing."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import triton
from tests.gpu_compile import harness


def compile_oversized_kernel():
    def kernel(x_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = x / jnp.sum(x)

    array = jax.ShapeDtypeStruct((2**13,), "float32")  # 256 values for each thread, which has 255 registers
    launch = partial(triton.launch, name="gated_delta_oversized", grid=(1,), outputs=(array,), warps=1, interpret=False)
    return harness.compile_for("h100", launch(kernel), array)[1]


@pytest.mark.gpu_compile
def test_spills_are_reported():
    ((name, _, spill_bytes),) = harness.run_in_subprocess(compile_oversized_kernel)
    assert name == "gated_delta_oversized"
    assert spill_bytes > 0


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_missing_tools_skip_except_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(harness.shutil, "which", lambda *args, **kwargs: None)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs ptxas and nvlink") as raised:
        harness.require_toolchain()
    assert raised.type is outcome
