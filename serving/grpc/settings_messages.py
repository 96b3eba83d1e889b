"""Sampling settings as a `hybridlm.v1` message: a client's, or the defaults that a server reports."""

from collections.abc import Mapping
from typing import Any

from hybridlm import SamplingParams
from hybridlm.engine import integer
from serving.proto import hybridlm_pb2 as pb

_MAX_INTEGER = 2**31 - 1


def sampling_message(params: SamplingParams) -> pb.SamplingParams:
    """Every setting for which a model may have a default is set, so the server applies exactly these values."""
    if not isinstance(params, SamplingParams):
        raise ValueError(f"sampling_params must be a SamplingParams, got a {type(params).__name__}.")
    checked = params.clone()
    return settings_message({name: getattr(checked, name) for name in SamplingParams.__dataclass_fields__})


def settings_message(keywords: Mapping[str, Any]) -> pb.SamplingParams:
    """From checked keywords of `SamplingParams`."""
    settings = {name: value for name, value in keywords.items() if value is not None}
    if settings.get("prompt_logprob_start") == 0:
        del settings["prompt_logprob_start"]  # a server of the first release would refuse the field
    if "seed" in settings:
        settings["seed"] %= 2**64  # as the engine takes it
    for name in settings.keys() & {"max_tokens", "min_tokens", "top_k", "prompt_logprob_start"}:
        settings[name] = min(settings[name], _MAX_INTEGER)  # as good as no limit
    for name in settings.keys() & {"logprobs", "prompt_logprobs"}:
        integer(name, settings[name], 0, _MAX_INTEGER)
    for name in settings.keys() & {"stop_token_ids", "allowed_token_ids", "logit_bias"}:
        integer(f"Each token id in {name}", max(settings[name], default=0), 0, _MAX_INTEGER)
    if constraint := settings.get("structured_outputs"):
        settings["structured_outputs"] = pb.StructuredOutputs(
            json_schema=constraint.json,
            json_object=constraint.json_object,
            regex=constraint.regex,
            choice=constraint.choice and pb.Choices(choices=constraint.choice),
        )
    return pb.SamplingParams(**settings)
