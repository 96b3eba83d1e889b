"""The least operations and bytes that a dense model's steps need."""

from argparse import Namespace
from typing import Any

from benchmarks.common import model_options
from hybridlm import LLM
from hybridlm.layers.attention import AttentionConfig
from hybridlm.layers.batch import PoolSizes
from hybridlm.layers.mlp import MLPConfig
from hybridlm.loading.model_files import ModelFiles
from hybridlm.loading.weights import parameters, size_in_bytes
from hybridlm.models.decoder import Decoder
from hybridlm.runner.device import find_device
from hybridlm.runner.sizing import pool_bytes


def open_dense(arguments: Namespace, **overrides: Any) -> tuple[LLM, Decoder]:
    """An engine that compiles only what it runs, and the shapes of its model."""
    with model_options(arguments) as options:
        config = ModelFiles(options["model"], *map(options.get, ("revision", "download_dir", "hf_overrides"))).config
        if not all(isinstance(mlp, MLPConfig) for mlp in config.mlps):
            raise SystemExit("The counts of operations and bytes hold for dense models only.")
        llm = LLM(**{**options, **overrides, "enforce_eager": True})
    return llm, Decoder(config, find_device().dtype(options.get("dtype", "auto")))


def prefill_operations(model: Decoder, tokens: int) -> int:
    """Of the products with weights alone, with logits for one token."""
    in_layers = sum(param.size for param in parameters(model.layers).values() if len(param.shape) == 2)
    return 2 * (tokens * in_layers + model.embed_tokens.weight.size)


def attention_operations(model: Decoder, tokens: int) -> int:
    """Two products for each query and each key that it may see."""
    width = sum(mixer.heads * mixer.head_size for mixer in model.config.mixers if isinstance(mixer, AttentionConfig))
    return 2 * width * tokens * (tokens + 1)


def decode_bytes(model: Decoder) -> int:
    """The weights once, and one state read and written. An embedding table that is not the head is hardly read."""
    unread = 0 if model.lm_head is None else size_in_bytes(model.embed_tokens)
    return size_in_bytes(model) - unread + 2 * pool_bytes(model, PoolSizes(slots=1))
