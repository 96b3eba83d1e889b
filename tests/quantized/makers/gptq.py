"""GPTQ, by GPTQModel from loading to saving. It calibrates on random tokens, or with `rounded` not at all."""

import os

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.config import GPTQConfig, RTNConfig
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import TokenizersBackend

from tests.quantized.makers import modules_with, of_module, random_tokens, read_config, read_tensors


def write(source, target, *, rounded=False, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it needs two, and takes half of the cores
    if not (source / "tokenizer.json").exists():  # it loads one even for token ids
        words = Tokenizer(WordLevel({f"<{token}>": token for token in range(256)}, "<0>"))
        TokenizersBackend(tokenizer_object=words, pad_token="<0>", eos_token="<2>").save_pretrained(source)
    config = (RTNConfig if rounded else GPTQConfig)(**settings, device="cpu", offload_to_disk=False)
    model = GPTQModel.load(str(source), config, dtype=torch.bfloat16)
    texts = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in random_tokens(4, 256).tolist()]
    model.quantize(None if rounded else texts, backend=BACKEND.GPTQ_TORCH)
    model.save(str(target))


def widen(folder):
    tensors, settings = read_tensors(folder), read_config(folder)["quantization_config"]
    assert settings["checkpoint_format"] == "gptq"

    def widened(stored):
        sizes = {"in_features": len(stored["g_idx"]), "out_features": stored["scales"].shape[1]}
        scheme = {key: settings[key] for key in ("bits", "group_size", "sym", "desc_act")}
        layer = TorchLinear(**scheme, **sizes, bias=False, register_buffers=True)
        layer.load_state_dict(stored)
        convert_gptq_v1_to_v2_format_module(layer, settings["bits"], torch.int32)
        layer.scales = layer.scales.float()
        return super(TorchLinear, layer).dequantize_weight().T

    return {f"{module}.weight": widened(of_module(tensors, module)) for module in modules_with(tensors, "qweight")}
