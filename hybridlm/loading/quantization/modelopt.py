"""The configs of NVIDIA's ModelOpt, from config.json or from `quantization` in hf_quant_config.json."""

from collections.abc import Mapping
from typing import Any

from hybridlm.loading.quantization.scheme import (
    KINDS,
    Rule,
    Scheme,
    UnsupportedError,
    any_module,
    by_scheme,
    names,
    objects,
    positive,
    within,
)


def rules(settings: Mapping[str, Any]) -> list[Rule]:
    wide = Rule(within(names(settings, "ignore", "exclude_modules")), None)
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return [wide, Rule(any_module, _scheme(settings))]
    if not (layers := objects(settings, "quantized_layers")):
        raise ValueError("MIXED_PRECISION needs quantized_layers.")
    modules = by_scheme({module: _scheme(own) for module, own in layers.items()})
    return [wide, *(Rule(within(own), scheme, KINDS) for scheme, own in modules.items())]


def _scheme(settings: Mapping[str, Any]) -> Scheme:
    def group(usual: int) -> int:
        """Older exports have it only in their one config group."""
        weights = [own.get("weights") for own in objects(settings, "config_groups").values()]
        given = (own.get("group_size") for own in (settings, *weights) if isinstance(own, Mapping))
        return positive("group_size", next(filter(None, given), usual))

    match algorithm := str(settings.get("quant_algo")).upper():
        case "FP8":
            return Scheme("fp8", "tensor")
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Scheme("fp8", "channel")
        case "FP8_PB_WO":
            return Scheme("fp8", "block", group(128), group(128))
        case "NVFP4" | "W4A16_NVFP4":
            return Scheme("fp4", "group", group(16))
    raise UnsupportedError(f"modelopt {algorithm} quantization")
