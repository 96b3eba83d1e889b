"""Answers fan-out workloads with transformers: a JSON line in, a JSON line out.

It is run as a script by whichever Python has torch, so it imports nothing of ours and keeps to Python 3.11.
"""

import copy
import json
import sys
from typing import Any

import torch
import transformers

Answer = list[tuple[int, float]]


def continue_greedily(model: Any, prompts: list[list[int]], cache: Any, new_tokens: int) -> list[Answer]:
    tokens = torch.tensor(prompts)
    answers: list[Answer] = [[] for _ in prompts]
    for _ in range(new_tokens):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        logprobs, tokens = output.logits[:, -1].log_softmax(-1).max(-1, keepdim=True)
        for answer, token, logprob in zip(answers, tokens[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
            answer.append((token, logprob))
    return answers


def ask(model: Any, mode: str, listing: list[int], questions: list[list[int]], new_tokens: int) -> list[Answer]:
    if mode == "plain":
        return [continue_greedily(model, [listing + question], None, new_tokens)[0] for question in questions]
    cache = model(torch.tensor([listing]), use_cache=True, logits_to_keep=1).past_key_values
    if mode == "forked":
        return [continue_greedily(model, [question], copy.deepcopy(cache), new_tokens)[0] for question in questions]
    cache.reorder_cache(torch.zeros(len(questions), dtype=torch.long))
    return continue_greedily(model, questions, cache, new_tokens)


@torch.inference_mode()
def main(folder: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # whatever the libraries print must not pass for a reply
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    print(json.dumps(versions), file=replies, flush=True)
    for line in sys.stdin:
        mode, groups, new_tokens = json.loads(line)
        answers = [each for listing, questions in groups for each in ask(model, mode, listing, questions, new_tokens)]
        print(json.dumps(answers), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
