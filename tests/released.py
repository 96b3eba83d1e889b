"""The configs of released models, cut down to the keys that decide shapes and mathematics. Standard library only.

The values come from copies and excerpts of the configs in public repositories, not from the hub. Where the excerpts of
one size leave out a setting that the rest of its family shares, such as a norm's epsilon, it has the family's.
"""

import math


def _qwen3_5(hidden, layers, heads, kv_heads, value_heads, *, tied=False, tower=(27, 1152, 4304), **mlp):
    model_type, name = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in mlp else ("qwen3_5", "Qwen3_5")
    return {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "image_token_id": 248_056,
        "video_token_id": 248_057,
        "vision_start_token_id": 248_053,
        "vision_end_token_id": 248_054,
        "text_config": {
            **_QWEN,
            **mlp,
            "model_type": f"{model_type}_text",
            "vocab_size": 248_320,
            "eos_token_id": 248_044,
            "hidden_size": hidden,
            "num_hidden_layers": layers,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "attention_bias": False,
            "attn_output_gate": True,
            "linear_num_value_heads": value_heads,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000_000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        },
        "vision_config": {
            **dict(zip(("depth", "hidden_size", "intermediate_size"), tower, strict=True)),
            "model_type": model_type,
            "out_hidden_size": hidden,
            "num_heads": 16,
            "num_position_embeddings": 2304,
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "deepstack_visual_indexes": [],
        },
    }


def _qwen_experts(count, active, width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": count, "num_experts_per_tok": active, **widths}


def _granite(hidden, heads, kv_heads, mamba_heads, mlp, multipliers=None, *, experts=None):
    count, active, width = experts or (0, 0, mlp)
    names = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
    return {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "eos_token_id": 100_257,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131_072,
        "hidden_size": hidden,
        "hidden_act": "silu",
        "normalization_function": "rmsnorm",
        "rms_norm_eps": 1e-5,
        **_granite_layers(40, attention=(5, 15, 25, 35)),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_bias": False,
        "position_embedding_type": "nope",
        "rope_theta": 10_000,
        "rope_scaling": None,
        "mamba_expand": 2,
        "mamba_n_heads": mamba_heads,
        "mamba_d_head": 2 * hidden // mamba_heads,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "num_local_experts": count,
        "num_experts_per_tok": active,
        "intermediate_size": width,
        "shared_intermediate_size": mlp,
        **(dict(zip(names, multipliers, strict=True)) if multipliers else {}),
    }


def _granite_layers(count, attention):
    kinds = ["attention" if index in attention else "mamba" for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


def _nemotron(pattern, hidden, heads, kv_heads, mamba_heads, mamba_head, mlp, context, **others):
    return {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "vocab_size": 131_072,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
        "max_position_embeddings": context,
        "hidden_size": hidden,
        "layer_norm_epsilon": 1e-5,
        "num_hidden_layers": len(pattern),
        "hybrid_override_pattern": pattern,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_bias": False,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": mamba_head,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "mamba_hidden_act": "silu",
        "mamba_proj_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "intermediate_size": mlp,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        **others,
    }


def _nemotron_3(pattern, hidden, mamba_heads, width, experts, active, scaling, **others):
    """They name a rotary base that their attention does not use."""
    return _nemotron(pattern, hidden, 32, 2, mamba_heads, 64, width, 262_144, **others) | {
        "head_dim": 128,
        "rope_theta": 10_000,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
        "expand": 2,
        "n_routed_experts": experts,
        "num_experts_per_tok": active,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": scaling,
        "moe_intermediate_size": width,
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 2 * width,
    }


_QWEN = {
    "max_position_embeddings": 262_144,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mlp_only_layers": [],
}

RELEASED = {
    "Qwen/Qwen3.5-2B": _qwen3_5(2048, 24, 8, 2, 16, tied=True, tower=(24, 1024, 4096), intermediate_size=6144),
    "Qwen/Qwen3.5-4B": _qwen3_5(2560, 32, 16, 4, 32, tied=True, tower=(24, 1024, 4096), intermediate_size=9216),
    "Qwen/Qwen3.5-27B": _qwen3_5(5120, 64, 24, 4, 48, intermediate_size=17_408),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5(2048, 40, 16, 2, 32, **_qwen_experts(256, 8, 512)),
    "Qwen/Qwen3.5-122B-A10B": _qwen3_5(3072, 48, 32, 2, 64, **_qwen_experts(256, 8, 1024)),
    "Qwen/Qwen3.5-397B-A17B": _qwen3_5(4096, 60, 32, 2, 64, **_qwen_experts(512, 10, 1024)),
    # From the config of the Thinking model. Excerpts of this one's agree with it.
    "Qwen/Qwen3-Next-80B-A3B-Instruct": {
        **_QWEN,
        **_qwen_experts(512, 10, 512),
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "vocab_size": 151_936,
        "eos_token_id": 151_645,
        "tie_word_embeddings": False,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10_000_000,
        "rope_scaling": None,
        "use_sliding_window": False,
        "linear_num_value_heads": 32,
        "intermediate_size": 5120,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    },
    "ibm-granite/granite-4.0-h-350m": _granite(768, 12, 4, 48, 2048, (12, 1 / 64, 0.246, 3))
    | _granite_layers(32, attention=(10, 13, 17, 27))
    | {"max_position_embeddings": 32_768},
    "ibm-granite/granite-4.0-h-micro": _granite(2048, 32, 8, 64, 8192, (12, 1 / 64, 0.22, 8)),
    "ibm-granite/granite-4.0-h-tiny": _granite(1536, 12, 4, 48, 1024, (12, 1 / 128, 0.22, 6), experts=(64, 6, 512)),
    # The excerpts of these two lack the multipliers, so only their shapes are the released ones.
    "ibm-granite/granite-4.0-h-1b": _granite(1536, 12, 4, 48, 4096),
    "ibm-granite/granite-4.0-h-small": _granite(4096, 32, 8, 128, 1536, experts=(72, 10, 768)),
    "nvidia/Nemotron-H-8B-Base-8K": _nemotron(
        "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
        *(4096, 32, 8, 128, 64, 21_504, 8192),
        attention_head_dim=128,
        expand=2,
    ),
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2": _nemotron(
        "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        *(4480, 40, 8, 128, 80, 15_680, 131_072),
        head_dim=128,
        time_step_limit=[0.0, math.inf],
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": _nemotron_3(
        "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", 2688, 64, 1856, 128, 6, 2.5
    ),
    # From the config of an NVFP4 copy, which declares its quantization in another file.
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": _nemotron_3(
        "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
        *(4096, 128, 2688, 512, 22, 5.0),
        moe_latent_size=1024,
        time_step_limit=[0.0, math.inf],
        num_nextn_predict_layers=1,
        mtp_hybrid_override_pattern="*E",
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rope_theta": 100_000,
    },
}
