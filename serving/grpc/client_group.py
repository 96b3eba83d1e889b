"""The message of one generating call, in which long settings are sent once, however many prompts have them."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from hybridlm import SamplingParams
from serving.grpc.client_messages import SharedImages
from serving.grpc.settings_messages import sampling_message
from serving.proto import hybridlm_pb2 as pb

# Shorter settings go with each request, which a server of the first release understands too.
_MIN_SHARED_BYTES = 1024


class Group:
    def __init__(self) -> None:
        self.images = SharedImages()
        self._requests: list[tuple[pb.GenerateRequest, bytes | None]] = []
        self._seen: dict[int, tuple[SamplingParams, bytes]] = {}  # holds the object, so that its id stays its own

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, fields: Mapping[str, Any], params: SamplingParams | None, request_id: str = "") -> None:
        request = pb.GenerateRequest(**fields, request_id=request_id, return_prompt_token_ids=True)
        self._requests.append((request, None if params is None else self._serialized(params)))

    def message(self, model_defaults: Callable[[], SamplingParams]) -> pb.GenerateGroupRequest:
        """`model_defaults` is called only if a request came without settings."""
        given = [settings for _, settings in self._requests]
        default = self._serialized(model_defaults()) if None in given else b""
        all_settings = [default if settings is None else settings for settings in given]
        shared = [each for each, uses in Counter(all_settings).items() if uses > 1 and len(each) >= _MIN_SHARED_BYTES]
        places = {settings: place for place, settings in enumerate(shared)}
        group = pb.GenerateGroupRequest(
            requests=[request for request, _ in self._requests],
            shared_images=list(self.images.files),
            shared_sampling_params=map(pb.SamplingParams.FromString, shared),
        )
        for request, settings in zip(group.requests, all_settings, strict=True):
            if settings in places:
                request.shared_sampling_params_index = places[settings]
            else:
                request.sampling_params.MergeFromString(settings)
        return group

    def _serialized(self, params: SamplingParams) -> bytes:
        if id(params) not in self._seen:
            self._seen[id(params)] = params, sampling_message(params).SerializeToString(deterministic=True)
        return self._seen[id(params)][1]
