"""Applies the option `hf_overrides` to a `config.json`."""

from collections.abc import Mapping
from typing import Any

from hybridlm.models.positions import ROTARY_KEYS, ROTARY_SECTIONS, rotary_parameters
from hybridlm.models.settings import Settings


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key. A change goes to the place that is read, or the file would silently win."""
    if isinstance(text := config.get("text_config"), Mapping) and text:
        for_text: Any = {key: value for key, value in overrides.items() if _is_decoder_key(key, config, text)}
        config = {**config, "text_config": _merged(text, for_text)}
        overrides = {key: value for key, value in overrides.items() if key in config or key not in for_text}
    elif isinstance(for_text := overrides.get("text_config"), Mapping):  # a release for text alone has it at the top
        overrides = {**{key: value for key, value in overrides.items() if key != "text_config"}, **for_text}
    return _merged(config, overrides)


def _is_decoder_key(key: str, config: Mapping[str, Any], text: Mapping[str, Any]) -> bool:
    if key in text or key in ROTARY_KEYS:
        return key != "model_type"
    return key not in config and not key.endswith(("_config", "_token_id"))


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, change in changes.items():
        both_objects = isinstance(change, Mapping) and isinstance(values.get(key), Mapping)
        result[key] = _merged(values[key], change) if both_objects and key not in ROTARY_KEYS else change
    if not changes.keys().isdisjoint(ROTARY_KEYS):
        rotary = _merged_rotary(values, changes)
        result = {key: value for key, value in result.items() if key not in ROTARY_KEYS} | {"rope_parameters": rotary}
    return result


def _merged_rotary(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The file and the change may spell these in different ways."""
    rotary, changed = rotary_parameters(Settings(values)), rotary_parameters(Settings(changes))
    if any(changes.get(key, {}) is None for key in ROTARY_SECTIONS):
        rotary["rope_type"] = "default"
    if "factor" in changed and "rope_type" not in changed and rotary.get("rope_type", "default") == "default":
        raise ValueError("hf_overrides gives a rotary factor, which does nothing without a rope_type such as 'yarn'.")
    return rotary | changed
