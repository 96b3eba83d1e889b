"""Finds a checkpoint's quantization among its small files, and has its maker's reader read it."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from hybridlm.loading.quantization import compressed_tensors, fp8, gptq, modelopt
from hybridlm.loading.quantization.scheme import Quantization, UnsupportedError

KEYS = ("quantization_config", "quantization")
"""Of config.json. MLX and ModelOpt write the second."""
MODELOPT_FILE = "hf_quant_config.json"
GPTQ_FILE = "quantize_config.json"
FILES = (MODELOPT_FILE, GPTQ_FILE, "quantization_config.json")
ADVICE = "Use the model's bfloat16 release, or one in FP8, NVFP4, or GPTQ or compressed-tensors with 4 or 8 bits."
_READERS = MappingProxyType(
    {
        "fp8": fp8.rules,
        "fbgemm_fp8": fp8.fbgemm_rules,
        "compressed-tensors": compressed_tensors.rules,
        "gptq": gptq.rules,
        "auto-round": gptq.auto_round_rules,
        "modelopt": modelopt.rules,
    }
)


def read_quantization(
    model: str, config: Mapping[str, Any], read_json: Callable[[str], Mapping[str, Any]]
) -> Quantization | None:
    """None if no weight is quantized. `read_json` takes a file's name, and gives nothing for a missing one."""
    if (settings := _settings(config, read_json)) is None:
        return None
    method = _method(settings)
    try:
        if method not in _READERS:
            raise UnsupportedError(f"{method} quantization")
        quantization = Quantization(_READERS[method](settings))
    except UnsupportedError as error:
        raise ValueError(f"{model} uses {error}, which is not supported. {ADVICE}") from None
    except ValueError as error:
        raise ValueError(f"Cannot read the {method} quantization of {model}: {error}") from None
    return quantization if quantization.schemes else None


def _settings(config: Mapping[str, Any], read_json: Callable[[str], Mapping[str, Any]]) -> Mapping[str, Any] | None:
    text = config.get("text_config")
    own = config.get(KEYS[0]) or (isinstance(text, Mapping) and text.get(KEYS[0])) or {}
    if not isinstance(own, Mapping):
        return {"quant_method": own}
    if own and (own.get("quant_algo") or _method(own) != "modelopt"):
        return own
    # ModelOpt writes these for a model whose weights it has left as they were too.
    for other in (place.get(KEYS[1]) for place in (own, config, read_json(MODELOPT_FILE))):
        if isinstance(other, Mapping) and (other.get("bits") or other.get("quant_algo")):
            return other
    of_gptq = read_json(GPTQ_FILE)
    return {"quant_method": of_gptq.get("method", "gptq"), **of_gptq} if of_gptq else None


def _method(settings: Mapping[str, Any]) -> str:
    usual = "modelopt" if "quant_algo" in settings else "mlx" if "bits" in settings else "unnamed"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        usual = "bitsandbytes"
    method = str(settings.get("quant_method") or usual).lower()
    return "modelopt" if method.startswith("modelopt") else method
