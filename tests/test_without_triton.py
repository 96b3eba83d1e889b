"""With a JAX that has no Triton back end for Pallas, as from 0.12.2 on, XLA serves and the kernels are refused."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys

# An import of any of these now fails.
sys.modules.update(dict.fromkeys(["jax.experimental.pallas.triton", "jax._src.pallas.triton"]))

import numpy as np
import pytest

import serving.cli
from hybridlm import LLM
from pallas_kernels import grouped_matmul
from tests.demo import GREEDY, KETTLE, LIMITS

with pytest.raises(ValueError, match='Triton back end.*kernel_backend="xla".*--kernel-backend xla'):
    LLM("demo", kernel_backend="pallas")
with pytest.raises(ImportError, match='Triton back end.*backend="xla"'):
    grouped_matmul.matmul(np.ones((1, 16), "f"), np.ones((1, 16, 16), "f"), np.ones(1, "i"), backend="interpret")
question = {"role": "user", "content": KETTLE + "What is the color?"}
llm = LLM("demo", kernel_backend="xla", enforce_eager=True, **LIMITS)
(result,) = llm.chat([question], GREEDY, use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
print(result.outputs[0].text)
"""


def test_xla_serves_and_asking_for_the_kernels_names_the_option():
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "red\n"), done.stderr[-3000:]
