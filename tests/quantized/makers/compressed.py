"""compressed-tensors, by that package's presets, scales, compressors and config writer.

They work on a tree of modules that has the names of the files, as transformers' models fuse the experts and have no
draft layer. The package has no observers, so the ranges are each group's least and greatest weight.
"""

import zlib

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests.quantized.makers import modules_with, of_module, read_config, read_tensors, split_matrices, write_files


def write(source, target, *, preset, weights, also=None):
    tensors = read_tensors(source)
    narrow, wide = split_matrices(tensors, also)
    wide = [module for module in wide if "embed" not in module]
    model = _linear_layers({module: tensors.pop(f"{module}.weight") for module in narrow + wide})
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=wide))
    for module in narrow:
        # Calibration would sort a matrix's inputs by their size. So `gate_proj` and `up_proj` get the same order.
        torch.manual_seed(zlib.crc32(module.replace("up_proj", "gate_proj").encode()))
        _observe(model.get_submodule(module), scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_files(target, read_config(source), tensors | model.state_dict())
    compressor.update_config(target)


def _linear_layers(matrices):
    model = torch.nn.Module()
    for name, matrix in matrices.items():
        *path, leaf = name.split(".")
        owner = model
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        owner.add_module(leaf, torch.nn.Linear(*matrix.shape[::-1], bias=False, dtype=matrix.dtype))
        getattr(owner, leaf).weight.data = matrix
    return model


@torch.no_grad()
def _observe(layer, args):
    weight = layer.weight
    if hasattr(layer, "weight_g_idx"):
        order = torch.randperm(layer.in_features)
        layer.weight_g_idx.copy_(order.argsort() // args.group_size)
        weight = weight[:, order]
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    whole = {"tensor": weight.shape, "channel": (1, layer.in_features)}
    rows, columns = whole.get(args.strategy) or args.block_structure or (1, args.group_size)
    padded = torch.nn.functional.pad(weight, (0, -layer.in_features % columns, 0, -layer.out_features % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zero_points = calculate_qparams(*ranges, args, getattr(layer, "weight_global_scale", None))
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zero_points.reshape(layer.weight_scale.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).fill_(3)  # not 1, so that it would show if the weights took it on


def widen(folder):
    tensors, settings = read_tensors(folder), QuantizationConfig(**read_config(folder)["quantization_config"])
    (scheme,) = settings.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(settings.format)

    def widened(stored):
        stored["weight_scale"] = stored["weight_scale"].float()
        if "weight_global_scale" not in stored:
            return compressor.decompress(stored, scheme)["weight"]
        # NVFP4's `decompress` takes these two steps, but rounds to bfloat16.
        rows, pairs = stored["weight_packed"].shape
        numbers = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
        return dequantize(
            numbers, stored["weight_scale"], args=scheme.weights, global_scale=stored["weight_global_scale"]
        )

    return {f"{module}.weight": widened(of_module(tensors, module)) for module in modules_with(tensors, "weight_scale")}
