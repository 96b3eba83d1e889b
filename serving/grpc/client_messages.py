"""The client's side of `hybridlm.v1`: from `LLM`'s arguments to messages, and back to its results."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hybridlm import CandidateScore, CompletionOutput, Logprob
from hybridlm.engine import (
    Conversation,
    Prompt,
    as_candidates,
    as_file,
    check_cache_salt,
    prepare_message,
    read_fields,
    read_images,
    read_positions,
    read_token_ids,
    take_images,
)
from serving.proto import hybridlm_pb2 as pb

_FINISH_REASONS = (None, "stop", "length", "abort", "error")
_TEXT_FIELDS = ("role", "reasoning_content", "tool_call_id", "name")
_MAX_UINT32 = 2**32 - 1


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
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    cache_salt: str | None = None,
    **others: None,
) -> dict[str, Any]:
    for name in (name for name, value in others.items() if value is not None):
        raise ValueError(f"The argument {name} is not supported by the server.")
    check_cache_salt(cache_salt)
    chat = pb.Chat(
        messages=[_chat_message(shared, message, index) for index, message in enumerate(messages)],
        tools_json=[_json("tools", tool) for tool in tools or ()],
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


def candidate_score(score: pb.CandidateScore) -> CandidateScore:
    return CandidateScore(score.logprob, list(score.token_ids), list(score.token_logprobs))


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


def token_logprobs(message: pb.TokenLogprobs) -> dict[int, Logprob]:
    return {entry.token_id: _logprob(entry) for entry in message.entries}


def _chat_message(shared: SharedImages, given: Any, index: int) -> pb.ChatMessage:
    fields = prepare_message(given.model_dump() if hasattr(given, "model_dump") else given, index)
    for alias in fields.keys() & {"thinking", "reasoning"}:  # transformers takes these too
        fields.setdefault("reasoning_content", fields.pop(alias))
    for name, value in fields.items():
        if name in _TEXT_FIELDS and not isinstance(value, str):
            raise ValueError(f"The {name} of messages[{index}] must be a string.")
        if value and name not in (*_TEXT_FIELDS, "content", "tool_calls"):
            raise ValueError(f"messages[{index}] has the key {name!r}, which the server's protocol cannot carry.")
    message = pb.ChatMessage(**{name: fields.get(name) for name in _TEXT_FIELDS})
    if isinstance(fields["content"], str):
        message.content = fields["content"]
    else:
        images = map(shared.add, take_images([fields]))
        for part in fields["content"]:
            message.parts.add(**({"image": next(images)} if part["type"] == "image" else {"text": part["text"]}))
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
