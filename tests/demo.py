"""The embedded model at one size. An engine of this size compiles nothing that another process has compiled."""

import json
from functools import cache

from hybridlm import LLM, SamplingParams
from hybridlm.loading.model_files import DEMO_FOLDER

EXAMPLE = json.loads((DEMO_FOLDER / "example.json").read_text())
MARKER = "<|mamba_checkpoint|>"
KETTLE = "Product: kettle\nColor: red\nMaterial: steel\nPrice: $35\n"
GREEDY = SamplingParams(temperature=0, max_tokens=40)
# These set the shapes of the programs, and leave one bucket of each kind.
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "kv_cache_tokens": 16384, "num_snapshot_slots": 64}
LIMIT_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]


@cache
def _engine():
    return LLM("demo", enforce_eager=True, **LIMITS)


def demo_llm():
    """This process's one engine, with an empty prefix cache."""
    llm = _engine()
    llm.reset_prefix_cache()
    return llm
