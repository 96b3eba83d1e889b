"""Tiny quantized checkpoints, which the tools of each format's makers wrote. No JAX: the recorder uses it.

A folder of tests/data/quantized holds the maker's config files, the tensors that it changed or added, and what
tests/record_quantized.py recorded. The tensors that it left as they were come from a seed.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.quantized.models import wide_model

DATA = Path(__file__).parents[1] / "data" / "quantized"
CHANGED = "changed.safetensors"
RECORDING = "recording.npz"
_DRAFT_LAYER = r"^mtp\..*_proj"


class Checkpoint(NamedTuple):
    model: str
    """One of tests/quantized/models.py."""
    numbers: set[str]
    """Those that its matrices must have in memory."""
    maker: str
    """A module of tests/quantized/makers, whose `write` takes the `recipe`."""
    recipe: dict


def _compressed(model, number, preset, *, also=None, **weights):
    return Checkpoint(model, {number}, "compressed", {"preset": preset, "also": also, "weights": weights})


def _gptq(model, bits, group_size, *, sym=True, desc_act=False, **others):
    recipe = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act, **others}
    return Checkpoint(model, {f"int{bits}"}, "gptq", recipe)


CHECKPOINTS = {
    "fp8_blocks": Checkpoint("qwen3_5_128", {"fp8"}, "fp8", {"block": (128, 128)}),
    "fp8_blocks_draft": Checkpoint("qwen3_5_moe", {"fp8"}, "fp8", {"block": (16, 32), "also": _DRAFT_LAYER}),
    "fp8_tensor": Checkpoint("qwen3_5", {"fp8"}, "fp8", {"block": None}),
    "compressed_fp8_tensor": _compressed("nemotron_h", "fp8", "FP8"),
    "compressed_fp8_channel": _compressed("qwen3_next", "fp8", "FP8_DYNAMIC"),
    "compressed_fp8_blocks": _compressed("nemotron_h", "fp8", "FP8_BLOCK", block_structure=[128, 32]),
    "compressed_int4_draft": _compressed("qwen3_5_moe", "int4", "W4A16", also=_DRAFT_LAYER + "|^mtp.fc", group_size=32),
    "compressed_int4_zero_points": _compressed("qwen3_5_128", "int4", "W4A16_ASYM"),
    "compressed_int4_actorder": _compressed("qwen3_next", "int4", "W4A16", group_size=16, actorder="group"),
    "compressed_int8": _compressed(
        "qwen3_next", "int8", "W8A16", also="in_proj_ba|gate", strategy="group", group_size=32
    ),
    "compressed_int8_channel": _compressed("qwen3_5", "int8", "W8A8", also="in_proj_[ab]|lm_head"),
    "compressed_nvfp4": _compressed("qwen3_next", "fp4", "NVFP4"),
    "gptq_int4": _gptq("qwen3_5_128_text", 4, 128),
    "gptq_int4_desc_act": _gptq(
        "qwen3_5_moe_text", 4, 16, sym=False, desc_act=True, dynamic={"-:.*shared_expert.*": {}}
    ),
    "gptq_int8": _gptq("qwen3_next", 8, 32, sym=False),
    "modelopt_fp8": Checkpoint("nemotron_h", {"fp8"}, "modelopt", {"recipe": "FP8_DEFAULT_CFG"}),
    "modelopt_nvfp4": Checkpoint("qwen3_5", {"fp4"}, "modelopt", {"recipe": "NVFP4_DEFAULT_CFG"}),
    "modelopt_nvfp4_sidecar": Checkpoint(
        "nemotron_h", {"fp4"}, "modelopt", {"recipe": "MAMBA_MOE_NVFP4_CONSERVATIVE_CFG", "sidecar_only": True}
    ),
    "modelopt_mixed": Checkpoint(
        "qwen3_5_moe",
        {"fp4", "fp8"},
        "modelopt",
        {"recipe": "model_type/qwen3_5_moe/ptq/w4a16_nvfp4-fp8_attn-kv_fp8_cast"},
    ),
}


def probe(inputs):
    """No entry is near zero, so a matrix's product with it changes with every one of the matrix's entries."""
    rng = np.random.RandomState(inputs)
    return rng.uniform(0.5, 1.5, inputs) * rng.choice([-1, 1], inputs)


def recording(name):
    return np.load(DATA / name / RECORDING)


def probed_matrices(name):
    """By the name of its wide tensor, each quantized matrix as the maker's tool widens it, times the `probe`."""
    recorded = recording(name)
    return dict(zip(recorded["matrices"], np.split(recorded["probed"], recorded["rows"].cumsum()[:-1]), strict=True))


def write_checkpoint(name, folder):
    """With the same tensors and config files as the maker's tool wrote."""
    shutil.copytree(DATA / name, folder, ignore=shutil.ignore_patterns(RECORDING), dirs_exist_ok=True)
    with safe_open(folder / CHANGED, "numpy") as file:
        weight_map = dict.fromkeys(file.keys(), CHANGED)
    gone = {*weight_map, *probed_matrices(name)}
    kept = {key: values for key, values in wide_model(CHECKPOINTS[name].model)[1].items() if key not in gone}
    save_file(kept, folder / "kept.safetensors", metadata={"format": "pt"})
    weight_map |= dict.fromkeys(kept, "kept.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
