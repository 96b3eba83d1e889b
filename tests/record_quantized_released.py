"""Writes SmolLM2-135M in each quantized format, by its maker's tool, for `python -m benchmarks.quality --quantized`.

Run it as `python -m tests.record_quantized_released FOLDER`, in the environment of tests/record_quantized.py. Weights
are only rounded, with no calibration. The embedding, which is the head too, stays wide. The model is 576 wide, which
groups and blocks of 128 do not divide, so these have 64.
"""

import importlib
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.license_questions import MODEL

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
RECIPES = {
    "fp8_blocks": ("fp8", {"block": (64, 64)}),
    "compressed_fp8_channel": ("compressed", {"preset": "FP8_DYNAMIC", "weights": {}}),
    "compressed_int8": ("compressed", {"preset": "W8A16", "weights": {"strategy": "group", "group_size": 64}}),
    "compressed_int4": ("compressed", {"preset": "W4A16", "weights": {"group_size": 32}}),
    "compressed_int4_zero_points": ("compressed", {"preset": "W4A16_ASYM", "weights": {"group_size": 32}}),
    "compressed_nvfp4": ("compressed", {"preset": "NVFP4A16", "weights": {}}),
    "modelopt_fp8": ("modelopt", {"recipe": "FP8_DEFAULT_CFG"}),
    "modelopt_nvfp4": ("modelopt", {"recipe": "W4A16_NVFP4_CFG"}),
    "gptq_int8": ("gptq", {"rounded": True, "bits": 8, "group_size": 64}),
    "gptq_int4": ("gptq", {"rounded": True, "bits": 4, "group_size": 64}),
}


def main():
    source = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", *TOKENIZER_FILES]))
    for name, (maker, recipe) in RECIPES.items():
        target = Path(sys.argv[1]) / name
        importlib.import_module(f"tests.quantized.makers.{maker}").write(source, target, **recipe)
        for file in TOKENIZER_FILES:
            shutil.copyfile(source / file, target / file)


if __name__ == "__main__":
    main()
