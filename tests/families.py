"""Writes a tiny checkpoint of each model family, with the tensor names and config keys of the released files.

No JAX: the script that records transformers' outputs uses it. As in tests/checkpoints.py, the weights have a long
memory. Every checkpoint splits over 2 and 4 devices, though most have fewer than 4 KV heads, key heads or groups.
"""

import math

import ml_dtypes
import numpy as np

from tests.checkpoints import (
    CONFIG_EOS,
    long_memory_tensors,
    random_matrix,
    random_norm,
    tiny_config,
    write_checkpoint,
    write_shards,
)
from tests.vision_checkpoint import END_OF_TEXT, VOCAB_SIZE, tiny_vision_config, tower_tensors, write_vision_checkpoint

FAMILIES = ("qwen3_5_moe", "qwen3_next", "granite", "granite_moe", "nemotron_h", "nemotron_h_moe", "qwen3_5_moe_fp8")
WITHOUT_STATE = ("llama", "qwen3")
# Each is a family with its `hf_overrides`, which are spelled as model cards and older files do.
VARIANTS = {
    "llama_linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "qwen3_yarn": (
        "qwen3",
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}},
    ),
    "qwen3_5_sigmoid": ("qwen3_5_moe", {"text_config": {"output_gate_type": "sigmoid"}}),
    "qwen3_5_yarn": (
        "qwen3_5_moe",
        {
            "text_config": {
                "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1000}
            }
        },
    ),
}

_COMMON = {"vocab_size": 256, "max_position_embeddings": 8192, "eos_token_id": CONFIG_EOS, "torch_dtype": "bfloat16"}
_QWEN3_5_PREFIX = "model.language_model."
_FP8_BLOCK = (16, 32)  # not square, so that a transposed grid of scales shows


def family_config(name):
    return _RECIPES[name][0]()


def family_tensors(name):
    config, tensors, seed = _RECIPES[name]
    return tensors(np.random.RandomState(seed), config())


def write_family(name, folder):
    config, tensors = family_config(name), family_tensors(name)
    if "text_config" in config:
        return write_checkpoint(folder, config, tensors)
    if name == "qwen3_next":
        tensors["mtp.fc.weight"] = np.zeros((4, 4), ml_dtypes.bfloat16)  # stands in for the draft head
    return write_shards(write_checkpoint(folder, config), tensors)


def write_vision_moe(folder):
    config = tiny_vision_config() | _qwen3_5_moe_config(vocab_size=VOCAB_SIZE, eos_token_id=END_OF_TEXT)
    config["vision_config"].update(model_type="qwen3_5_moe", out_hidden_size=config["text_config"]["hidden_size"])
    decoder = _qwen3_5_moe_tensors(np.random.RandomState(2), config)
    return write_vision_checkpoint(folder, config, decoder | tower_tensors(config))


def _qwen3_5_moe_config(**overrides):
    config = tiny_config(
        model_type="qwen3_5_moe_text",
        hidden_size=96,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=12,
        linear_num_key_heads=2,
        linear_num_value_heads=12,
        num_experts=8,
        num_experts_per_tok=3,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=32,
        mlp_only_layers=[],
        **overrides,
    )
    del config["text_config"]["intermediate_size"]
    return config | {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}


def _qwen3_5_moe_fp8_config():
    kept = ["linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"]
    kept = [f"layers.0.{module}" for module in kept] + ["embed_tokens"]
    kept += [f"layers.{index}.mlp.{module}" for index in range(2) for module in ("gate", "shared_expert_gate")]
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_FP8_BLOCK),
        "modules_to_not_convert": ["lm_head", *(_QWEN3_5_PREFIX + module for module in kept), "mtp.fc"],
    }
    return _qwen3_5_moe_config() | {"quantization_config": quantization}


def _qwen3_next_config():
    """The release is older than `layer_types` and `rope_parameters`."""
    return _COMMON | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "tie_word_embeddings": False,
        "hidden_size": 64,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "rope_theta": 1000,
        "rope_scaling": None,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 12,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 64,
        "linear_conv_kernel_dim": 4,
        "intermediate_size": 96,
        "mlp_only_layers": [0],
        "decoder_sparse_step": 1,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 80,
    }


def _granite_config():
    """The embeddings' multiplier is far below the released 12, or the tied head would only repeat the last token."""
    return _COMMON | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "tie_word_embeddings": True,
        "hidden_size": 128,
        "hidden_act": "silu",
        "normalization_function": "rmsnorm",
        "rms_norm_eps": 1e-5,
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "attention_bias": False,
        "position_embedding_type": "nope",
        "rope_theta": 10_000,
        "rope_scaling": None,
        "mamba_expand": 3,
        "mamba_n_heads": 12,
        "mamba_d_head": 32,
        "mamba_d_state": 64,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_chunk_size": 64,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "intermediate_size": 160,  # unused without experts, and unlike the shared width so that a mix-up shows
        "shared_intermediate_size": 96,
    }


def _granite_moe_config():
    """4 divides neither MLP width."""
    return _granite_config() | {
        "embedding_multiplier": 2,
        "logits_scaling": 1.25,
        "num_key_value_heads": 1,
        "position_embedding_type": "rope",
        "rope_theta": 1000,
        "mamba_n_heads": 8,
        "mamba_d_head": 48,
        "mamba_d_state": 32,
        "time_step_limit": [0.15, 0.6],
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 42,
        "shared_intermediate_size": 90,
    }


def _nemotron_h_config():
    """As in the releases, `expand` does not give the width of the Mamba layers."""
    return _COMMON | {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "tie_word_embeddings": False,
        "hidden_size": 64,
        "layer_norm_epsilon": 1e-5,
        "residual_in_fp32": False,
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M-*",
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "attention_bias": False,
        "sliding_window": None,
        "expand": 2,
        "mamba_num_heads": 12,
        "mamba_head_dim": 80,
        "ssm_state_size": 32,
        "n_groups": 2,
        "conv_kernel": 4,
        "chunk_size": 64,
        "mamba_hidden_act": "silu",
        "mamba_proj_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, math.inf],
        "time_step_min": 0.001,
        "time_step_max": 0.1,
        "time_step_floor": 0.0001,
        "intermediate_size": 96,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
    }


def _nemotron_h_moe_config():
    """Like Nemotron 3 Nano, it has no `time_step_limit`, and names a rotary base that its attention does not use."""
    config = _nemotron_h_config()
    del config["time_step_limit"]
    return config | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*E",
        "num_key_value_heads": 2,
        "rope_theta": 10_000,
        "partial_rotary_factor": 1.0,
        "mamba_head_dim": 16,
        "ssm_state_size": 64,
        "n_groups": 4,
        "use_conv_bias": False,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "moe_latent_size": 32,
        "moe_intermediate_size": 48,
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 80,
    }


def _llama_config():
    """Three heads share a KV head, as in SmolLM2. The scaling keeps some pairs, slows some, and blends the others."""
    return _COMMON | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "tie_word_embeddings": False,
        "hidden_size": 384,
        "rms_norm_eps": 1e-5,
        "num_hidden_layers": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "intermediate_size": 96,
        "rope_theta": 1000,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    }


def _qwen3_config():
    return _llama_config() | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rope_scaling": None,
        "use_sliding_window": False,
        "sliding_window": 16,
    }


def _under(prefix, tensors):
    return {prefix + name: values for name, values in tensors.items()}


def _bfloat16(values):
    return values.astype(ml_dtypes.bfloat16)


def _scale(rng, size):
    return _bfloat16(random_norm(rng, size, centre=1))


def _mlp(rng, hidden, width, *, gated):
    inputs = ("gate_proj", "up_proj") if gated else ("up_proj",)
    tensors = {f"{name}.weight": random_matrix(rng, width, hidden) for name in inputs}
    return tensors | {"down_proj.weight": random_matrix(rng, hidden, width)}


def _attention(rng, config, head):
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    return {
        "q_proj.weight": random_matrix(rng, heads * head, hidden),
        "k_proj.weight": random_matrix(rng, kv_heads * head, hidden),
        "v_proj.weight": random_matrix(rng, kv_heads * head, hidden),
        "o_proj.weight": random_matrix(rng, hidden, heads * head),
    }


def _time_step_bias(rng, heads):
    """Different for each head, so that a device that takes another's share shows."""
    return _bfloat16(rng.uniform(-1.5, -0.5, heads))


def _mamba(rng, hidden, heads, head, state, groups, conv_width, conv_bias):
    width = heads * head
    channels = width + 2 * groups * state
    tensors = {
        "in_proj.weight": random_matrix(rng, width + channels + heads, hidden),
        "conv1d.weight": random_matrix(rng, channels, 1, conv_width),
        "A_log": _bfloat16(np.log(rng.permutation(np.geomspace(0.001, 1, heads)))),
        "dt_bias": _time_step_bias(rng, heads),
        "D": _bfloat16(rng.uniform(0.5, 2, heads)),
        "norm.weight": _scale(rng, width),
        "out_proj.weight": random_matrix(rng, hidden, width),
    }
    if conv_bias:
        # Mostly negative, which centres SiLU's output. Otherwise the slow heads fill with its mean, whatever the text.
        tensors["conv1d.bias"] = _bfloat16(rng.uniform(-1, 0.2, channels))
    return tensors


def _qwen_experts(rng, text, *, fused):
    hidden, width, count = text["hidden_size"], text["moe_intermediate_size"], text["num_experts"]
    tensors = {
        "gate.weight": random_matrix(rng, count, hidden),
        "shared_expert_gate.weight": random_matrix(rng, 1, hidden),
        **_under("shared_expert.", _mlp(rng, hidden, text["shared_expert_intermediate_size"], gated=True)),
    }
    experts = [_mlp(rng, hidden, width, gated=True) for _ in range(count)]
    if fused:
        gate, up, down = (np.stack([expert[name] for expert in experts]) for name in experts[0])
        return tensors | {"experts.gate_up_proj": np.concatenate([gate, up], axis=1), "experts.down_proj": down}
    for index, expert in enumerate(experts):
        tensors |= _under(f"experts.{index}.", expert)
    return tensors


def _qwen_tensors(rng, text, prefix, *, fused):
    """A dense Qwen3.5 whose MLPs give way to experts."""
    dense = {"text_config": {"intermediate_size": 1} | text, "tie_word_embeddings": False}
    tensors = long_memory_tensors(dense, prefix)
    for index, kind in enumerate(text["layer_types"]):
        layer = f"{prefix}layers.{index}."
        if kind == "linear_attention":
            tensors[f"{layer}linear_attn.dt_bias"] = _time_step_bias(rng, text["linear_num_value_heads"])
        if index not in text["mlp_only_layers"]:
            tensors = {name: values for name, values in tensors.items() if not name.startswith(f"{layer}mlp.")}
            tensors |= _under(f"{layer}mlp.", _qwen_experts(rng, text, fused=fused))
    return tensors


def _qwen3_5_moe_tensors(rng, config, *, fused=True):
    return _qwen_tensors(rng, config["text_config"], _QWEN3_5_PREFIX, fused=fused)


def _qwen3_5_moe_fp8_tensors(rng, config):
    """Each block gets a gain of its own, so that the scales differ by up to 16 times. They are bfloat16 as released."""
    tensors = _qwen3_5_moe_tensors(np.random.RandomState(_RECIPES["qwen3_5_moe"][2]), config, fused=False)
    kept = {f"{module}.weight" for module in config["quantization_config"]["modules_to_not_convert"]}
    for name in [name for name, values in tensors.items() if values.ndim == 2 and name not in kept]:
        rows, columns = shape = tensors[name].shape
        blocks = tensors[name].astype(np.float64).reshape(rows // _FP8_BLOCK[0], _FP8_BLOCK[0], -1, _FP8_BLOCK[1])
        peaks = np.abs(blocks).max(axis=(1, 3), keepdims=True)
        gains = 2 ** rng.uniform(-3, 1, (rows // _FP8_BLOCK[0], columns // _FP8_BLOCK[1]))
        tensors[name] = (blocks / peaks * 448).astype(ml_dtypes.float8_e4m3fn).reshape(shape)
        tensors[f"{name}_scale_inv"] = _bfloat16(gains * peaks[:, 0, :, 0] / 448)
    return tensors


def _qwen3_next_tensors(rng, config):
    """Rows are drawn alike, so stacking the separate projections gives as good a fused one as interleaving them."""
    text = config | {"layer_types": ["linear_attention", "full_attention"]}
    tensors = _qwen_tensors(rng, text, "model.", fused=False)
    for parts in (("qkv", "z"), ("b", "a")):
        name = "model.layers.0.linear_attn.in_proj_{}.weight".format
        tensors[name("".join(parts))] = np.concatenate([tensors.pop(name(part)) for part in parts])
    return tensors


def _granite_tensors(rng, config):
    hidden, experts = config["hidden_size"], config["num_local_experts"]

    def mlp(width, *count):
        return {
            "input_linear.weight": random_matrix(rng, *count, 2 * width, hidden),
            "output_linear.weight": random_matrix(rng, *count, hidden, width),
        }

    tensors = {"embed_tokens.weight": random_matrix(rng, config["vocab_size"], hidden)}
    for index, kind in enumerate(config["layer_types"]):
        layer = {f"{name}_layernorm.weight": _scale(rng, hidden) for name in ("input", "post_attention")}
        if kind == "mamba":
            keys = ("n_heads", "d_head", "d_state", "n_groups", "d_conv", "conv_bias")
            layer |= _under("mamba.", _mamba(rng, hidden, *(config[f"mamba_{key}"] for key in keys)))
        else:
            layer |= _under("self_attn.", _attention(rng, config, hidden // config["num_attention_heads"]))
        layer |= _under("shared_mlp.", mlp(config["shared_intermediate_size"]))
        if experts:
            layer |= _under("block_sparse_moe.", mlp(config["intermediate_size"], experts))
            layer["block_sparse_moe.router.layer.weight"] = random_matrix(rng, experts, hidden)
        tensors |= _under(f"layers.{index}.", layer)
    return _under("model.", tensors | {"norm.weight": _scale(rng, hidden)})


def _llama_tensors(rng, config):
    hidden = config["hidden_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    tensors = {"embed_tokens.weight": random_matrix(rng, config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        layer = {f"{name}_layernorm.weight": _scale(rng, hidden) for name in ("input", "post_attention")}
        layer |= _under("self_attn.", _attention(rng, config, head))
        if config["model_type"] == "qwen3":
            layer |= {f"self_attn.{name}_norm.weight": _scale(rng, head) for name in "qk"}
        layer |= _under("mlp.", _mlp(rng, hidden, config["intermediate_size"], gated=True))
        tensors |= _under(f"layers.{index}.", layer)
    tensors = _under("model.", tensors | {"norm.weight": _scale(rng, hidden)})
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = random_matrix(rng, config["vocab_size"], hidden)
    return tensors


def _nemotron_experts(rng, config):
    hidden, latent, count = config["hidden_size"], config["moe_latent_size"], config["n_routed_experts"]
    tensors = {
        "gate.weight": random_matrix(rng, count, hidden),
        # In float32, which transformers keeps it in whatever the dtype of the model.
        "gate.e_score_correction_bias": rng.uniform(-0.15, 0.15, count).astype(np.float32),
        "fc1_latent_proj.weight": random_matrix(rng, latent, hidden),
        "fc2_latent_proj.weight": random_matrix(rng, hidden, latent),
        **_under("shared_experts.", _mlp(rng, hidden, config["moe_shared_expert_intermediate_size"], gated=False)),
    }
    for index in range(count):
        tensors |= _under(f"experts.{index}.", _mlp(rng, latent, config["moe_intermediate_size"], gated=False))
    return tensors


def _nemotron_tensors(rng, config):
    hidden = config["hidden_size"]
    mamba_keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel", "use_conv_bias")
    mixers = {
        "M": lambda: _mamba(rng, hidden, *(config[key] for key in mamba_keys)),
        "*": lambda: _attention(rng, config, config["head_dim"]),
        "-": lambda: _mlp(rng, hidden, config["intermediate_size"], gated=False),
        "E": lambda: _nemotron_experts(rng, config),
    }
    tensors = {"embeddings.weight": random_matrix(rng, config["vocab_size"], hidden)}
    for index, kind in enumerate(config["hybrid_override_pattern"]):
        tensors[f"layers.{index}.norm.weight"] = _scale(rng, hidden)
        tensors |= _under(f"layers.{index}.mixer.", mixers[kind]())
    tensors["norm_f.weight"] = _scale(rng, hidden)
    return _under("backbone.", tensors) | {"lm_head.weight": random_matrix(rng, config["vocab_size"], hidden)}


# With these seeds, no recorded prompt comes near a tie between tokens or experts, and no answer has the end token.
_RECIPES = {
    "qwen3_5_moe": (_qwen3_5_moe_config, _qwen3_5_moe_tensors, 2),
    "qwen3_next": (_qwen3_next_config, _qwen3_next_tensors, 7),
    "granite": (_granite_config, _granite_tensors, 4),
    "granite_moe": (_granite_moe_config, _granite_tensors, 5),
    "nemotron_h": (_nemotron_h_config, _nemotron_tensors, 2),
    "nemotron_h_moe": (_nemotron_h_moe_config, _nemotron_tensors, 10),
    "qwen3_5_moe_fp8": (_qwen3_5_moe_fp8_config, _qwen3_5_moe_fp8_tensors, 4),
    "llama": (_llama_config, _llama_tensors, 3),
    "qwen3": (_qwen3_config, _llama_tensors, 4),
}
