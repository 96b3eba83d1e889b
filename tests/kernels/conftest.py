import jax
import pytest


@pytest.fixture(params=["xla", "kernel"])
def backend(request):
    """The XLA version, then the Pallas source: compiled where there is a GPU, and interpreted elsewhere."""
    if request.param == "xla":
        return "xla"
    return "pallas" if jax.default_backend() == "gpu" else "interpret"
