"""`quant_method: fp8`, which Qwen releases, by transformers' own operations and config class.

`from_pretrained` refuses to quantize without a GPU. The operation that it applies to each matrix runs on a CPU, so this
applies it, and chooses the matrices as Qwen does.
"""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.quantized.makers import modules_with, read_config, read_tensors, split_matrices, write_files


def write(source, target, *, block, also=None):
    tensors = read_tensors(source)
    narrow, wide = split_matrices(tensors, also)
    settings = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=wide)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    tensors |= quantize.convert({f"{module}.weight": tensors[f"{module}.weight"] for module in narrow})
    assert len(modules_with(tensors, "weight_scale_inv")) == len(narrow), "it skips what whole blocks do not cover"
    write_files(target, read_config(source) | {"quantization_config": settings.to_dict()}, tensors)


def widen(folder):
    tensors, dequantize = read_tensors(folder), Fp8Dequantize(None)._dequantize_one
    names = [f"{module}.weight" for module in modules_with(tensors, "weight_scale_inv")]
    return {name: dequantize(tensors[name], tensors[f"{name}_scale_inv"], torch.float32) for name in names}
