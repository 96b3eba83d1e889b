"""The sampling settings of one `hybridlm.v1` call. Those that its requests have in common are read once."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from hybridlm import SamplingParams
from serving.grpc.errors import invalid
from serving.grpc.fields import sampling_params, set_fields, structured_outputs
from serving.proto import hybridlm_pb2 as pb


class CallSettings:
    def __init__(self, shared: Sequence[pb.SamplingParams], model_defaults: Mapping[str, Any]) -> None:
        self._shared = shared
        # A message has no other way to ask for no limit than to leave max_tokens unset, and clients rely on that.
        self._defaults = {name: value for name, value in model_defaults.items() if name != "max_tokens"}
        self._read: dict[int | bytes, SamplingParams] = {}

    def message_of(self, request: pb.GenerateRequest) -> pb.SamplingParams:
        """Quick enough for the event loop."""
        if not request.HasField("shared_sampling_params_index"):
            return request.sampling_params
        if request.HasField("sampling_params"):
            raise invalid("A request has both sampling_params and shared_sampling_params_index. Give one of them.")
        if (index := request.shared_sampling_params_index) >= len(self._shared):
            raise invalid(
                f"shared_sampling_params_index is {index}, but the call has {len(self._shared)} shared_sampling_params."
            )
        return self._shared[index]

    def params_of(self, request: pb.GenerateRequest) -> SamplingParams:
        message = self.message_of(request)
        key: int | bytes = request.shared_sampling_params_index
        if not request.HasField("shared_sampling_params_index"):
            key = hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
        if key not in self._read:
            settings = self._defaults | set_fields(message)
            if "structured_outputs" in settings:
                settings["structured_outputs"] = structured_outputs(set_fields(settings["structured_outputs"]))
            self._read[key] = sampling_params(settings)
        return self._read[key]
