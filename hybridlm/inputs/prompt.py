"""The forms of a prompt, and the checks on its fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hybridlm.inputs.marker import MAX_MARKERS
from hybridlm.inputs.validation import describe, too_long, utf8

type Prompt = str | Mapping[str, Any]

_KEYS = ("prompt", "prompt_token_ids", "checkpoint_positions", "cache_salt", "multi_modal_data")


def read_fields(prompt: Prompt) -> dict[str, Any]:
    """The prompt as a dict that has `prompt` or `prompt_token_ids`. A field that is None counts as absent."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        raise ValueError(
            f"A prompt must be a string, or a dict with 'prompt' or 'prompt_token_ids', not {describe(prompt)}."
        )
    for key in prompt:
        if key not in _KEYS:
            raise ValueError(f"Unknown key {describe(key)} in the prompt. The keys are {', '.join(_KEYS)}.")
    fields = {key: value for key, value in prompt.items() if value is not None}
    if "prompt" not in fields and "prompt_token_ids" not in fields:
        raise ValueError("A prompt dict needs 'prompt' or 'prompt_token_ids'.")
    if not isinstance(fields.get("prompt", ""), str):
        raise ValueError(f"'prompt' must be a string, not {describe(fields['prompt'])}.")
    return fields


def read_images(media: Any) -> list[object]:
    """The images of `multi_modal_data`, as they were given."""
    if not isinstance(media, Mapping):
        raise ValueError(f"multi_modal_data must be a dict such as {{'image': [...]}}, not {describe(media)}.")
    for medium, items in media.items():
        is_empty = items is None or (isinstance(items, list | tuple) and not items)
        if medium != "image" and not is_empty:
            raise ValueError(f"{describe(medium)} in multi_modal_data is not supported: only 'image' is.")
    images = media.get("image")
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


def read_token_ids(value: Any, *, max_tokens: int, spare: int, name: str = "prompt_token_ids") -> list[int]:
    """A copy of the ids. Up to `spare` tokens over the limit pass, since they may turn out to be markers."""
    _check_sequence(value, name)
    if len(value) > max_tokens + spare:
        raise too_long(max_tokens, len(value))
    return _integers(value, name)


def read_positions(value: Any) -> list[int]:
    _check_sequence(value, "checkpoint_positions")
    if len(value) > MAX_MARKERS:
        raise ValueError(f"The prompt has too many checkpoint_positions: {len(value)}, of at most {MAX_MARKERS}.")
    return _integers(value, "checkpoint_positions")


def check_positions(positions: list[int], token_count: int) -> None:
    for position in positions:
        if position < 0:
            raise ValueError(f"checkpoint_positions has a negative position: {describe(position)}.")
        if position > token_count:
            raise ValueError(
                f"checkpoint_positions has {describe(position)}, past the end of a prompt of {token_count} tokens."
            )


def check_vocabulary(token_ids: list[int], vocab_size: int, *, allowed: int | None = None) -> None:
    for index, token_id in enumerate(token_ids):
        if not 0 <= token_id < vocab_size and token_id != allowed:
            raise ValueError(
                f"The prompt's token id at index {index}, {describe(token_id)}, "
                f"is outside the model's vocabulary (0 to {vocab_size - 1})."
            )


def check_cache_salt(salt: object) -> None:
    if salt is None:
        return
    if not isinstance(salt, str) or not salt:
        raise ValueError(f"cache_salt must be a non-empty string, not {describe(salt)}.")
    utf8(salt, "cache_salt")


def _check_sequence(value: object, name: str) -> None:
    if not (isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)):
        raise ValueError(f"{name} must be a list, tuple or one-dimensional array of integers, not {describe(value)}.")


def _integers(values: Any, name: str) -> list[int]:
    items = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if set(map(type, items)) <= {int}:
        return items
    for index, item in enumerate(items):
        if isinstance(item, bool) or not isinstance(item, int | np.integer):
            raise ValueError(f"{name} must hold integers, but index {index} is {describe(item)}.")
    return [int(item) for item in items]
