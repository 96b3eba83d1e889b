"""A dense Qwen3.5 model as a float32 GGUF file. Its vocabulary is made up, as the prompts are token ids."""

from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.gated_delta import GatedDeltaConfig
from hybridlm.layers.mlp import MLPConfig
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import read_weights
from hybridlm.models.decoder import Decoder, DecoderConfig

_NAMES = MappingProxyType(
    {
        "embed_tokens.weight": "token_embd.weight",
        "norm.weight": "output_norm.weight",
        "lm_head.weight": "output.weight",
        "input_layernorm.weight": "attn_norm.weight",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
        **{f"mixer.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
        **{f"mixer.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
        "mixer.o_proj.weight": "attn_output.weight",
        "mixer.in_proj_qkv.weight": "attn_qkv.weight",
        "mixer.in_proj_z.weight": "attn_gate.weight",
        "mixer.in_proj_a.weight": "ssm_alpha.weight",
        "mixer.in_proj_b.weight": "ssm_beta.weight",
        "mixer.conv1d.weight": "ssm_conv1d.weight",
        "mixer.A_log": "ssm_a",
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.norm.weight": "ssm_norm.weight",
        "mixer.out_proj.weight": "ssm_out.weight",
    }
)


def write_gguf(folder: Path, path: Path) -> None:
    try:
        import gguf
    except ImportError:
        raise SystemExit("llama.cpp reads GGUF files. To write one, run: pip install gguf") from None
    files = ModelFiles(folder, None, None)
    writer = gguf.GGUFWriter(path, "qwen35", use_temp_file=True)
    _describe(writer, files.config)
    for name, _, stored in read_weights(Decoder(files.config, "float32"), None, files):
        block = ""
        if name.startswith("layers."):
            _, index, name = name.split(".", 2)
            block = f"blk.{index}."
        values = stored.astype(np.float32)
        if name == "mixer.A_log":
            values = -np.exp(values)
        elif name == "mixer.conv1d.weight":
            values = values[:, 0]
        elif name.endswith("norm.weight") and name != "mixer.norm.weight":
            values += 1
        writer.add_tensor(block + _NAMES[name], values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: DecoderConfig) -> None:
    (recurrent, mlp), (attention, _) = config.layers[0], config.layers[-1]
    if not (
        isinstance(recurrent, GatedDeltaConfig)
        and isinstance(attention, AttentionConfig)
        and isinstance(mlp, MLPConfig)
        and recurrent.key_heads == recurrent.value_heads  # llama.cpp orders grouped value heads differently
    ):
        raise SystemExit("llama.cpp is compared on dense Qwen3.5 with as many value heads as key heads, like the 0.8B.")
    writer.add_block_count(len(config.layers))
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(mlp.width)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_full_attention_interval(1 + config.mixers.index(attention))
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_size)
    writer.add_value_length(attention.head_size)
    writer.add_rope_dimension_count(attention.rotary_size)
    writer.add_rope_dimension_sections([*attention.rotary_sections, 0])
    writer.add_rope_freq_base(attention.rotary_base)
    writer.add_ssm_conv_kernel(recurrent.convolution_width)
    writer.add_ssm_state_size(recurrent.key_size)
    writer.add_ssm_group_count(recurrent.key_heads)
    writer.add_ssm_time_step_rank(recurrent.value_heads)
    writer.add_ssm_inner_size(recurrent.value_heads * recurrent.value_size)
    writer.add_tokenizer_model("llama")
    # Its tokenizer looks a line feed up among the byte tokens.
    writer.add_token_list(["<0x0A>", *(f"t{token}" for token in range(1, config.vocab_size))])
