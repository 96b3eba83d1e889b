"""NVIDIA's FP8 and NVFP4, by ModelOpt from its recipes to its export. Activations are calibrated on random tokens."""

import json

import modelopt.torch.quantization as mtq
import torch
from modelopt.recipe import load_recipe
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import QUANTIZATION_FP8, from_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from tests.quantized.makers import load_model, modules_with, of_module, random_tokens, read_config, read_tensors


@torch.no_grad()
def write(source, target, *, recipe, sidecar_only=False):
    """With `sidecar_only`, config.json names no scheme, as in the Nemotron releases."""
    settings = getattr(mtq, recipe) if recipe.isupper() else load_recipe(recipe).quantize.model_dump()
    model = mtq.quantize(load_model(source), settings, lambda model: model(random_tokens(2, 64), use_cache=False))
    export_hf_checkpoint(model, export_dir=target)
    if sidecar_only:
        config = read_config(target)
        del config["quantization_config"]
        (target / "config.json").write_text(json.dumps(config, indent=2))


def widen(folder):
    def widened(stored):
        codes, scales = stored["weight"], stored["weight_scale"]
        if codes.dtype == torch.float8_e4m3fn:
            return from_quantized_weight(codes, scales, QUANTIZATION_FP8, torch.float32)
        matrix = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return matrix.dequantize(scale=scales, double_scale=stored["weight_scale_2"], block_sizes={-1: 16})

    tensors = read_tensors(folder)
    return {f"{module}.weight": widened(of_module(tensors, module)) for module in modules_with(tensors, "weight_scale")}
