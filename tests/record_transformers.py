"""Records tests/data/transformers.npz. Run it as `python -m tests.record_transformers`, where torch is installed.

For each prompt it holds transformers' greedy tokens in float32, the whole log-probability vector at each of them, and
the same vectors from transformers in bfloat16. Every vector comes from a pass over the whole text, with no cache.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.prompts import recorded_prompts
from tests.tiny_model import long_memory_tensors, tiny_config, write_model

NEW_TOKENS = 4


@torch.no_grad()
def logprobs(model, token_ids, last):
    logits = model(torch.tensor([token_ids]), use_cache=False).logits
    return logits[0, -last:].float().log_softmax(-1).numpy()


def main():
    config = tiny_config()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), config, long_memory_tensors(config))
        models = {}
        for dtype in ("float32", "bfloat16"):
            models[dtype], report = transformers.Qwen3_5ForCausalLM.from_pretrained(
                folder, dtype=dtype, output_loading_info=True
            )
            assert not report["missing_keys"], report

    recorded = {"versions": np.array(f"transformers {transformers.__version__}, torch {torch.__version__}")}
    for name, prompt in recorded_prompts().items():
        output = []
        for _ in range(NEW_TOKENS):
            output.append(int(logprobs(models["float32"], prompt + output, 1).argmax()))
        recorded[f"{name}.tokens"] = np.array(output)
        for dtype, model in models.items():
            recorded[f"{name}.{dtype}"] = logprobs(model, prompt + output[:-1], NEW_TOKENS)
    np.savez_compressed(Path(__file__).parent / "data" / "transformers.npz", **recorded)


if __name__ == "__main__":
    main()
