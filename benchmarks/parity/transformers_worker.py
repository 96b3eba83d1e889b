"""Reads request.json, config.json and image.png from a folder, and writes what transformers makes of them to reply.npz.

It is run as a script by whichever Python has torch, so it imports nothing of ours and keeps to Python 3.11.

| Key | Holds |
|---|---|
| versions | Those of transformers and torch |
| ids/CASE | The prompt's ids, with tokenizer.json as it is written |
| auto_ids/CASE | The same from AutoTokenizer, which rebuilds some tokenizers by its own rules |
| DTYPE/CASE/RUN | The log-probability at each place. Absent if the run's image has another number of tokens |
| DTYPE/streams | The residual stream before each layer and after the last. Each layer reads the float32 stream |
| DTYPE/logits | Of the last tokens, from the last float32 stream |
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image


def load_model(folder: str, config: Any, dtype: str, with_tower: bool) -> Any:
    kind = transformers.AutoModelForImageTextToText if with_tower else transformers.AutoModelForCausalLM
    # torch's grouped product refuses some widths of experts.
    model, report = kind.from_pretrained(
        folder, config=config, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"transformers found no weights for {sorted(report['missing_keys'])[:5]}, and would use random ones.")
    return model


def load_tokenizers(request: dict[str, Any]) -> dict[str, Any]:
    folder = request["folder"]
    auto = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=request["trust_remote_code"])
    own_code = type(auto).__module__.startswith("transformers_modules.")
    written = Path(folder, "tokenizer.json").is_file() and not own_code
    return {"auto_ids": auto, "ids": transformers.TokenizersBackend.from_pretrained(folder) if written else auto}


def encode(tokenizer: Any, prompt: Any) -> list[int]:
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])


def read_image(request: dict[str, Any], path: Path) -> tuple[dict[str, Any], int]:
    """The model's inputs, and how many tokens they fill. The Pillow processor needs no torchvision."""
    options = request["processor_options"]
    processor = transformers.AutoImageProcessor.from_pretrained(request["folder"], backend="pil", **options)
    pixels = processor([Image.open(path)], return_tensors="pt")
    return dict(pixels), int(pixels["image_grid_thw"].prod()) // processor.merge_size**2


def logprobs(model: Any, run: dict[str, Any], pixels: dict[str, Any]) -> np.ndarray:
    ids = torch.tensor([run["token_ids"][:-1]])
    if pixels:
        pixels = pixels | {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
    logits = model(input_ids=ids, use_cache=False, **pixels).logits[0].float()
    positions, tokens = torch.tensor(run["places"]).T
    return (logits[positions - 1, tokens] - logits.logsumexp(-1)[positions - 1]).numpy()


def stages(model: Any, token_ids: list[int], head_tokens: int, exact: np.ndarray | None) -> tuple[Any, Any]:
    """With `exact`, each stage's input is replaced by its row of that."""
    streams = []

    def before_first(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        stream = arguments[0] if arguments else keywords["hidden_states"]
        stream = passed_on(stream)
        return ((stream, *arguments[1:]), keywords) if arguments else ((), keywords | {"hidden_states": stream})

    def after(_: Any, __: Any, output: Any) -> Any:
        return (passed_on(output[0]), *output[1:]) if isinstance(output, tuple) else passed_on(output)

    def passed_on(stream: Any) -> Any:
        streams.append(stream[0].float().numpy().copy())
        return stream if exact is None else torch.tensor(exact[len(streams) - 1][None], dtype=stream.dtype)

    layers = model.get_decoder().layers
    hooks = [layers[0].register_forward_pre_hook(before_first, with_kwargs=True)]
    hooks += [layer.register_forward_hook(after) for layer in layers]
    logits = model(input_ids=torch.tensor([token_ids]), use_cache=False, logits_to_keep=head_tokens).logits
    for hook in hooks:
        hook.remove()
    return np.stack(streams), logits[0].float().numpy()


@torch.inference_mode()
def main(scratch: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    request = json.loads((scratch / "request.json").read_text())
    cases, config = request["cases"], transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    with_tower = any(case["has_image"] for case in cases.values())
    pixels, image_tokens = read_image(request, scratch / "image.png") if with_tower else ({}, 0)
    reply: dict[str, Any] = {"versions": f"transformers {transformers.__version__} on torch {torch.__version__}"}

    written = {name: case for name, case in cases.items() if not isinstance(case["prompt"][0], int)}
    for key, tokenizer in (load_tokenizers(request) if written else {}).items():
        for name, case in written.items():
            ids = encode(tokenizer, case["prompt"])
            if case["has_image"]:
                ids = [token for token in ids for _ in range(image_tokens if token == config.image_token_id else 1)]
            reply[f"{key}/{name}"] = ids

    for dtype in request["dtypes"]:
        model = load_model(request["folder"], config, dtype, with_tower)
        for name, case in cases.items():
            for run_name, run in case["runs"].items():
                if not case["has_image"]:
                    reply[f"{dtype}/{name}/{run_name}"] = logprobs(model, run, {})
                elif run["token_ids"].count(config.image_token_id) == image_tokens:
                    reply[f"{dtype}/{name}/{run_name}"] = logprobs(model, run, pixels)
        found = stages(model, request["stage_ids"], request["head_tokens"], reply.get("float32/streams"))
        reply[f"{dtype}/streams"], reply[f"{dtype}/logits"] = found
        del model  # before the next one loads
    np.savez(scratch / "reply.npz", **reply)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
