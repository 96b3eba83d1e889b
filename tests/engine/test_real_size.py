"""A model of Qwen3.5-0.8B's size and layout, with random weights and its vision tower."""

import os
import subprocess
import sys

import pytest

from tests.vision_model import released_preprocessor, released_vision_config, write_vision_model

PROGRAM = """
import sys
from PIL import Image
from hybridlm import LLM, SamplingParams
llm = LLM(sys.argv[1], dtype="float32", max_model_len=4096)
prompts = [{"prompt_token_ids": [*range(3000), 5000 + index, 7]} for index in range(20)]
photo = Image.effect_noise((1024, 768), 50)
prompts.append({"prompt_token_ids": [5, 248_056, 7], "multi_modal_data": {"image": photo}})
results = llm.generate(prompts, SamplingParams(max_tokens=4, top_p=0.9, logprobs=3, ignore_eos=True))
assert [result.outputs[0].finish_reason for result in results] == ["length"] * 21
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_it_loads_and_generates_in_under_6_gib_on_a_cpu(tmp_path):
    config = released_vision_config("0.8B")
    write_vision_model(tmp_path / "model", config, preprocessor=released_preprocessor(), shards=1)
    as_for_users = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    environment = os.environ | as_for_users | {"XDG_CACHE_HOME": str(tmp_path)}
    peak_kib = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path / "model"], env=environment)
    print(f"peak resident memory: {int(peak_kib) / 2**20:.2f} GiB")
    assert int(peak_kib) < 6 * 2**20
