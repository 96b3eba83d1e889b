"""Our own service, `hybridlm.v1.Engine`."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from grpc.aio import ServicerContext

from hybridlm import CompletionOutput
from hybridlm.options import Options
from hybridlm.request import Request
from hybridlm.request_factory import RequestFactory
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineServicer
from serving.server.dispatcher import Dispatcher, Submission
from serving.server.errors import invalid
from serving.server.fields import sampling_params, set_fields, token_ids

type ImageFile = Callable[[pb.Image], bytes]

_MAX_JSON_LENGTH = 1 << 20  # parsing it holds the interpreter's lock


class EngineService(EngineServicer):
    def __init__(self, dispatcher: Dispatcher, served_model_name: str, options: Options) -> None:
        self._dispatcher = dispatcher
        self._name = served_model_name
        self._marker = options.mamba_checkpoint_token if options.enable_mamba_checkpoint else ""

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        await self._generate([request], [], request.ByteSize(), context)

    async def GenerateGroup(self, request: pb.GenerateGroupRequest, context: ServicerContext) -> None:
        try:
            set_fields(request)
        except ValueError as error:
            raise invalid(str(error)) from None
        if not request.requests:
            raise invalid("The group is empty: it needs at least one request.")
        self._dispatcher.check_fits(len(request.requests))
        await self._generate(list(request.requests), list(request.shared_images), request.ByteSize(), context)

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        self._dispatcher.abort(request.request_ids)
        return pb.AbortResponse()

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        parts = self._dispatcher.parts
        return pb.ModelInfo(
            served_model_name=self._name,
            model_type=parts.checkpoint.model_type,
            dtype=parts.dtype,
            vocab_size=parts.rules.vocab_size,
            max_model_len=parts.limits.max_model_len,
            max_num_seqs=parts.limits.max_num_seqs,
            max_logprobs=parts.rules.max_logprobs,
            eos_token_ids=sorted(parts.rules.eos_token_ids),
            checkpoint_marker=self._marker,
            has_tokenizer=parts.rules.tokenizer is not None,
            version=_release(),
            max_images=parts.max_images,
        )

    async def GetStats(self, request: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        return pb.Stats(**asdict(await self._dispatcher.between_steps(self._dispatcher.parts.loop.stats)))

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: ServicerContext
    ) -> pb.ResetPrefixCacheResponse:
        await self._dispatcher.between_steps(self._dispatcher.parts.loop.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    async def _generate(
        self, messages: list[pb.GenerateRequest], shared_images: list[bytes], size: int, context: ServicerContext
    ) -> None:
        build = partial(_build, self._dispatcher.parts.limits.max_model_len, partial(_image_file, shared_images))
        submissions = [Submission(m.request_id, m.sampling_params.n or 1, partial(build, m)) for m in messages]
        ids_due = {index for index, message in enumerate(messages) if message.return_prompt_token_ids}
        async with self._dispatcher.open(submissions, size, has_images=any(map(_has_images, messages))) as call:
            async for update in call.updates():
                prompt_ids = call.requests[update.index].prompt.token_ids
                response = pb.GenerateResponse(
                    request_id=call.request_ids[update.index],
                    prompt_index=update.index,
                    outputs=map(_delta_message, update.deltas),
                    finished=update.finished,
                    num_prompt_tokens=len(prompt_ids),
                    num_cached_tokens=update.num_cached_tokens,
                    prompt_token_ids=prompt_ids if update.index in ids_due else None,
                )
                ids_due.discard(update.index)
                await context.write(response)


def _has_images(request: pb.GenerateRequest) -> bool:
    return bool(request.images) or any(part.HasField("image") for each in request.chat.messages for part in each.parts)


def _build(
    max_model_len: int, image_file: ImageFile, message: pb.GenerateRequest, factory: RequestFactory, request_id: str
) -> Request:
    fields = set_fields(message)
    params = sampling_params(set_fields(message.sampling_params))
    salt = fields.get("cache_salt")
    if "chat" in fields:
        if "checkpoint_positions" in fields:
            raise ValueError("checkpoint_positions is not supported for a chat. Put a marker in a message.")
        if "images" in fields:
            raise ValueError("images is not supported for a chat. Put each image in a part of a message.")
        return factory.from_chat(
            params=params, request_id=request_id, cache_salt=salt, **_chat(message.chat, image_file)
        )
    prompt = {"checkpoint_positions": list(message.checkpoint_positions), "cache_salt": salt}
    prompt["multi_modal_data"] = {"image": list(map(image_file, message.images))}
    if "text" in fields:
        prompt["prompt"] = fields["text"]
    elif "token_ids" in fields:
        prompt["prompt_token_ids"] = token_ids(set_fields(message.token_ids).get("ids", ()), max_model_len)
    else:
        raise ValueError("The request has no prompt. Set one of text, token_ids and chat.")
    return factory.from_prompt(prompt, params, request_id)


def _chat(chat: pb.Chat, image_file: ImageFile) -> dict[str, Any]:
    return {
        "add_generation_prompt": set_fields(chat).get("add_generation_prompt", True),
        "continue_final_message": chat.continue_final_message,
        "messages": [_chat_message(message, image_file) for message in chat.messages],
        "tools": [_json("tools_json", tool) for tool in chat.tools_json],
        "chat_template_kwargs": _json("chat_template_kwargs_json", chat.chat_template_kwargs_json or "{}"),
    }


def _chat_message(message: pb.ChatMessage, image_file: ImageFile) -> dict[str, Any]:
    fields = {"content": "", **set_fields(message)}
    if parts := fields.pop("parts", None):
        if fields["content"]:
            raise ValueError("A message has both content and parts. Give one of them.")
        fields["content"] = [_content_part(part, image_file) for part in parts]
    fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return fields


def _content_part(part: pb.ContentPart, image_file: ImageFile) -> dict[str, Any]:
    if "image" in set_fields(part):
        return {"type": "image", "image": image_file(part.image)}
    return {"type": "text", "text": part.text}


def _image_file(shared_images: list[bytes], image: pb.Image) -> bytes:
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


def _delta_message(delta: CompletionOutput) -> pb.CompletionDelta:
    message = pb.CompletionDelta(
        index=delta.index, text=delta.text, token_ids=delta.token_ids, cumulative_logprob=delta.cumulative_logprob
    )
    for entries in delta.logprobs or ():
        add = message.logprobs.add().entries.add
        for token, entry in entries.items():
            add(token_id=token, logprob=entry.logprob, rank=entry.rank, decoded_token=entry.decoded_token)
    if delta.finish_reason is not None:
        message.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.upper()}")
    if isinstance(delta.stop_reason, str):
        message.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        message.stop_token_id = delta.stop_reason
    return message


def _release() -> str:
    try:
        return version("hybridlm")
    except PackageNotFoundError:  # run from a source tree
        return ""
