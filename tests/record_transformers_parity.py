"""Records tests/data/transformers_parity.npz. Run it as `python -m tests.record_transformers_parity`, with torch.

It holds what the parity command's worker gives for the tiny model, so that the command can be tested without torch.
"""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.parity import transformers_worker as worker
from tests.tiny_model import long_memory_tensors, tiny_config, write_model

PROMPT_TOKENS, NEW_TOKENS, HEAD_TOKENS, VOCAB_SIZE = 30, 8, 8, 256


def logprob_table(model, token_ids):
    """Row i has the log-probabilities of the token after `token_ids[i]`."""
    places = list(product(range(1, len(token_ids) + 1), range(VOCAB_SIZE)))
    return worker.logprobs(model, {"token_ids": [*token_ids, 0], "places": places}, {}).reshape(-1, VOCAB_SIZE)


@torch.inference_mode()
def main():
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), tiny_config(), long_memory_tensors(tiny_config()))
        model = worker.load_model(folder, transformers.AutoConfig.from_pretrained(folder), "float32", with_tower=False)
    prompt = np.random.RandomState(0).randint(VOCAB_SIZE, size=PROMPT_TOKENS).tolist()
    token_ids = list(prompt)
    for _ in range(NEW_TOKENS):
        table = logprob_table(model, token_ids)
        token_ids.append(int(table[-1].argmax()))
    streams, logits = worker.stages(model, prompt, HEAD_TOKENS, None)
    np.savez_compressed(
        Path(__file__).parent / "data" / "transformers_parity.npz",
        versions=f"transformers {transformers.__version__}, torch {torch.__version__}",
        prompt=prompt,
        token_ids=token_ids,
        logprobs=table,
        streams=streams,
        logits=logits,
    )


if __name__ == "__main__":
    main()
