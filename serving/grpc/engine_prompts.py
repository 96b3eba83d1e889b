"""The prompt of a `hybridlm.v1` message, as the arguments that `RequestFactory` takes."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from serving.grpc.fields import set_fields, token_ids
from serving.proto import hybridlm_pb2 as pb

type Prompted = pb.GenerateRequest | pb.ScoreRequest
type _ImageFile = Callable[[pb.Image], bytes]

_MAX_JSON_LENGTH = 1 << 20  # parsing it holds the interpreter's lock


def has_images(message: Prompted) -> bool:
    return bool(message.images) or any(part.HasField("image") for each in message.chat.messages for part in each.parts)


def prompt_arguments(message: Prompted, shared_images: list[bytes], max_model_len: int) -> dict[str, Any]:
    """For a chat, `messages` and the template's options. Otherwise `prompt`."""
    fields, image_file = set_fields(message), partial(_image_file, shared_images)
    salt = fields.get("cache_salt")
    if "chat" in fields:
        if "checkpoint_positions" in fields:
            raise ValueError("checkpoint_positions is not supported for a chat. Put a marker in a message.")
        if "images" in fields:
            raise ValueError("images is not supported for a chat. Put each image in a part of a message.")
        return {"cache_salt": salt, **_chat(message.chat, image_file)}
    prompt = {"checkpoint_positions": list(message.checkpoint_positions), "cache_salt": salt}
    prompt["multi_modal_data"] = {"image": list(map(image_file, message.images))}
    if "text" in fields:
        prompt["prompt"] = fields["text"]
    elif "token_ids" in fields:
        prompt["prompt_token_ids"] = token_ids(set_fields(message.token_ids).get("ids", ()), max_model_len)
    else:
        raise ValueError("The request has no prompt. Set one of text, token_ids and chat.")
    return {"prompt": prompt}


def _chat(chat: pb.Chat, image_file: _ImageFile) -> dict[str, Any]:
    return {
        "add_generation_prompt": set_fields(chat).get("add_generation_prompt", True),
        "continue_final_message": chat.continue_final_message,
        "messages": [_chat_message(message, image_file) for message in chat.messages],
        "tools": [_json("tools_json", tool) for tool in chat.tools_json],
        "chat_template_kwargs": _json("chat_template_kwargs_json", chat.chat_template_kwargs_json or "{}"),
    }


def _chat_message(message: pb.ChatMessage, image_file: _ImageFile) -> dict[str, Any]:
    fields = {"content": "", **set_fields(message)}
    if parts := fields.pop("parts", None):
        if fields["content"]:
            raise ValueError("A message has both content and parts. Give one of them.")
        fields["content"] = [_content_part(part, image_file) for part in parts]
    fields["tool_calls"] = [_tool_call(call) for call in message.tool_calls]
    return fields


def _content_part(part: pb.ContentPart, image_file: _ImageFile) -> dict[str, Any]:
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
