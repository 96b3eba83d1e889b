import os
import shutil
import signal

import pytest

# Set before JAX starts. Without a driver, the CUDA plugin that the compile checks need would print a traceback.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Most of the tests' time is compilation, and lighter settings for LLVM take about a third off it.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=1 --xla_backend_extra_options="
        "xla_cpu_disable_loop_unrolling=true,xla_cpu_disable_slp_vectorizer=true,xla_cpu_optimize_for_size=true",
    )
# For tensor parallelism. Every other engine uses the first.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# On a GPU, several engines and test processes share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background inherits SIGINT as ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
