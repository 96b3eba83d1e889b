"""Finds where a chat's markers fall in its rendered text.

A template trims, splits and tests the strings that it is given, so a marker left in one could change the text. The
prompt is therefore rendered with no marker at all. Each marker is then found by a separate rendering, with a tag in its
place, that is only compared with the prompt.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Any

from hybridlm.inputs.chat import Chat
from hybridlm.inputs.marker import Marker, check_marker_count
from hybridlm.inputs.text import EncodedText, TextEncoder

logger = logging.getLogger(__name__)

# Messages or parts in an excerpt. At a context of 262,144 tokens, the first rules out items of over 64 tokens.
_EXCERPT_SIZES = (4096, 8192)


@dataclass(frozen=True)
class _Site:
    """A marker at `offset` of `text`, which is the chat's string number `index` with its markers removed."""

    index: int
    text: str
    offset: int


def encode_marked_chat(chat: Chat, encoder: TextEncoder, marker: Marker) -> tuple[EncodedText, list[int]]:
    """The chat's text and tokens without its markers, and their checkpoints."""
    for size in _EXCERPT_SIZES:
        _check_excerpt(chat, size, encoder, marker)
    chat, sites = _strip(chat, marker)
    rendered = chat.render()
    # Markers can also come into being while rendering, as from escapes in a tool call's JSON.
    text, late_offsets = marker.strip(rendered)
    encoded = encoder.encode(text, add_special_tokens=False)

    offsets = list(late_offsets)
    for site in sites:
        found = _locate(site, chat, rendered)
        # A marker in the template counts on every pass of a loop. Later copies of a message follow text that differs.
        offsets += [
            marker.shift(offset, late_offsets) for offset in (found if site.text is chat.template else found[:1])
        ]
        check_marker_count(len(offsets))
    marker.check_splices(text, offsets)
    return encoded, encoded.tokens_before(offsets)


def _strip(chat: Chat, marker: Marker) -> tuple[Chat, list[_Site]]:
    sites: list[_Site] = []
    indices = count()

    def strip(marked: str) -> str:
        index = next(indices)
        text, offsets = marker.strip(marked)
        if offsets:
            sites.extend(_Site(index, text, offset) for offset in offsets)
            check_marker_count(len(sites))
        return text

    return chat.map_strings(strip), sites


def _check_excerpt(chat: Chat, size: int, encoder: TextEncoder, marker: Marker) -> None:
    """Very many messages or parts take seconds to render. If an excerpt does not fit, neither does the whole."""
    messages = [
        {**message, "content": _excerpt(message["content"], size)}
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        else message
        for message in _excerpt(chat.messages, size)
    ]
    if messages == chat.messages:
        return
    excerpt, _ = _strip(replace(chat, messages=messages), marker)
    try:
        text = excerpt.render()
    except ValueError:
        return
    encoder.guard.check(marker.strip(text)[0])


def _excerpt(items: list[Any], size: int) -> list[Any]:
    """Keeps the first and the latest, since they decide what a template leaves out."""
    return items if len(items) <= 2 * size else [items[0], *items[-size:]]


def _locate(site: _Site, chat: Chat, rendered: str) -> list[int]:
    """The offsets in `rendered` at which the marker appears."""
    # Digits survive escaping and changes of case. The tag's first digit occurs once, so it cannot overlap itself.
    tag = next(tag for number in count(0o5271643052716) if (tag := f"9{number:o}") not in rendered)
    trials = []
    for parts in _render_with_tag(site, tag, chat):
        if "".join(parts) == rendered:
            return list(accumulate(map(len, parts[:-1])))
        if len(parts) > 1:
            trials.append(parts)
    # The tag changed the text somewhere. One unchanged side still fixes its place.
    for parts in trials:
        if rendered.startswith(parts[0]):
            return [len(parts[0])]
    for parts in trials:
        if rendered.endswith(parts[-1]):
            return [len(rendered) - len(parts[-1])]
    logger.warning("A checkpoint marker is ignored: the chat template changes the text around it beyond recognition.")
    return []


def _render_with_tag(site: _Site, tag: str, chat: Chat) -> Iterator[list[str]]:
    """Renderings split at the tag: in the marker's place, then on each side of white space that it may shield."""
    before, after = site.text[: site.offset], site.text[site.offset :]
    for offset in dict.fromkeys((site.offset, len(before.rstrip()), len(site.text) - len(after.lstrip()))):
        with suppress(ValueError):
            tagged = _replace_string(chat, site.index, site.text[:offset] + tag + site.text[offset:])
            yield tagged.render().split(tag)


def _replace_string(chat: Chat, index: int, new: str) -> Chat:
    indices = count()
    return chat.map_strings(lambda old: new if next(indices) == index else old)
