"""From the messages of `hybridlm.v1` to the engine's requests."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hybridlm import SamplingParams
from hybridlm.engine import Request, RequestFactory, Submission
from serving.grpc.messages import sampling_params, set_fields, structured_outputs, token_ids
from serving.proto import hybridlm_pb2 as pb
from serving.server.refusal import invalid

type Prompted = pb.GenerateRequest | pb.ScoreRequest

_MAX_JSON_LENGTH = 1 << 20  # parsing it holds the interpreter's lock
# The engine's thread queues up to one sequence for each candidate between two steps, while every stream waits.
_MAX_CANDIDATES = 4096
_MAX_CANDIDATE_BYTES = 1 << 20  # in all. Each of their tokens becomes a few Python objects.


def has_images(message: Prompted) -> bool:
    return bool(message.images) or any(part.HasField("image") for each in message.chat.messages for part in each.parts)


def may_constrain_calls(chat: pb.Chat) -> bool:
    """Quick enough for the event loop."""
    is_strict = any('"strict"' in tool for tool in chat.tools_json)
    return is_strict or bool(chat.tool_choice_json) or chat.HasField("parallel_tool_calls")


def _prompt(message: Prompted, shared_images: list[bytes], max_model_len: int) -> tuple[Any, dict[str, Any]]:
    """A chat's messages with its template's options, or a prompt with none."""
    fields = set_fields(message)
    salt = fields.get("cache_salt")
    if "chat" in fields:
        if "checkpoint_positions" in fields:
            raise ValueError("checkpoint_positions is not supported for a chat. Put a marker in a message.")
        if "images" in fields:
            raise ValueError("images is not supported for a chat. Put each image in a part of a message.")
        messages = [chat_message(each, shared_images) for each in message.chat.messages]
        return messages, {"cache_salt": salt, **_chat_options(message.chat)}
    prompt = {"checkpoint_positions": list(message.checkpoint_positions), "cache_salt": salt}
    prompt["multi_modal_data"] = {"image": [image_file(shared_images, image) for image in message.images]}
    if "text" in fields:
        prompt["prompt"] = fields["text"]
    elif "token_ids" in fields:
        prompt["prompt_token_ids"] = token_ids(set_fields(message.token_ids).get("ids", ()), max_model_len)
    else:
        raise ValueError("The request has no prompt. Set one of text, token_ids and chat.")
    return prompt, {}


def _chat_options(chat: pb.Chat) -> dict[str, Any]:
    fields = set_fields(chat)
    return {
        **({"tool_choice": _json("tool_choice_json", chat.tool_choice_json)} if chat.tool_choice_json else {}),
        **({} if fields.get("parallel_tool_calls", True) else {"parallel_tool_calls": False}),
        "add_generation_prompt": fields.get("add_generation_prompt", True),
        "continue_final_message": chat.continue_final_message,
        "tools": [_json("tools_json", tool) for tool in chat.tools_json],
        "chat_template_kwargs": _json("chat_template_kwargs_json", chat.chat_template_kwargs_json or "{}"),
    }


def chat_message(message: pb.ChatMessage, shared_images: list[bytes]) -> dict[str, Any]:
    fields = {"content": "", **set_fields(message)}
    if parts := fields.pop("parts", None):
        if fields["content"]:
            raise ValueError("A message has both content and parts. Give one of them.")
        fields["content"] = [_content_part(part, shared_images) | _breakpoint(part) for part in parts]
    fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    fields.pop("checkpoint", None)
    return fields | _breakpoint(message)


def _content_part(part: pb.ContentPart, shared_images: list[bytes]) -> dict[str, Any]:
    if "image" in set_fields(part):
        return {"type": "image", "image": image_file(shared_images, part.image)}
    return {"type": "text", "text": part.text}


def _breakpoint(message: pb.ChatMessage | pb.ContentPart) -> dict[str, Any]:
    return {"prompt_cache_breakpoint": {"mode": "explicit"}} if message.checkpoint else {}


def image_file(shared_images: list[bytes], image: pb.Image) -> bytes:
    if "shared_index" not in set_fields(image):
        return image.content
    if image.shared_index >= len(shared_images):
        raise ValueError(f"shared_index is {image.shared_index}, but the call has {len(shared_images)} shared_images.")
    return shared_images[image.shared_index]


def _tool_call(call: pb.ToolCall) -> dict[str, Any]:
    function = {"name": set_fields(call).get("name"), "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def _json(name: str, text: str) -> Any:
    if len(text) > _MAX_JSON_LENGTH:
        raise ValueError(f"{name} is too long: it has over {_MAX_JSON_LENGTH} characters.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


class CallSettings:
    """The sampling settings of one call. Those that its requests have in common are read once."""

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


def generate_submissions(
    messages: list[pb.GenerateRequest], shared_images: list[bytes], settings: CallSettings
) -> list[Submission]:
    def build(message: pb.GenerateRequest, factory: RequestFactory, request_id: str) -> Request:
        params = settings.params_of(message)
        prompt, chat_options = _prompt(message, shared_images, factory.model.max_model_len)
        if chat_options:
            return factory.from_chat(prompt, params, request_id, **chat_options)
        return factory.from_prompt(prompt, params, request_id)

    return [Submission(each.request_id, partial(build, each), settings.message_of(each).n or 1) for each in messages]


def score_submission(message: pb.ScoreRequest) -> Submission:
    def build(factory: RequestFactory, request_id: str) -> Request:
        if sum(candidate.ByteSize() for candidate in message.candidates) > _MAX_CANDIDATE_BYTES:
            raise ValueError(
                f"The candidates are too long: they take over {_MAX_CANDIDATE_BYTES} bytes. Split the call."
            )
        prompt, chat_options = _prompt(message, list(message.shared_images), factory.model.max_model_len)
        return factory.score(prompt, map(_candidate, message.candidates), request_id, **chat_options)

    if (count := len(message.candidates)) > _MAX_CANDIDATES:
        raise invalid(f"The call has {count} candidates, of at most {_MAX_CANDIDATES}. Split it.")
    return Submission(message.request_id, build)


def _candidate(candidate: pb.Candidate) -> str | list[int]:
    if "text" in set_fields(candidate):
        return candidate.text
    return list(set_fields(candidate.token_ids).get("ids", ()))
