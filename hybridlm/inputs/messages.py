"""Checks a chat's messages, and puts them in the form that templates expect."""

import json
from typing import Any

from hybridlm.inputs.validation import describe, summarize

_OTHER_MEDIA = ("video", "audio")
# The spellings of OpenAI, vLLM and transformers.
_IMAGE_TYPES = ("image_url", "input_image", "image_pil", "image")
_IMAGE_KEYS = ("image_url", "image_pil", "image", "url", "path")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def take_images(messages: list[Any]) -> list[object]:
    """Moves the images out of `messages`, which is plain data, and leaves bare image parts for the template."""
    images = []
    for index, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, dict) else None
        if not isinstance(parts, list):
            continue
        for place, part in enumerate(parts):
            if isinstance(part, dict) and (image := image_of(part, f"An image part of messages[{index}]")) is not None:
                images.append(image)
                parts[place] = {"type": "image"}
    return images


def image_of(part: dict[Any, Any], name: str) -> object | None:
    """None for a part of another kind."""
    if not _is_image(part):
        return None
    image = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
    image = image.get("url") if isinstance(image, dict) else image
    if image is None:
        raise ValueError(f"{name} has no image, as 'image' or 'image_url'.")
    for key in (key for key in _SIZE_KEYS if part.get(key) is not None):
        raise ValueError(f"{key} in an image part is not supported. Set the option mm_processor_kwargs.")
    return image


def prepare_message(message: Any, index: int) -> dict[str, Any]:
    """A checked copy of `message`, which is plain data, with its content filled in and its tool arguments parsed."""
    name = f"messages[{index}]"
    if not isinstance(message, dict):
        raise ValueError(f"{name} must be a dict with 'role' and 'content', not {describe(message)}.")
    prepared = {key: value for key, value in message.items() if value is not None}
    if not isinstance(prepared.get("role"), str) or not prepared["role"]:
        raise ValueError(f"{name} needs a 'role' that is a non-empty string.")
    if "content" not in message and prepared["role"] != "assistant":
        raise ValueError(f"{name} needs 'content'.")
    if not isinstance(prepared.get("reasoning_content", ""), str):
        raise ValueError(f"The reasoning_content of {name} must be a string.")

    content = prepared.setdefault("content", "")
    if isinstance(content, list):
        prepared["content"] = [_content_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise ValueError(f"The content of {name} must be a string, a list of parts or None, not {describe(content)}.")

    calls = prepared.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError(f"The tool_calls of {name} must be a list, not {describe(calls)}.")
    if calls:
        prepared["tool_calls"] = [prepare_tool_call(call, name) for call in calls]
    return prepared


def join_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message with its text parts on lines of one string, for a template that cannot read parts."""
    if isinstance(message["content"], str):
        return message
    if any(part["type"] == "image" for part in message["content"]):
        raise ValueError("The chat template reads only strings, so it cannot place an image.")
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _is_image(part: dict[Any, Any]) -> bool:
    kind = part.get("type")
    return any(part.get(key) is not None for key in _IMAGE_TYPES) if kind is None else kind in _IMAGE_TYPES


def _content_part(part: Any, name: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise ValueError(f"A content part of {name} must be a dict, not {describe(part)}.")
    if _is_image(part):
        return part
    # Templates look for these keys, whatever the part's type.
    part = {key: value for key, value in part.items() if value is not None}
    kind = part.get("type", "text")
    labels = [label for label in (kind, *part) if isinstance(label, str)]
    for medium in _OTHER_MEDIA:
        if any(medium in label for label in labels):
            raise ValueError(f"{name} has a part with {medium} content, which is not supported.")
    if kind == "text" and any("image" in label for label in labels):
        raise ValueError(f"A text part of {name} also has image content. Give the image a part of its own.")
    if kind != "text":
        raise ValueError(f"{name} has a content part of type {describe(kind)}, which is not supported.")
    if not isinstance(part.get("text"), str):
        raise ValueError(f"A text part of {name} needs a 'text' that is a string.")
    return {**part, "type": "text"}


def prepare_tool_call(call: Any, name: str) -> dict[str, Any]:
    """`name` is that of its message."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"Each of the tool_calls of {name} must be a dict with a function 'name'.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "null")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The tool call arguments of {name} are not valid JSON. {summarize(error)}") from None
    if arguments is None:  # as clients write a call that has no arguments
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError(f"The tool call arguments of {name} must be a JSON object, not {describe(arguments)}.")
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function
