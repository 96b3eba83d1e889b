"""The wide models from which the makers' tools write the quantized test checkpoints. No JAX: the recorder uses it.

They are smaller than those of tests/families, as their quantized tensors are committed. Experts are one tensor each,
as in the quantized releases.
"""

import numpy as np

from tests.families import configs, weights
from tests.tiny_model import draft_tensors, long_memory_tensors, tiny_config, write_model, write_shards
from tests.vision_model import tiny_vision_config, tower_tensors

_QWEN = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}


def _with_tower(config):
    """The makers' tools give the released names only to a whole model. The tower stays wide, and is not loaded."""
    tower = {"model_type": config["model_type"], "out_hidden_size": config["text_config"]["hidden_size"]}
    return config | {"vision_config": tiny_vision_config()["vision_config"] | tower}


def _dense(**sizes):
    config = _with_tower(tiny_config(**_QWEN | _LAYERS | sizes))
    return config, long_memory_tensors(config) | draft_tensors(config) | tower_tensors(config)


def _dense_128():
    """Wide enough for groups of 128. Two devices get a whole group of the MLP, and half a group of the mixers."""
    return _dense(hidden_size=128, intermediate_size=256, num_attention_heads=2, head_dim=64)


def _moe():
    config = configs.qwen3_5_moe()
    config["text_config"] |= _QWEN | _EXPERTS
    del config["text_config"]["intermediate_size"]
    config = _with_tower(config)
    tensors = weights.qwen3_5_moe(np.random.RandomState(1), config, fused=False)
    return config, tensors | weights.qwen_draft(config) | tower_tensors(config)


def _next():
    config = configs.qwen3_next() | _QWEN | _EXPERTS | {"intermediate_size": 64}
    return config, weights.qwen3_next(np.random.RandomState(1), config)


def _nemotron():
    config = configs.nemotron_h_moe() | {
        "hybrid_override_pattern": "ME*-",
        "num_attention_heads": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "n_groups": 2,
        "n_routed_experts": 8,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "intermediate_size": 64,
    }
    return config, weights.nemotron(np.random.RandomState(1), config)


def _text_only(config, tensors):
    """For GPTQModel, which needs torchvision to open a model with a tower."""
    architectures = [name.replace("ConditionalGeneration", "CausalLM") for name in config["architectures"]]
    text = config["text_config"] | {"architectures": architectures, "tie_word_embeddings": False}
    return text, {key.replace("language_model.", ""): values for key, values in tensors.items() if "visual" not in key}


_MODELS = {
    "qwen3_5": _dense,
    "qwen3_5_128": _dense_128,
    "qwen3_5_128_text": lambda: _text_only(*_dense_128()),
    "qwen3_5_moe": _moe,
    "qwen3_5_moe_text": lambda: _text_only(*_moe()),
    "qwen3_next": _next,
    "nemotron_h": _nemotron,
}


def wide_model(name):
    """Its config and tensors. Matrices, rows and columns differ in gain, so that a scale in the wrong place shows."""
    config, tensors = _MODELS[name]()
    rng = np.random.RandomState(2)
    for key, values in tensors.items():
        if values.ndim == 2:
            rows, columns = values.shape
            gains = rng.uniform(0.6, 1.3) * rng.uniform(0.5, 1.4, (rows, 1))
            gains = gains * rng.uniform(0.5, 1.4, -(-columns // 16)).repeat(16)[:columns]
            tensors[key] = (values.astype(np.float64) * gains).astype(values.dtype)
    return config, tensors


def write_wide_model(name, folder, replaced=None):
    config, tensors = wide_model(name)
    return write_shards(write_model(folder, config), tensors | (replaced or {}), 1)
