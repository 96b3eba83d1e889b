"""Every engine option, declared once for `LLM`'s keywords and the command line's flags."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, Self

from hybridlm.inputs.validation import boolean, integer, number, unsupported
from hybridlm.speculation.config import SpeculativeConfig

# Options of other engines that we lack, each with the values that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "enable_lora": (False, None),
        "pipeline_parallel_size": (1,),
        "enable_chunked_prefill": (True, None),
        "tokenizer": (None,),
        "tokenizer_mode": ("auto",),
        "swap_space": (0,),
        "cpu_offload_gb": (0,),
        "disable_log_stats": (True, False),
    }
)
_MEDIA = ("image", "video", "audio")


def _option(default: Any, kind: Callable[[str], Any], help: str, **constraints: Any) -> Any:
    return field(default=default, metadata={"kind": kind, "help": help, **constraints})


def _json_object(name: str, value: object) -> dict[str, Any]:
    """A copy, as it would be read from a file."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, got {value!r}.")
    try:
        return dict(json.loads(json.dumps(dict(value))))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Options:
    """A default of None is fitted to the model and the device."""

    model: str | os.PathLike[str]
    revision: str | None = _option(None, str, "branch, tag or commit of a model on the hub")
    download_dir: str | None = _option(None, str, "where files from the hub are kept")
    seed: int = _option(0, int, "seeds requests that have no seed, and dummy weights", minimum=0)
    trust_remote_code: bool = _option(False, bool, "let the checkpoint's tokenizer run its own code")
    hf_overrides: Mapping[str, Any] | None = _option(None, json.loads, "keys to change in config.json, as JSON")
    generation_config: str = _option(
        "auto", str, "vllm ignores the sampling defaults in generation_config.json", choices=("auto", "vllm")
    )
    limit_mm_per_prompt: Mapping[str, int] | None = _option(
        None, json.loads, 'most items of each medium in a prompt, as JSON: {"image": 0}'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, json.loads, 'the sizes that images are scaled into, as JSON: {"max_pixels": 1048576}'
    )
    dtype: str = _option(
        "auto", str, "auto is bfloat16 on a GPU and float32 on a CPU", choices=("auto", "bfloat16", "float32")
    )
    quantization: str | None = _option(
        None, str, "round a wide model's weights while it loads; a quantized one needs none", choices=("int8", "fp8")
    )
    kv_cache_dtype: str = _option(
        "auto", str, "of the keys and values; auto is dtype, and fp8 is E4M3", choices=("auto", "fp8", "fp8_e4m3")
    )
    load_format: str = _option(
        "auto", str, "dummy makes random weights from config.json", choices=("auto", "safetensors", "orbax", "dummy")
    )
    kernel_backend: str = _option(
        "auto", str, "auto is pallas on an NVIDIA GPU, else xla", choices=("auto", "pallas", "xla")
    )
    tensor_parallel_size: int = _option(1, int, "devices that share the model", minimum=1)
    max_model_len: int | None = _option(None, int, "most tokens in a prompt and its answer", minimum=2)
    max_num_seqs: int | None = _option(None, int, "most sequences that run at once", minimum=1)
    max_num_batched_tokens: int | None = _option(None, int, "most tokens in one step", minimum=1)
    max_logprobs: int = _option(20, int, "largest `logprobs` that a request may ask for", minimum=0)
    gpu_memory_utilization: float = _option(0.9, float, "share of the GPU's memory for weights, pools and workspace")
    kv_cache_tokens: int | None = _option(None, int, "tokens whose keys and values the pool holds", minimum=2)
    num_snapshot_slots: int | None = _option(None, int, "recurrent states that the prefix cache holds", minimum=0)
    enable_prefix_caching: bool = _option(True, bool, "share prefixes between requests")
    enable_mamba_checkpoint: bool = _option(True, bool, "treat the marker as a checkpoint, not as text")
    mamba_checkpoint_token: str = _option("<|mamba_checkpoint|>", str, "the marker")
    mamba_save_last_snapshot: bool = _option(True, bool, "snapshot at the last stable boundary of each prompt")
    mamba_state_cache_interval: int = _option(2048, int, "a snapshot every N tokens; 0 is off", minimum=0)
    enable_linear_replayssm: bool = _option(False, bool, "decode from a ring of recent inputs")
    linear_replayssm_cache_len: int = _option(16, int, "the ring's length", minimum=1, maximum=64)
    speculative_config: Mapping[str, Any] | None = _option(
        None, json.loads, 'speculative decoding, as JSON: {"method": "ngram", "num_speculative_tokens": 4}'
    )
    host_cache_bytes: int = _option(0, int, "size of the host-memory tier", minimum=0)
    enforce_eager: bool = _option(False, bool, "skip the warm-up, and compile each program at its first use")
    compile_in_background: bool = _option(True, bool, "serve once a few programs are compiled, and the others follow")

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) or not os.fspath(self.model):
            raise ValueError(f"model must be a hub id, a folder or 'demo', got {self.model!r}.")
        for option in fields(self):
            name, value, rules = option.name, getattr(self, option.name), option.metadata
            if not rules or (value is None and option.default is None):
                continue
            if rules["kind"] is int:
                object.__setattr__(self, name, integer(name, value, rules["minimum"], rules.get("maximum")))
            elif rules["kind"] is bool:
                boolean(name, value)
            elif "choices" in rules and value not in rules["choices"]:
                raise ValueError(f"{name} must be one of {', '.join(rules['choices'])}, got {value!r}.")
            elif rules["kind"] is str and not (isinstance(value, str) and value):
                raise ValueError(f"{name} must be a non-empty string, got {value!r}.")
        if self.kv_cache_dtype == "fp8_e4m3":
            object.__setattr__(self, "kv_cache_dtype", "fp8")
        number("gpu_memory_utilization", self.gpu_memory_utilization, above=0, at_most=1)
        if not isinstance(self.limit_mm_per_prompt, Mapping | None):
            raise ValueError(f"limit_mm_per_prompt must map media to counts, got {self.limit_mm_per_prompt!r}.")
        for medium, count in (self.limit_mm_per_prompt or {}).items():
            if medium not in _MEDIA:
                raise unsupported("limit_mm_per_prompt key", str(medium), _MEDIA)
            integer(f"limit_mm_per_prompt[{medium!r}]", count, 0)
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise ValueError(f"mm_processor_kwargs must be a dict, got {self.mm_processor_kwargs!r}.")
        if self.hf_overrides is not None:
            object.__setattr__(self, "hf_overrides", _json_object("hf_overrides", self.hf_overrides) or None)
        if self.speculation is not None:
            object.__setattr__(self, "speculative_config", dict(self.speculative_config or {}))

    @property
    def speculation(self) -> SpeculativeConfig | None:
        return None if self.speculative_config is None else SpeculativeConfig.parse(self.speculative_config)

    @property
    def checkpoint_marker(self) -> str | None:
        """None if markers are off."""
        return self.mamba_checkpoint_token if self.enable_mamba_checkpoint else None

    @property
    def gpu_share(self) -> float | None:
        """None if the sizes that it would decide were given."""
        sized = self.kv_cache_tokens is not None and self.num_snapshot_slots is not None
        return None if sized else self.gpu_memory_utilization

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """As in vLLM, None leaves an option at its default, and so does `max_model_len=-1`."""
        known = [option.name for option in fields(cls)]
        given = {"model": keywords["model"]}
        for name, value in keywords.items():
            if name in _UNSUPPORTED:
                if value not in _UNSUPPORTED[name]:
                    raise ValueError(f"{name}={value!r} is not supported.")
            elif name == "mamba_cache_mode":
                raise ValueError("mamba_cache_mode is not supported: enable_prefix_caching covers it.")
            elif name not in known:
                raise unsupported("option", name, known)
            elif value is not None and (name, value) != ("max_model_len", -1):
                given[name] = value
        return cls(**given)
