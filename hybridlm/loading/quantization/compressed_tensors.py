"""The configs of compressed-tensors, which llm-compressor writes."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from hybridlm.loading.quantization.scheme import (
    KINDS,
    Rule,
    Scheme,
    UnsupportedError,
    any_module,
    block_shape,
    by_scheme,
    names,
    objects,
    positive,
    regex,
)
from pallas_kernels.narrow_matmul import Number

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
_NUMBERS: Mapping[str, Number] = MappingProxyType({"int8": "int8", "int4": "int4", "float8": "fp8", "float4": "fp4"})


def rules(settings: Mapping[str, Any]) -> list[Rule]:
    if settings.get("transform_config"):
        raise _unsupported("a transform_config")
    if sparsity := settings.get("sparsity_config"):
        # Sparse weights that are stored dense are plain weights with many zeros.
        if (stored := sparsity.get("format") if isinstance(sparsity, Mapping) else sparsity) != "dense":
            raise _unsupported(f"a sparsity_config ({stored})")
    elif not settings.get("config_groups") and not settings.get("kv_cache_scheme"):
        raise _unsupported("no config_groups")
    schemes: dict[str, Scheme | None] = {}
    for group in objects(settings, "config_groups").values():
        weights = group.get("weights")
        scheme = _scheme(weights, group.get("format") or settings.get("format")) if weights else None
        schemes |= dict.fromkeys(names(group, "targets"), scheme)
    return [*_target_rules(dict.fromkeys(names(settings, "ignore"))), *_target_rules(schemes)]


def _target_rules(schemes: Mapping[str, Scheme | None]) -> list[Rule]:
    """As in that package, a module's own name wins over a regular expression, and both over its class."""
    return [
        *(Rule(own.__contains__, scheme, KINDS) for scheme, own in by_scheme(schemes).items()),
        *(Rule(regex(key[3:]).match, schemes[key], KINDS) for key in sorted(schemes) if key.startswith("re:")),
        *(Rule(any_module, schemes[kind], (kind,)) for kind in KINDS if kind in schemes),
    ]


def _scheme(weights: object, stored_format: object) -> Scheme:
    if not isinstance(weights, Mapping):
        raise ValueError(f"weights must be an object, and is {weights!r}.")
    if stored_format not in (*_FORMATS, "mixed-precision", None):
        raise _unsupported(f"the format {stored_format}")
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if (number := _NUMBERS.get(f"{kind}{bits}")) is None:
        raise _unsupported(f"{kind} weights of {bits} bits")
    size, zero_points = weights.get("group_size"), not weights.get("symmetric", True)
    strategy = str(weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group"))
    if zero_points and kind == "float":
        raise _unsupported("zero points for float weights")
    if "uint8" in str(weights.get("scale_dtype")) or (number == "fp4" and strategy == "group"):
        raise _unsupported(f"MX{number.upper()} weights")
    match strategy.lower(), number == "fp4":
        case ("tensor", False):
            return Scheme(number, "tensor", zero_points=zero_points)
        case ("channel", False):
            return Scheme(number, "channel", zero_points=zero_points)
        case ("group", False) | ("tensor_group", True):
            reordered = weights.get("actorder") in (True, "group", "dynamic")
            return Scheme(number, "group", positive("group_size", size), zero_points=zero_points, reordered=reordered)
        case ("block", False):
            rows, columns = block_shape("block_structure", weights.get("block_structure"))
            return Scheme(number, "block", columns, rows, zero_points=zero_points)
    raise _unsupported(f"the strategy {strategy} for {number} weights")


def _unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(f"compressed-tensors quantization with {feature}")
