"""Records tests/data/transformers_images.npz. Run it as `python -m tests.record_transformers_images`, with torch.

It holds what tests/record_transformers.py does, for prompts with images and the first 256 tokens of the vocabulary,
and the expanded token ids. The images go through transformers' own loader and processor.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.image_utils import load_image

from tests.photos import recorded_chat, recorded_image_prompts
from tests.vision_model import IMAGE_PAD, write_vision_model

NEW_TOKENS = 8
COLUMNS = 256


@torch.no_grad()
def logprobs(model, token_ids, pixels, last):
    ids = torch.tensor([token_ids])
    logits = model(input_ids=ids, mm_token_type_ids=(ids == IMAGE_PAD).int(), use_cache=False, **pixels).logits
    return logits[0, -last:].float().log_softmax(-1).numpy()


def expanded(token_ids, grids):
    sizes = iter((grids.prod(-1) // 4).tolist())
    return [token for token in token_ids for _ in range(next(sizes) if token == IMAGE_PAD else 1)]


def chat_prompt(tokenizer):
    messages = recorded_chat()
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part.get("image") or part["image_url"]["url"] for part in parts if part["type"] != "text"]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], images


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_vision_model(Path(folder))
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        prompts = recorded_image_prompts() | {"chat": chat_prompt(transformers.AutoTokenizer.from_pretrained(folder))}
        models = {}
        for dtype in ("float32", "bfloat16"):
            models[dtype], report = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(
                folder, dtype=dtype, output_loading_info=True
            )
            assert not report["missing_keys"], report

    recorded = {"versions": np.array(f"transformers {transformers.__version__}, torch {torch.__version__}")}
    for name, (token_ids, images) in prompts.items():
        pixels = processor([load_image(image) for image in images], return_tensors="pt")
        prompt, output = expanded(token_ids, pixels["image_grid_thw"]), []
        for _ in range(NEW_TOKENS):
            output.append(int(logprobs(models["float32"], prompt + output, pixels, 1).argmax()))
        recorded[f"{name}.prompt"], recorded[f"{name}.tokens"] = np.array(prompt), np.array(output)
        for dtype, model in models.items():
            recorded[f"{name}.{dtype}"] = logprobs(model, prompt + output[:-1], pixels, NEW_TOKENS)[:, :COLUMNS]
    np.savez_compressed(Path(__file__).parent / "data" / "transformers_images.npz", **recorded)


if __name__ == "__main__":
    main()
