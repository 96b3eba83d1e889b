"""Ray starts only through `local_ray`, which keeps it to this machine."""

import os
import secrets
import shutil
import tempfile

import pytest

from tests.table.conftest import engine, job  # noqa: F401

# Ray reads these once. Without the first, a call before `ray.init` would start a Ray that listens on the network.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()  # or Ray would write one to the home folder


@pytest.fixture(scope="module")
def ray_environment():
    folder = tempfile.mkdtemp()  # pytest's folders are too long for a socket's path
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("JAX_PLATFORMS", "cpu")  # the GPUs that the tests declare to Ray do not exist
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield
    shutil.rmtree(folder)
