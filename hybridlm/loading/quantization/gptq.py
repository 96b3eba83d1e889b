"""The configs of GPTQ, and those of AutoRound where it packs its weights in GPTQ's layout."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal

from hybridlm.loading.quantization.scheme import (
    Rule,
    Scheme,
    UnsupportedError,
    by_scheme,
    names,
    objects,
    positive,
    regex,
    within,
)

type _Version = Literal[1, 2]

_VERSIONS: Mapping[str, _Version] = MappingProxyType({"gptq": 1, "gptq_v2": 2})
_AUTO_ROUND_VERSIONS: Mapping[str, _Version] = MappingProxyType(
    {"auto_round:auto_gptq": 1, "auto_round:gptq": 1, "auto_round": 2, "auto_round:gptqmodel": 2}
)
# Each of these adds something to the product, or rotates its input.
_EXTRA_MATHEMATICS = ("adapter", "rotation", "rotation_config", "hadamard_config", "spinquant_config")


def rules(settings: Mapping[str, Any]) -> list[Rule]:
    stored = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format"):
        stored = "marlin"
    if (version := _VERSIONS.get(str(stored).lower())) is None:
        raise UnsupportedError(f"gptq quantization in the format {stored}")
    is_chosen = _chosen(settings)

    def exception(key: str, changes: Mapping[str, Any]) -> Rule:
        """It adds no module to the chosen ones. Qwen3.5's releases list their head, which is wide."""
        matches = regex(key.removeprefix("-:").removeprefix("+:")).match
        if key.startswith("-:"):
            return Rule(matches, None)
        return Rule(lambda name: is_chosen(name) and matches(name), _scheme({**settings, **changes}, version))

    return _rules(settings, version, [exception(*item) for item in objects(settings, "dynamic").items()])


def auto_round_rules(settings: Mapping[str, Any]) -> list[Rule]:
    packing = settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq"
    if (version := _AUTO_ROUND_VERSIONS.get(str(packing))) is None:
        raise UnsupportedError(f"auto-round quantization packed as {packing}")
    # A key is a module's name, which wins, or else a regular expression to search for.
    schemes = {key: _scheme({**settings, **own}, version) for key, own in objects(settings, "extra_config").items()}
    named = {key: scheme for key, scheme in schemes.items() if re.fullmatch(r"\w+(\.\w+)+", key)}
    exceptions = [Rule(within(own), scheme) for scheme, own in by_scheme(named).items()]
    exceptions += [Rule(regex(key).search, scheme) for key, scheme in schemes.items() if key not in named]
    return _rules(settings, version, exceptions)


def _rules(settings: Mapping[str, Any], version: _Version, exceptions: list[Rule]) -> list[Rule]:
    wide = Rule(within(names(settings, "modules_to_not_convert")), None)
    return [wide, *exceptions, Rule(_chosen(settings), _scheme(settings, version))]


def _chosen(settings: Mapping[str, Any]) -> Callable[[str], bool]:
    """Only the layers of the decoder are quantized, unless the config says otherwise."""
    blocks = [block for listed in names(settings, "block_name_to_quantize") for block in listed.split(",")]
    in_block = within(blocks or ["layers"])
    is_listed = within(names(settings, "modules_in_block_to_quantize") or ["*"])
    return lambda name: bool(settings.get("lm_head")) if name == "lm_head" else in_block(name) and is_listed(name)


def _scheme(settings: Mapping[str, Any], version: _Version) -> Scheme | None:
    if (bits := settings.get("bits")) in (16, 32):
        return None
    if bits not in (4, 8):
        raise _unsupported(f"{bits} bits")
    if (data_type := settings.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        raise _unsupported(f"the data_type {data_type}")
    if not str(word := settings.get("pack_dtype") or "int32").endswith("int32"):
        raise _unsupported(f"the pack_dtype {word}")
    if extra := next((key for key in _EXTRA_MATHEMATICS if settings.get(key)), None):
        raise _unsupported(f"the setting {extra}")
    size = settings.get("group_size", 128)
    group = None if size == -1 else positive("group_size", size)
    return Scheme(
        "int4" if bits == 4 else "int8",
        "group" if group else "channel",
        group,
        zero_points=not settings.get("sym", True),
        reordered=bool(group and settings.get("desc_act")),
        gptq_version=version,
    )


def _unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(f"gptq quantization with {feature}")
