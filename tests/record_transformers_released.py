"""Records tests/data/transformers_released.npz. Run it as `python -m tests.record_transformers_released`, with torch.

For each question it holds the prompt, transformers' greedy answer in float32, and the log-probabilities of the
likeliest tokens at each step. For the first it holds those of the prompt's own tokens too.
"""

from pathlib import Path

import numpy as np
import torch
import transformers

from tests.license_questions import MODEL, NEW_TOKENS, conversations

LIKELIEST = 10


@torch.no_grad()
def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    recorded = {"versions": np.array(f"transformers {transformers.__version__}, torch {torch.__version__}")}
    for index, messages in enumerate(conversations()):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        result = model.generate(
            prompt, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        best = torch.cat(result.logits).log_softmax(-1).topk(LIKELIEST)
        assert (best.values[:, 0] - best.values[:, 1]).min() > 5e-3, "a near tie: change the question"
        recorded[f"{index}.prompt"] = prompt[0].numpy()
        recorded[f"{index}.likeliest"], recorded[f"{index}.logprobs"] = best.indices.numpy(), best.values.numpy()
        if index == 0:
            logprobs = model(prompt).logits[0, :-1].log_softmax(-1)
            recorded["0.prompt_logprobs"] = logprobs.gather(1, prompt[0, 1:, None])[:, 0].numpy()
        print(tokenizer.decode(best.indices[:, 0]))
    np.savez_compressed(Path(__file__).parent / "data" / "transformers_released.npz", **recorded)


if __name__ == "__main__":
    main()
