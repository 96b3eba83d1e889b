import os
import shutil

# Set before JAX starts. Without a driver, the CUDA plugin that the compile checks need would print a traceback.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
# On a GPU, several engines and test processes share the card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
