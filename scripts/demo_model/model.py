"""The demo model's shape, its initial weights and its files."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from scripts.demo_model.catalog import ATTRIBUTES
from scripts.demo_model.dialogues import END_OF_TEXT, END_OF_TURN
from scripts.demo_model.tokenizer import MAX_LENGTH


def make_config(tokenizer: Any) -> Any:
    return Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        # As in the released models, the embedding has more rows than the tokenizer has entries.
        vocab_size=(len(tokenizer) // 128 + 1) * 128,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        max_position_embeddings=MAX_LENGTH,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
        tie_word_embeddings=True,
        eos_token_id=tokenizer.convert_tokens_to_ids(END_OF_TEXT),
    )


def make_model(tokenizer: Any) -> Any:
    """An untrained float32 model, drawn from torch's global generator.

    From transformers' default weights, a run this short learns each attribute's possible values but not to read the
    listing. These weights start near a solution: attend to a token of the kind wanted, and repeat it.
    """
    model: Any = Qwen3_5ForCausalLM(make_config(tokenizer))
    with torch.no_grad():
        _init_embedding(model.model.embed_tokens.weight, tokenizer)
        # Embeddings of unit size outweigh the layers' outputs, and the final norm (1 + w) scales the logits back.
        model.model.norm.weight.fill_(-0.88)
        for layer in model.model.layers:
            if hasattr(layer, "linear_attn"):
                _init_gated_delta(layer.linear_attn)
            else:
                _init_attention(layer.self_attn)
    return model


def _init_embedding(weight: torch.Tensor, tokenizer: Any) -> None:
    """Spellings of one word ("red", " red", "Red") start close together, as do the values of one attribute."""
    width = weight.shape[1]
    words: defaultdict[str, torch.Tensor] = defaultdict(lambda: torch.randn(width))
    for attribute in ATTRIBUTES:
        kind = torch.randn(width)
        for value in filter(str.isalpha, attribute.values):
            words[value.lower()] = 0.6 * kind + 0.8 * torch.randn(width)
    weight.normal_()
    for token in range(len(tokenizer)):
        text = tokenizer.decode([token])
        if text.strip().isalpha():
            weight[token] = 0.9 * words[text.strip().lower()] + 0.4 * weight[token]


def _init_gated_delta(mixer: Any) -> None:
    """The heads remember 2 to 200 tokens; by default they forget within one or two."""
    mixer.A_log.zero_()
    mixer.dt_bias.copy_(torch.logspace(-0.3, -2.3, len(mixer.dt_bias)).expm1().log())
    mixer.conv1d.weight.uniform_(-0.5, 0.5)


def _init_attention(attention: Any) -> None:
    """The output projection undoes the value projection, so each head passes on the token that it attends to."""
    torch.nn.init.orthogonal_(attention.v_proj.weight)
    per_head = attention.v_proj.weight.unflatten(0, (-1, attention.head_dim))
    per_head = per_head.repeat_interleave(attention.num_key_value_groups, dim=0)
    attention.o_proj.weight.copy_(2 * per_head.flatten(0, 1).T)


def write_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Rounds `model` to bfloat16 in place and writes it."""
    stops = tokenizer.convert_tokens_to_ids([END_OF_TURN, END_OF_TEXT])
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=tokenizer.pad_token_id)
    model.to(torch.bfloat16).save_pretrained(folder)
