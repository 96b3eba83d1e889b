"""The configs of quantized checkpoints: which layers they leave wide, what is refused, and their random weights."""

import json
import re

import numpy as np
import pytest

from hybridlm import LLM
from hybridlm.layers.mlp import MLPConfig
from hybridlm.layers.narrow_weight import narrow
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.quantization.scheme import Scheme
from hybridlm.loading.weights import randomize_weights, size_in_bytes
from hybridlm.runner.device import find_group
from tests.engine.support import SMALL
from tests.families import family_config, family_tensors, write_family
from tests.loading.checkpoints import LAYOUTS, compressed_config, configured, gptq_config, narrow_numbers
from tests.tiny_model import write_model

EXPERTS = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
SHARED = ("mlp.shared.gate_up_proj", "mlp.shared.down_proj")
RECURRENT = ("mixer.in_proj_qkv", "mixer.in_proj_z", "mixer.out_proj")
ATTENTION = ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj")
LAYERS = "model.language_model.layers"


def in_layers(modules, number, layers=("layers.0", "layers.1")):
    return {f"{layer}.{module}.weight": number for layer in layers for module in modules}


def with_settings(folder, settings, family="qwen3_5_moe"):
    return write_model(folder, family_config(family) | {"quantization_config": settings})


def group(targets, **weights):
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {
                "quant_method": "fp8",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["linear_attn", "self_attn", "model.layers.1.mlp", "mtp.fc", "shared_expert"],
            },
            in_layers(EXPERTS, "fp8", ["layers.0", "mtp.layers.0"]),
        ),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "NVFP4",
                "ignore": ["lm_head", f"{LAYERS}.0.linear_attn*", "*.self_attn*", "*.mlp.shared_expert*", "mtp*"],
            },
            in_layers(EXPERTS, "fp4"),
        ),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"{LAYERS}.0.linear_attn.out_proj": {"quant_algo": "FP8"},
                    f"{LAYERS}.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                    "lm_head": {"quant_algo": "NVFP4"},
                },
            },
            in_layers(EXPERTS, "fp4", ["layers.1"])
            | {"layers.0.mixer.out_proj.weight": "fp8", "lm_head.weight": "fp4"},
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "mixed-precision",
                "ignore": ["lm_head", "re:mtp", "re:.*shared_expert", "re:.*linear_attn", "re:self_attn"],
                "config_groups": {
                    "a": group(["Linear"], num_bits=4, group_size=32),
                    "b": group(["model.layers.1.self_attn.o_proj", "Embedding"], num_bits=8, strategy="channel"),
                    "c": group([r"re:.*self_attn\."], num_bits=8, type="float"),
                },
            },
            in_layers(EXPERTS, "int4")
            | in_layers(ATTENTION, "fp8", ["layers.1"])
            | {"layers.1.mixer.o_proj.weight": "int8", "embed_tokens.weight": "int8"},
        ),
        (
            gptq_config(lm_head=True, dynamic={"-:.*attn.*": {}, "-:mtp": {}, "+:.*shared_expert": {"bits": 8}}),
            in_layers(EXPERTS, "int4") | in_layers(SHARED, "int8") | {"lm_head.weight": "int4"},
        ),
        (
            gptq_config(dynamic={"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}),
            in_layers(EXPERTS, "int4"),
        ),
        (
            gptq_config(block_name_to_quantize=LAYERS, modules_in_block_to_quantize=[["linear_attn.out_proj"]]),
            {"layers.0.mixer.out_proj.weight": "int4"},
        ),
        (
            gptq_config(
                quant_method="auto-round",
                block_name_to_quantize=f"{LAYERS}.0",
                extra_config={".*mlp.*": {"bits": 16}, f"{LAYERS}.0.mlp.shared_expert.down_proj": {"bits": 8}},
            ),
            in_layers(RECURRENT, "int4", ["layers.0"]) | {"layers.0.mlp.shared.down_proj.weight": "int8"},
        ),
        ({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}}, {}),
        ({"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8}}, {}),
    ],
)
def test_a_config_says_which_layers_are_narrow(tmp_path, settings, expected):
    assert narrow_numbers(configured(with_settings(tmp_path, settings), draft=True)) == expected


@pytest.mark.parametrize(
    ("file", "content", "number"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}, "fp8"),
        ("quantize_config.json", {"bits": 8, "group_size": -1}, "int8"),
    ],
)
def test_a_scheme_may_lie_in_a_file_of_its_own(tmp_path, file, content, number):
    (tmp_path / file).write_text(json.dumps(content))
    numbers = narrow_numbers(configured(write_model(tmp_path, family_config("nemotron_h_moe"))))
    assert set(numbers.values()) == {number} and "lm_head.weight" not in numbers


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        (gptq_config(), 1),
        (gptq_config(format="gptq_v2"), 2),
        (gptq_config(quant_method="auto-round", packing_format="auto_round:auto_gptq"), 1),
        (gptq_config(quant_method="auto-round", packing_format="auto_round"), 2),
    ],
)
def test_which_packings_store_zero_points_less_one(tmp_path, settings, version):
    assert [own.gptq_version for own in ModelFiles(with_settings(tmp_path, settings), None).quantization.schemes] == [
        version
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq quantization"),
        ({"load_in_4bit": True}, "bitsandbytes quantization"),
        ({"quant_method": "mxfp4"}, "mxfp4 quantization"),
        ({"group_size": 64, "bits": 4}, "mlx quantization"),
        ("fp4", "fp4 quantization"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 (e5m2)"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size must be"),
        ({"quant_method": "fp8", "modules_to_not_convert": [3]}, "modules_to_not_convert must be"),
        ({"quant_algo": "W4A16_AWQ"}, "modelopt W4A16_AWQ"),
        ({"quant_method": "modelopt", "quantization": {"quant_method": "modelopt", "bits": 4}}, "modelopt NONE"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "modelopt MXFP8"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": ["a"]}, "quantized_layers must map"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors quantization with no config_groups"),
        (compressed_config(num_bits=3), "int weights of 3 bits"),
        (compressed_config(num_bits=4, type="float", group_size=32), "MXFP4"),
        (compressed_config(type="float", group_size=32, scale_dtype="torch.uint8"), "MXFP8"),
        (compressed_config(type="float", symmetric=False), "zero points for float weights"),
        (compressed_config(strategy="token"), "the strategy token"),
        (compressed_config(strategy="group"), "group_size must be"),
        (compressed_config(["re:("], num_bits=8), "'(' is not a regular expression"),
        (compressed_config(num_bits=4) | {"format": "marlin-24"}, "the format marlin-24"),
        (compressed_config(num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_config(num_bits=4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (gptq_config(bits=3), "gptq quantization with 3 bits"),
        (gptq_config(dynamic={".*down": {"bits": 2}}), "2 bits"),
        (gptq_config(checkpoint_format="marlin"), "the format marlin"),
        (gptq_config(pack_dtype="int16"), "pack_dtype int16"),
        (gptq_config(rotation="hadamard"), "rotation"),
        (gptq_config(group_size="128"), "group_size must be"),
        (gptq_config(quant_method="auto-round", packing_format="auto_round:auto_awq"), "auto_round:auto_awq"),
        (gptq_config(quant_method="auto-round", data_type="mx_fp"), "mx_fp"),
    ],
)
def test_a_scheme_that_cannot_be_served_is_named(tmp_path, settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        LLM(with_settings(tmp_path, settings))


@pytest.mark.parametrize(("layout", "option"), [("fp8_block", "int8"), ("gptq_int8", "int8"), ("gptq", "fp8")])
def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path, layout, option):
    with pytest.raises(ValueError, match=f"quantization='{option}' is for a wide checkpoint.*Leave the option out"):
        LLM(with_settings(tmp_path, LAYOUTS[layout][0]), quantization=option)


def weight_bytes(model, **options):
    return LLM(model, enforce_eager=True, **SMALL, **options).stats().weight_bytes


def test_fp8_for_an_fp8_checkpoint_changes_nothing_and_random_weights_have_its_size(tmp_path):
    folder = write_family("qwen3_5_moe_fp8", tmp_path / "fp8")
    sizes = {weight_bytes(folder, **options) for options in ({}, {"quantization": "fp8"}, {"load_format": "dummy"})}
    assert sizes == {size_in_bytes(configured(folder))}
    assert sizes.pop() < size_in_bytes(configured(write_model(tmp_path, family_config("qwen3_5_moe")))) / 2


def test_from_the_hub_the_config_decides_before_the_download_and_the_headers_after_it(tmp_path, monkeypatch):
    folder = write_model(
        tmp_path, family_config("llama") | {"quantization_config": gptq_config()}, family_tensors("llama")
    )
    fetched = []

    def download(name, *, allow_patterns, **others):
        fetched.extend(allow_patterns)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(ValueError, match="too large for the device"):
        LLM("someone/model", hf_overrides={"intermediate_size": 10**11})
    assert not any(pattern.endswith("safetensors") for pattern in fetched)
    wide = write_model(tmp_path / "wide", family_config("llama"))
    assert weight_bytes("someone/model") == size_in_bytes(configured(wide))


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("fp8", "block", 128, 128),
        Scheme("fp4", "group", 16),
        Scheme("int4", "group", 32, zero_points=True, reordered=True),
        Scheme("int8", "channel"),
    ],
)
def test_random_weights_have_unit_gain_and_are_never_wide(monkeypatch, scheme):
    monkeypatch.setattr("hybridlm.layers.narrow_weight.round_like", lambda *_: pytest.fail("A wide matrix was made."))
    mlp = MLPConfig(256).build(64, np.float32)
    narrow(mlp.down_proj.weight, scheme.usual_format.describe((64, 256)), 1, "xla")
    randomize_weights(mlp, 0, find_group(1))
    entries = mlp.down_proj.weight.whole() * 256**0.5
    assert abs(entries.mean()) < 0.03 and abs(entries.std() - 1) < 0.05
