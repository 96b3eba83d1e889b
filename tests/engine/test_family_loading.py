"""The families' other layouts, their released sizes, quantization, and what is refused."""

import json
import re
import tracemalloc
from collections import defaultdict
from types import ModuleType

import jax
import numpy as np
import pytest

from hybridlm import LLM
from hybridlm.loading.fingerprint import fingerprint
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import load_weights, parameters, size_in_bytes
from hybridlm.models.decoder import Decoder
from hybridlm.runner.device import find_group
from tests.engine.support import assert_same_weights, decoder_shapes, released_shapes, stored_weights
from tests.families import family_config, family_tensors
from tests.model_table import DOCS_PAGE, table
from tests.tiny_model import long_memory_tensors, tiny_config, write_model


def loaded(folder, devices=1):
    files = ModelFiles(folder, None)
    model = Decoder(files.config, "float32")
    load_weights(model, None, files, "auto", find_group(devices))
    return model


def fused(tensors):
    """With one tensor for all the experts of a layer, and the names that transformers 5 uses in memory."""
    result, stacks = {}, defaultdict(dict)
    for name, values in tensors.items():
        name = name.replace("backbone.", "model.").replace("router.layer.", "router.")
        name = name.replace("moe.input_linear.weight", "moe.experts.gate_up_proj")
        name = name.replace("moe.output_linear.weight", "moe.experts.down_proj")
        if match := re.fullmatch(r"(.*experts\.)(\d+)\.(\w+)\.weight", name):
            stacks[match[1] + match[3]][int(match[2])] = values
        else:
            result[name] = values
    result |= {name: np.stack([stack[index] for index in range(len(stack))]) for name, stack in stacks.items()}
    for name in [name for name in result if name.endswith("experts.gate_proj")]:
        halves = result.pop(name), result.pop(name.replace("gate_proj", "up_proj"))
        result[name.replace("gate_proj", "gate_up_proj")] = np.concatenate(halves, axis=1)
    return result


@pytest.mark.parametrize("family", ["qwen3_next", "granite_moe", "nemotron_h_moe"])
def test_fused_and_split_experts_are_the_same_model(family_model, tmp_path, family):
    tensors = fused(family_tensors(family))
    assert tensors.keys() != family_tensors(family).keys()
    assert_same_weights(write_model(tmp_path, family_config(family), tensors), family_model(family))


@pytest.mark.parametrize(
    ("family", "rewritten"),
    [
        ("granite", {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": "auto"}),
        ("granite_moe", {"rope_theta": 5, "rope_parameters": {"rope_type": "default", "rope_theta": 1000}}),
        ("nemotron_h", {"time_step_limit": [0, {"__float__": "Infinity"}], "n_groups": 1, "mamba_n_groups": 2}),
        ("nemotron_h", {"head_dim": None, "attention_head_dim": 32}),
        ("llama", {"head_dim": None, "rope_interleaved": False, "layer_types": ["full_attention"] * 2}),
        ("qwen3_next", {"output_gate_type": "swish"}),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "full_attention"], "hybrid_override_pattern": None}),
    ],
)
def test_other_spellings_of_a_config(family, rewritten):
    config = family_config(family)
    assert decoder_shapes(config | rewritten, "float32").config == decoder_shapes(config, "float32").config


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("Qwen/Qwen3.5-35B-A3B", 34_660_610_688),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", 79_674_391_296),
        ("ibm-granite/granite-4.0-h-350m", 340_332_224),
        ("ibm-granite/granite-4.0-h-tiny", 6_939_037_248),
        ("nvidia/NVIDIA-Nemotron-Nano-9B-v2", 8_888_227_328),
        ("nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16", 120_668_707_840),
    ],
)
def test_the_released_sizes_are_those_that_transformers_builds(name, count):
    assert sum(param.size for param in parameters(released_shapes(name, "bfloat16")[0]).values()) == count


def test_the_docs_list_the_memory_that_the_engine_plans():
    assert table() in DOCS_PAGE.read_text()


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "qwen3_next",
            {"num_experts_per_tok": 13},
            "num_experts_per_tok in config.json must be an integer from 1 to 12",
        ),
        ("qwen3_next", {"mlp_only_layers": 3}, "mlp_only_layers"),
        ("granite", {"mamba_proj_bias": True}, "mamba_proj_bias=True"),
        ("granite", {"mamba_d_head": 64}, "mamba_d_head=64"),
        ("granite", {"mamba_d_state": 16}, "mamba_d_state in config.json is 16"),
        ("granite", {"mamba_n_groups": 5}, "mamba_n_groups"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("granite_moe", {"rope_scaling": {"type": "yarn"}}, "type='yarn'"),
        ("nemotron_h", {"mamba_head_dim": 72}, "mamba_head_dim in config.json is 72"),
        ("nemotron_h", {"hybrid_override_pattern": "M?*"}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": None}, "hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [1, 0]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act='gelu'"),
        ("nemotron_h", {"sliding_window": 512}, "sliding_window=512"),
        ("nemotron_h", {"mamba_proj_bias": True}, "mamba_proj_bias=True"),
        ("granite", {"normalization_function": "layernorm"}, "normalization_function"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"mlp_bias": True}, "mlp_bias=True"),
        ("llama", {"sliding_window": 64}, "sliding_window=64"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved=True"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"is_causal": False}, "is_causal=False"),
        ("qwen3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("nemotron_h_moe", {"topk_group": 5}, "topk_group"),
    ],
)
def test_a_config_that_cannot_be_served_is_named(tmp_path, family, change, message):
    with pytest.raises(ValueError, match=message):
        LLM(write_model(tmp_path, family_config(family) | change), load_format="dummy")


def test_leftovers_that_say_nothing_are_ignored(tmp_path):
    config = tiny_config(type="llm", mrope_section=[1, 1, 2]) | {"quantization": "none"}
    for name in ("rope_type", "mrope_section"):
        del config["text_config"]["rope_parameters"][name]
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": None}}))
    files = ModelFiles(write_model(tmp_path, config), None)
    assert (files.quantization, files.config.mixers[1].rotary_sections) == (None, (11, 11, 10))


EXPERT = "model.language_model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, tensors: tensors.pop(EXPERT), rf"{EXPERT} is missing"),
        (lambda _, tensors: tensors.pop(f"{EXPERT}_scale_inv"), rf"{EXPERT}_scale_inv is missing"),
        (lambda config, _: config["quantization_config"].update(weight_block_size=[32, 16]), "scale_inv has shape"),
        (lambda config, _: config.pop("quantization_config"), "is stored as F8_E4M3"),
    ],
)
def test_a_bad_fp8_tensor_is_named(tmp_path, change, message):
    config, tensors = family_config("qwen3_5_moe_fp8"), family_tensors("qwen3_5_moe_fp8")
    change(config, tensors)
    with pytest.raises(ValueError, match=message):
        stored_weights(write_model(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granite", {"residual_multiplier": 0.5}),
        ("granite", {"attention_multiplier": 0.5}),
        ("granite_moe", {"time_step_limit": [0, 1]}),
        ("qwen3_next", {"num_experts_per_tok": 2}),
    ],
)
def test_a_setting_that_changes_the_states_changes_the_fingerprint(family_model, tmp_path, family, change):
    other = write_model(tmp_path, family_config(family) | change, family_tensors(family))
    assert fingerprint(loaded(other)) != fingerprint(loaded(family_model(family)))


def test_loading_holds_one_tensor_at_a_time_on_the_host(tmp_path):
    config = tiny_config(
        num_hidden_layers=16, layer_types=["full_attention"] * 16, num_attention_heads=4, intermediate_size=4096
    )
    folder = write_model(tmp_path, config, long_memory_tensors(config))
    tracemalloc.start()
    try:
        model = loaded(folder, min(2, jax.local_device_count()))
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - after < size_in_bytes(model) / 10


def test_the_example_of_a_family_in_the_docs_loads(tmp_path, monkeypatch):
    family = ModuleType("example")
    exec(re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text(), re.S)[-1], vars(family))
    monkeypatch.setattr("hybridlm.loading.model_files.FAMILIES", [family])
    sizes = {"n_groups": 1, "num_heads": 12, "state_size": 64, "head_dim": 32, "conv_kernel": 4, "num_hidden_layers": 1}
    tensors = family_tensors("granite")
    for name, shape in {"gate": (160, 128), "up": (160, 128), "down": (128, 160)}.items():
        tensors[f"model.layers.0.mlp.{name}_proj.weight"] = np.ones(shape, np.float32)
    config = family_config("granite") | sizes | {"model_type": "example"}
    weights = stored_weights(write_model(tmp_path, config, tensors))
    assert (weights["layers.0.mixer.in_proj_dt.weight"] == tensors["model.layers.0.mamba.in_proj.weight"][-12:]).all()
