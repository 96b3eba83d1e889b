"""Quantized checkpoints of random codes, each with the wide weights that it stands for by construction.

They reach the corners of each layout. tests/quantized has checkpoints from the makers' own tools.
"""

import zlib
from functools import partial

import ml_dtypes
import numpy as np

from hybridlm.layers.narrow_weight import NarrowWeight
from hybridlm.loading.draft import find_draft_layer
from hybridlm.loading.formats import narrow_as_configured, narrow_as_stored
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.vision import find_vision
from hybridlm.loading.weights import all_parameters, load_weights
from hybridlm.models.decoder import Decoder
from hybridlm.options import Options
from hybridlm.runner.device import find_group
from tests.tiny_model import draft_tensors, long_memory_tensors, tiny_config, write_model, write_shards

FP8 = ml_dtypes.float8_e4m3fn
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _scales(rng, shape, rows, columns, dtype, size):
    """One for each block, and the same with one for each entry."""
    rows, columns = rows or shape[-2], columns or shape[-1]
    grid = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    scales = (rng.uniform(0.5, 1.5, grid) / size / shape[-1] ** 0.5).astype(dtype)
    return scales, scales.astype(np.float32).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def _words(unsigned, bits):
    count = 32 // bits
    padded = np.pad(unsigned.astype(np.uint32), [*[(0, 0)] * (unsigned.ndim - 1), (0, -unsigned.shape[-1] % count)])
    shifted = padded.reshape(*padded.shape[:-1], -1, count) << np.arange(0, 32, bits, dtype=np.uint32)
    return shifted.sum(-1, dtype=np.uint32).view(np.int32)


def fp8(rng, name, shape, *, block=(None, None), suffix="_scale", dtype=np.float32, stored=lambda scales: scales):
    codes = (100 * rng.standard_normal(shape)).clip(-448, 448).astype(FP8)
    scales, by_entry = _scales(rng, shape, *block, dtype, 100)
    return {name: codes, name + suffix: stored(scales)}, codes.astype(np.float32) * by_entry


def _integers(rng, name, shape, bits, group, symmetric, reordered, dtype):
    """Unsigned codes and zero points, scales, each input's group, and the wide matrix."""
    codes, (scales, _) = rng.randint(0, 2**bits, shape), _scales(rng, shape, 1, group, dtype, 2**bits / 3)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) if symmetric else rng.randint(0, 2**bits, scales.shape)
    index = np.arange(shape[-1], dtype=np.int32) // (group or shape[-1])
    if reordered:  # gate and up see the same activations
        index = np.random.RandomState(zlib.crc32(name.replace("up_proj", "gate_proj").encode())).permutation(index)
    return codes, zeros, scales, index, (codes - zeros[..., index]).astype(np.float32) * scales[..., index]


def compressed(rng, name, shape, *, bits, group=None, symmetric=True, packed=True, reordered=False):
    codes, zeros, scales, index, wide = _integers(rng, name, shape, bits, group, symmetric, reordered, np.float32)
    signed_codes, signed_zeros = ((array - 2 ** (bits - 1)).astype(np.int8) for array in (codes, zeros))
    tensors = {"_scale": scales} | ({"_packed": _words(codes, bits)} if packed else {"": signed_codes})
    if not symmetric:
        tensors["_zero_point"] = _words(zeros.mT, bits).mT if packed else signed_zeros
    if reordered:
        tensors["_g_idx"] = index
    return {name + suffix: tensor for suffix, tensor in tensors.items()}, wide


def gptq(rng, name, shape, *, bits, group=None, symmetric=True, version=1, reordered=False):
    codes, zeros, scales, index, wide = _integers(rng, name, shape, bits, group, symmetric, reordered, np.float16)
    qzeros = _words(zeros.T, bits) - (version == 1) * _words(np.ones_like(zeros.T), bits)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": index}
    return {name.removesuffix("weight") + key: tensor for key, tensor in tensors.items()}, wide


def nvfp4(rng, name, shape, *, modelopt):
    codes = rng.randint(0, 16, shape).astype(np.uint8)
    scales, by_entry = _scales(rng, shape, 1, 16, FP8, 0.01)
    overall = np.array(2.0 ** rng.randint(-10, -7, shape[:-2]), np.float32)
    paired, wide = codes[..., 0::2] | codes[..., 1::2] << 4, E2M1[codes] * by_entry * overall[..., None, None]
    if modelopt:
        return {name: paired, f"{name}_scale": scales, f"{name}_scale_2": overall}, wide
    return {f"{name}_packed": paired, f"{name}_scale": scales, f"{name}_global_scale": 1 / overall[..., None]}, wide


def compressed_config(targets=("Linear", "Embedding"), **weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": [*targets], "weights": weights}}}


def gptq_config(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32} | settings


LAYOUTS = {
    "fp8_block": (
        {"quant_method": "fp8", "weight_block_size": [24, 64]},
        partial(fp8, block=(24, 64), suffix="_scale_inv", dtype=ml_dtypes.bfloat16),
    ),
    "fp8_tensor": ({"quant_method": "fp8"}, partial(fp8, stored=lambda scales: scales[..., 0, 0].copy())),
    "fp8_channel": ({"quant_method": "fbgemm_fp8"}, partial(fp8, block=(1, None))),
    "modelopt_block": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
        partial(fp8, block=(32, 32), stored=lambda scales: scales[..., None, :, None]),
    ),
    "modelopt_one_block": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 4096},
        partial(fp8, stored=lambda scales: scales[..., 0, 0].copy()),
    ),
    "modelopt_nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, partial(nvfp4, modelopt=True)),
    "compressed_nvfp4": (
        compressed_config(num_bits=4, type="float", strategy="tensor_group", group_size=16),
        partial(nvfp4, modelopt=False),
    ),
    "compressed_int4": (
        compressed_config(num_bits=4, group_size=32, symmetric=False),
        partial(compressed, bits=4, group=32, symmetric=False),
    ),
    "compressed_int4_unpacked": (
        compressed_config(num_bits=4, group_size=32),
        partial(compressed, bits=4, group=32, packed=False),
    ),
    "compressed_int8_unpacked": (
        compressed_config(strategy="channel", symmetric=False),
        partial(compressed, bits=8, symmetric=False, packed=False),
    ),
    "compressed_int8_reordered": (
        compressed_config(group_size=16, actorder="group"),
        partial(compressed, bits=8, group=16, reordered=True),
    ),
    "gptq": (gptq_config(), partial(gptq, bits=4, group=32)),
    "gptq_reordered": (
        gptq_config(sym=False, desc_act=True),
        partial(gptq, bits=4, group=32, symmetric=False, reordered=True),
    ),
    "gptq_int8": (gptq_config(bits=8, group_size=-1, sym=False), partial(gptq, bits=8, symmetric=False)),
    "gptq_v2": (
        gptq_config(sym=False, checkpoint_format="gptq_v2"),
        partial(gptq, bits=4, group=32, symmetric=False, version=2),
    ),
}


def quantized(tensors, encode):
    """The tensors with every matrix replaced, routers and gates included, and their wide twins."""
    rng, narrow, wide = np.random.RandomState(0), {}, dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim in (2, 3) and "conv1d" not in name:
            own, wide[name] = encode(rng, name, tensor.shape)
        else:
            own = {name: tensor}
        narrow |= {key: np.array(value, order="C") for key, value in own.items()}
    return narrow, {name: np.array(tensor, order="C") for name, tensor in wide.items()}


def write_quantized(folder, config, tensors, layout):
    """The folders of the quantized model and of its wide twin."""
    settings, encode = LAYOUTS[layout]
    narrow, wide = quantized(tensors, encode)
    return (
        write_shards(write_model(folder / "narrow", config | {"quantization_config": settings}), narrow),
        write_model(folder / "wide", config, wide),
    )


def smallest_model():
    """Its config and tensors, with a draft layer. Small enough to keep converted."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "linear_value_head_dim": 32}
    config = tiny_config(tied=True, linear_num_value_heads=1, **sizes)
    return config, long_memory_tensors(config) | draft_tensors(config)


def _shapes(folder, dtype, draft):
    files = ModelFiles(folder, None)
    model = Decoder(files.config, dtype)
    tower = getattr(find_vision(files, Options(model=folder), dtype), "tower", None)
    return files, (model, tower, find_draft_layer(files, model) if draft else None)


def configured(folder, *, draft=False):
    """The decoder, tower and draft layer, with only shapes."""
    files, modules = _shapes(folder, "float32", draft)
    narrow_as_configured(files, *modules, 1, "xla")
    return modules


def loaded(folder, devices=1, dtype="float32", *, draft=False):
    """The decoder, tower and draft layer, as an engine holds them."""
    files, modules = _shapes(folder, dtype, draft)
    narrow_as_stored(files, *modules, devices, "xla")
    load_weights(*modules[:2], files, "auto", find_group(devices), modules[2])
    return modules


def narrow_numbers(modules):
    values = {name: param.get_value() for name, param in all_parameters(*modules).items()}
    return {name: value.values.number for name, value in values.items() if isinstance(value, NarrowWeight)}


def assert_same_values(modules, others):
    ours, theirs = all_parameters(*modules), all_parameters(*others)
    assert ours.keys() == theirs.keys()
    for name, param in ours.items():
        np.testing.assert_array_equal(param.whole(), theirs[name].whole(), err_msg=name, strict=True)
