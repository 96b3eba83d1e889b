"""Drives the tools of each format's makers on a CPU. They need torch, so only the recorders import them.

Each module has `write(source, target, **recipe)`, which quantizes the model in one folder into another, and
`widen(folder)`, which gives the quantized matrices in float32 by the maker's own arithmetic, under their wide names.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

# What the releases leave wide: embeddings, the head, the tower, routers, gates, and the draft layer.
_WIDE = re.compile(r"embed|lm_head|\.visual\.|\.(gate|shared_expert_gate|in_proj_(a|b|ba))$|^mtp\.")


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def read_tensors(folder):
    return {name: values for file in sorted(folder.glob("*.safetensors")) for name, values in load_file(file).items()}


def write_files(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: values.contiguous() for name, values in tensors.items()}, folder / "model.safetensors")


def of_module(tensors, module):
    return {name.rpartition(".")[2]: values for name, values in tensors.items() if name.rpartition(".")[0] == module}


def modules_with(tensors, leaf):
    return [name.removesuffix(f".{leaf}") for name in tensors if name.endswith(f".{leaf}")]


def split_matrices(tensors, also):
    """The modules to quantize, and those with a matrix to leave wide. `also` is a pattern for more of the first."""
    modules = [module for module in modules_with(tensors, "weight") if tensors[f"{module}.weight"].ndim == 2]
    wide = [module for module in modules if _WIDE.search(module) and not (also and re.search(also, module))]
    return [module for module in modules if module not in wide], wide


def load_model(folder):
    whole = "vision_config" in read_config(folder)
    auto_class = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.bfloat16)


def random_tokens(rows, length):
    return torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(0))
