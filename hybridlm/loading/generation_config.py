"""The sampling defaults in a model's generation_config.json."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from hybridlm.sampling_params import SamplingParams

# The keys that vLLM takes from the file, each with its name in `SamplingParams`.
_SETTINGS = MappingProxyType(
    {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    | {"max_new_tokens": "max_tokens"}
)


def sampling_defaults(model: str, file: Mapping[str, Any]) -> Mapping[str, Any]:
    """Keywords of `SamplingParams`."""
    defaults = {name: file[key] for key, name in _SETTINGS.items() if file.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(
            f"In generation_config.json of {model}: {error} Pass generation_config='vllm' to ignore these defaults."
        ) from None
    return MappingProxyType(defaults)
