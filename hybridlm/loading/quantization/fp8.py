"""The configs of the methods `fp8`, which Qwen's releases have, and `fbgemm_fp8`."""

from collections.abc import Mapping
from typing import Any

from hybridlm.loading.quantization.scheme import Rule, Scheme, UnsupportedError, any_module, block_shape, names, within


def rules(settings: Mapping[str, Any]) -> list[Rule]:
    if (number := settings.get("fmt") or "e4m3") != "e4m3":
        raise UnsupportedError(f"fp8 ({number}) quantization")
    if (block := settings.get("weight_block_size")) is None:
        return _all_but_the_listed(settings, Scheme("fp8", "tensor or channel"))
    rows, columns = block_shape("weight_block_size", block)
    return _all_but_the_listed(settings, Scheme("fp8", "block", columns, rows, scale_suffix="_scale_inv"))


def fbgemm_rules(settings: Mapping[str, Any]) -> list[Rule]:
    return _all_but_the_listed(settings, Scheme("fp8", "channel"))


def _all_but_the_listed(settings: Mapping[str, Any], scheme: Scheme) -> list[Rule]:
    wide = ["lm_head", *names(settings, "modules_to_not_convert", "ignored_layers")]
    return [Rule(within(wide), None), Rule(any_module, scheme)]
