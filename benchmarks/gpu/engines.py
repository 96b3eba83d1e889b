"""The two engines that the whole-model measures share. They compile only the few programs that are run."""

import json
import tempfile
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from benchmarks.common import check_agreement
from benchmarks.gpu.agreement import Disagreement
from benchmarks.gpu.bench import Bench
from benchmarks.shapes import write_config
from hybridlm import LLM, RequestOutput

_DTYPE = "bfloat16"
_TOY_CONFIG = MappingProxyType(
    {
        "model_type": "qwen3_5_text",
        "vocab_size": 256,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
)


class Engines:
    """On the same random weights. Each starts at its first use."""

    def __init__(self, bench: Bench, shape: str, step_tokens: int | None) -> None:
        self._bench, self.shape = bench, "toy" if bench.is_toy else shape
        self.step_tokens = step_tokens or bench.step_tokens

    @cached_property
    def plain(self) -> LLM:
        return self._open(replay=False)

    @cached_property
    def replay(self) -> LLM:
        return self._open(replay=True)

    def _open(self, *, replay: bool) -> LLM:
        bench = self._bench
        shared, suffixes, suffix_tokens = bench.fan_out
        answer = 2 * bench.ring_length + 4
        longest = max(shared + suffix_tokens, self.step_tokens // bench.batch) + answer
        with tempfile.TemporaryDirectory() as folder:
            if bench.is_toy:
                Path(folder, "config.json").write_text(json.dumps(dict(_TOY_CONFIG)))
            else:
                write_config(self.shape, Path(folder))
            return LLM(
                folder,
                load_format="dummy",
                dtype=_DTYPE,
                kernel_backend="pallas",
                enforce_eager=True,
                max_model_len=longest,
                max_num_seqs=bench.batch,
                max_num_batched_tokens=self.step_tokens,
                kv_cache_tokens=max(suffixes * longest, self.step_tokens + bench.batch * answer),
                num_snapshot_slots=4,
                mamba_save_last_snapshot=False,  # it would double the slots, and two engines would not fit one card
                enable_linear_replayssm=replay,
                linear_replayssm_cache_len=bench.ring_length,
            )


def require_same_answers(first: list[RequestOutput], second: list[RequestOutput]) -> None:
    try:
        check_agreement(first, second, Namespace(dtype=_DTYPE))
    except SystemExit as refusal:
        raise Disagreement(str(refusal)) from None
