"""The client's side of `hybridlm.v1`: from `LLM`'s arguments to messages, and back to its results."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hybridlm import CompletionOutput, Logprob, RequestMetrics, SamplingParams
from hybridlm.engine import (
    Conversation,
    Prompt,
    as_candidates,
    as_file,
    boolean,
    check_cache_salt,
    integer,
    prepare_message,
    read_fields,
    read_images,
    read_positions,
    read_token_ids,
    take_from_message,
    take_images,
)
from serving.proto import hybridlm_pb2 as pb

_FINISH_REASONS = (None, "stop", "length", "abort", "error")
_TEXT_FIELDS = ("role", "reasoning_content", "tool_call_id", "name")
_MAX_UINT32 = 2**32 - 1
_MAX_INTEGER = 2**31 - 1
# Shorter settings go with each request, which a server of the first release understands too.
_MIN_SHARED_BYTES = 1024


class SharedImages:
    """The images of one call. Each is converted once and sent once, however many prompts have it."""

    def __init__(self) -> None:
        self.files: dict[bytes, int] = {}
        self._seen: dict[int, tuple[object, int]] = {}  # holds the object, so that its id stays its own

    def add(self, image: object) -> pb.Image:
        if id(image) not in self._seen:
            try:
                self._seen[id(image)] = image, self.files.setdefault(as_file(image), len(self.files))
            except ValueError as error:
                raise ValueError(f"An image is refused. {error}") from None
        return pb.Image(shared_index=self._seen[id(image)][1])


def prompt_fields(shared: SharedImages, prompt: Prompt) -> dict[str, Any]:
    """Like `chat_fields`, the fields that a `GenerateRequest` and a `ScoreRequest` have in common."""
    given = read_fields(prompt)
    check_cache_salt(given.get("cache_salt"))
    positions = read_positions(given.get("checkpoint_positions", ()))
    fields = {
        "cache_salt": given.get("cache_salt"),
        "checkpoint_positions": _unsigned("checkpoint_positions", positions),
        "images": list(map(shared.add, read_images(given.get("multi_modal_data", {})))),
    }
    if "prompt_token_ids" in given:
        return fields | {"token_ids": _token_ids("prompt_token_ids", given["prompt_token_ids"])}
    return fields | {"text": given["prompt"]}


def chat_fields(
    shared: SharedImages,
    messages: Conversation,
    *,
    tools: Sequence[Any] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    cache_salt: str | None = None,
    **others: None,
) -> dict[str, Any]:
    for name in (name for name, value in others.items() if value is not None):
        raise ValueError(f"The argument {name} is not supported by the server.")
    check_cache_salt(cache_salt)
    boolean("parallel_tool_calls", parallel_tool_calls)
    chat = pb.Chat(
        messages=[chat_message(shared, message, index) for index, message in enumerate(messages)],
        tools_json=[_json("tools", tool) for tool in tools or ()],
        tool_choice_json="" if tool_choice is None else _json("tool_choice", tool_choice),
        parallel_tool_calls=None if parallel_tool_calls else False,  # a server of the first release lacks the field
        chat_template_kwargs_json=_json("chat_template_kwargs", chat_template_kwargs or {}),
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
    )
    return {"chat": chat, "cache_salt": cache_salt}


def prompt_or_chat_fields(shared: SharedImages, prompt: Prompt | Conversation, **chat_options: Any) -> dict[str, Any]:
    if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
        return chat_fields(shared, prompt, **chat_options)
    if given := [name for name, value in chat_options.items() if value is not None]:
        raise ValueError(f"{', '.join(given)} applies to a conversation, not to a prompt.")
    return prompt_fields(shared, prompt)


def score_request(
    shared: SharedImages, fields: Mapping[str, Any], candidates: Iterable[str | Sequence[int]]
) -> pb.ScoreRequest:
    request = pb.ScoreRequest(**fields, shared_images=list(shared.files))
    for index, candidate in enumerate(as_candidates(candidates)):
        if isinstance(candidate, str):
            request.candidates.add(text=candidate)
        else:
            request.candidates.add(token_ids=_token_ids(f"Candidate {index}, which is not text,", candidate))
    return request


def completion_delta(delta: pb.CompletionDelta) -> CompletionOutput:
    stop_field = delta.WhichOneof("stop_reason")
    return CompletionOutput(
        index=delta.index,
        text=delta.text,
        token_ids=list(delta.token_ids),
        cumulative_logprob=delta.cumulative_logprob,
        logprobs=list(map(token_logprobs, delta.logprobs)),
        finish_reason=_FINISH_REASONS[delta.finish_reason],  # type: ignore[arg-type]
        stop_reason=None if stop_field is None else getattr(delta, stop_field),
    )


def request_metrics(message: pb.RequestMetrics) -> RequestMetrics:
    return RequestMetrics(**{field.name: value for field, value in message.ListFields()})


def token_logprobs(message: pb.TokenLogprobs) -> dict[int, Logprob]:
    return {entry.token_id: _logprob(entry) for entry in message.entries}


def chat_message(shared: SharedImages, given: Any, index: int) -> pb.ChatMessage:
    fields = prepare_message(given.model_dump() if hasattr(given, "model_dump") else given, index)
    checkpoints = set(take_from_message(fields, index))
    for alias in fields.keys() & {"thinking", "reasoning"}:  # transformers takes these too
        fields.setdefault("reasoning_content", fields.pop(alias))
    for name, value in fields.items():
        if name in _TEXT_FIELDS and not isinstance(value, str):
            raise ValueError(f"The {name} of messages[{index}] must be a string.")
        if value and name not in (*_TEXT_FIELDS, "content", "tool_calls"):
            raise ValueError(f"messages[{index}] has the key {name!r}, which the server's protocol cannot carry.")
    message = pb.ChatMessage(**{name: fields.get(name) for name in _TEXT_FIELDS})
    message.checkpoint = ("content",) in checkpoints
    if isinstance(fields["content"], str):
        message.content = fields["content"]
    else:
        images = map(shared.add, take_images([fields]))
        for place, part in enumerate(fields["content"]):
            content = {"image": next(images)} if part["type"] == "image" else {"text": part["text"]}
            message.parts.add(**content, checkpoint=("content", place) in checkpoints)
    for call in fields.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = _json("A tool call's arguments", function["arguments"])
        message.tool_calls.add(id=call.get("id"), name=function["name"], arguments_json=arguments)
    return message


def _logprob(entry: pb.Logprob) -> Logprob:
    return Logprob(entry.logprob, entry.rank, entry.decoded_token if entry.HasField("decoded_token") else None)


def _token_ids(name: str, given: Any) -> pb.TokenIds:
    return pb.TokenIds(ids=_unsigned(name, read_token_ids(given, max_tokens=_MAX_UINT32, spare=0, name=name)))


def _unsigned(name: str, values: list[int]) -> list[int]:
    for value in values:
        if not 0 <= value <= _MAX_UINT32:
            raise ValueError(f"{name} holds {value}, which is out of range.")
    return values


def _json(name: str, value: object) -> str:
    try:
        return json.dumps(value)
    except TypeError as error:
        raise ValueError(f"{name} must be JSON: {error}") from None


class Group:
    """The message of one generating call, in which long settings are sent once, however many prompts have them."""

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
        """Every setting for which a model may have a default is set, so the server applies exactly these values."""
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams, got a {type(params).__name__}.")
        if id(params) not in self._seen:
            message = settings_message(vars(params.clone()))
            self._seen[id(params)] = params, message.SerializeToString(deterministic=True)
        return self._seen[id(params)][1]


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
            grammar=constraint.grammar,
            choice=constraint.choice and pb.Choices(choices=constraint.choice),
        )
    return pb.SamplingParams(**settings)
