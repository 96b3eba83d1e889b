"""How close to the float64 reference a result must be."""

import numpy as np

# Both are relative to the size of the expected values. Float32 may lose one rounding (2^-24) for each of a chunk's 64
# terms, which cancel when keys repeat; a single TF32 product (2^-11) would be far outside that. Bfloat16 may lose about
# twice what rounding the exact result would.
RMS_LIMIT = {"float32": 2**-18, "bfloat16": 2**-8}
WORST_LIMIT = {"float32": 1e-5, "bfloat16": 2**-7}


def assert_close(actual, expected, dtype):
    actual = np.asarray(actual, np.float64)
    assert np.isfinite(expected).all(), "the test itself is wrong"
    assert np.isfinite(actual).all(), "the result is not finite"
    rms = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    worst = np.abs(actual - expected).max() / np.abs(expected).max()
    assert rms <= RMS_LIMIT[dtype] and worst <= WORST_LIMIT[dtype], f"relative error {rms:.1e}, at worst {worst:.1e}"
