"""Reads the rotary settings of a `config.json`, and how long a context they give."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hybridlm.inputs.validation import number
from hybridlm.layers.rotary import BandScaling, RotaryScaling, YarnScaling
from hybridlm.models.settings import Settings

_SINGLE_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
ROTARY_SECTIONS = ("rope_parameters", "rope_scaling")
ROTARY_KEYS = (*_SINGLE_KEYS, *ROTARY_SECTIONS)


class Positions(NamedTuple):
    parameters: Settings
    base: float
    scaling: RotaryScaling | None
    limit: int
    """The most tokens in a sequence."""


def rotary_parameters(settings: Settings) -> dict[str, Any]:
    """As transformers 5 writes `rope_parameters`. Older files have `rope_scaling`, `type` and keys at the top level."""
    merged = {key: settings.get(key) for key in _SINGLE_KEYS if key in settings}
    for key in ROTARY_SECTIONS:
        section: Mapping[str, Any] = settings.section(key)
        kind = section.get("rope_type") or section.get("type")
        merged |= {name: value for name, value in section.items() if name not in ("rope_type", "type")}
        merged |= {"rope_type": kind} if kind else {}
    return merged


def read_positions(settings: Settings, default_limit: int) -> Positions:
    """As in vLLM, `linear` and `yarn` lengthen the context, whereas a file with `llama3` states the longer one."""
    rotary = Settings(rotary_parameters(settings))
    base, limit = rotary.positive("rope_theta", 10_000), settings.size("max_position_embeddings", default_limit)
    scaling: RotaryScaling | None = None
    match rotary.choice("rope_type", ("default", "linear", "llama3", "yarn")):
        case "linear":
            scaling = RotaryScaling(_factor(rotary))
            limit = int(limit * scaling.factor)
        case "llama3":
            trained = rotary.size("original_max_position_embeddings", limit)
            few, many = _turns(rotary, "low_freq_factor", "high_freq_factor")
            scaling = BandScaling(_factor(rotary), trained_positions=trained, few_turns=few, many_turns=many)
        case "yarn":
            scaling = _yarn(rotary, limit)
            number(rotary.name("rope_theta"), base, above=1)
            limit = max(limit, int(scaling.trained_positions * scaling.factor))
    return Positions(rotary, base, scaling, limit)


def _yarn(rotary: Settings, limit: int) -> YarnScaling:
    trained = rotary.size("original_max_position_embeddings", limit)
    factor = max(1.0, limit / trained) if rotary.get("factor", 0) is None else _factor(rotary)

    def gain_with(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(factor)

    gain = gain_with(1)
    if rotary.get("attention_factor") is not None:
        gain = rotary.positive("attention_factor", 1)
    elif rotary.get("mscale") and rotary.get("mscale_all_dim"):
        gain = gain_with(rotary.positive("mscale", 1)) / gain_with(rotary.positive("mscale_all_dim", 1))
    few, many = _turns(rotary, "beta_slow", "beta_fast", defaults=(1, 32))
    whole_pairs = rotary.flag("truncate", True)
    return YarnScaling(factor, gain, trained_positions=trained, few_turns=few, many_turns=many, whole_pairs=whole_pairs)


def _factor(rotary: Settings) -> float:
    name = f"The factor of rope_type={rotary.get('rope_type')!r} in config.json"
    return number(name, rotary.get("factor"), at_least=1, at_most=1e6)


def _turns(
    rotary: Settings, few_key: str, many_key: str, defaults: tuple[float | None, float | None] = (None, None)
) -> tuple[float, float]:
    few = number(rotary.name(few_key), rotary.get(few_key) or defaults[0], above=0)
    return few, number(rotary.name(many_key), rotary.get(many_key) or defaults[1], above=few)
