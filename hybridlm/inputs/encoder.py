"""Turns a prompt or a chat into token ids, checkpoints and images, or refuses it."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from hybridlm.inputs.boundary import BoundaryFinder
from hybridlm.inputs.budget import Budget
from hybridlm.inputs.chat import Chat, read_chat
from hybridlm.inputs.chat_markers import encode_marked_chat, take_breakpoints
from hybridlm.inputs.images import NO_TOWER, ImageSettings, ImageSpan, NoImages
from hybridlm.inputs.images.placeholders import Expansion, ImageExpander
from hybridlm.inputs.marker import Marker, TokenMarkers
from hybridlm.inputs.messages import take_images
from hybridlm.inputs.prompt import (
    Prompt,
    check_cache_salt,
    check_positions,
    check_vocabulary,
    read_fields,
    read_images,
    read_positions,
    read_token_ids,
)
from hybridlm.inputs.text import EncodedText, TextEncoder
from hybridlm.inputs.tokenizer import Tokenizer
from hybridlm.inputs.validation import describe, too_long

# A job asks the same questions of every row, so their tokens are kept.
_KEPT_TEXTS, _KEPT_CHARACTERS = 4096, 512


@dataclass(frozen=True)
class TokenizedPrompt:
    """`checkpoints` are counts of leading tokens: sorted, distinct, and each from 1 to `len(token_ids)`.

    `boundary` counts the leading tokens that the next turn will repeat, from 1 to `len(token_ids) - 1`. It is None
    without `find_boundary`, and for a prompt of one token. In a prompt that questions follow, it is the whole length.
    """

    token_ids: list[int]
    checkpoints: tuple[int, ...] = ()
    cache_salt: str | None = None
    boundary: int | None = None
    images: tuple[ImageSpan, ...] = ()


class PromptEncoder:
    """Every fault in a prompt is a ValueError. With `marker` None, the marker is ordinary text."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        max_prompt_tokens: int,
        marker: str | None,
        find_boundary: bool = False,
        images: ImageSettings | NoImages = NO_TOWER,
        allow_image_paths: bool = True,
    ) -> None:
        if marker is not None and not (isinstance(marker, str) and marker):
            raise ValueError(f"mamba_checkpoint_token must be a non-empty string, not {describe(marker)}.")
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        self._vocab_size = vocab_size
        self._max_tokens = max_prompt_tokens
        self._marker = Marker(marker, tuple(token.content for token in added))
        self._text: TextEncoder | None = None
        self._token_markers: TokenMarkers | None = None
        if tokenizer is not None:
            self._text = TextEncoder(tokenizer, max_prompt_tokens)
            self._token_markers = TokenMarkers(tokenizer, self._text, self._marker)
        self._boundaries = BoundaryFinder(tokenizer, self._marker) if find_boundary else None
        self._images = ImageExpander(images, max_prompt_tokens, allow_paths=allow_image_paths)
        self._kept_continuation = lru_cache(_KEPT_TEXTS)(partial(_continuation, self._text, self._marker, vocab_size))

    def encode(self, prompt: Prompt, budget: Budget | None = None) -> TokenizedPrompt:
        fields = read_fields(prompt)
        check_cache_salt(cache_salt := fields.get("cache_salt"))
        images = read_images(fields.get("multi_modal_data", {}))
        positions = read_positions(fields.get("checkpoint_positions", ()))
        if "prompt_token_ids" in fields:
            token_ids, checkpoints = self._from_ids(fields["prompt_token_ids"], positions)
        else:
            token_ids, checkpoints = self._from_text(fields["prompt"], positions)
        expansion = self._expand(token_ids, checkpoints, images, cache_salt, budget)
        boundary = self._boundaries.in_ids(expansion.token_ids) if self._boundaries else None
        return _finish(expansion, checkpoints, cache_salt, boundary)

    def encode_chat(
        self, messages: Any, *, cache_salt: str | None = None, budget: Budget | None = None, **template_options: Any
    ) -> TokenizedPrompt:
        """`template_options` are the keywords of `read_chat`."""
        check_cache_salt(cache_salt)
        chat, encoded, checkpoints, images = self._from_chat(messages, template_options)
        expansion = self._expand(encoded.token_ids, checkpoints, images, cache_salt, budget)
        boundary = self._boundaries.in_chat(chat, encoded) if self._boundaries else None
        return _finish(expansion, checkpoints, cache_salt, boundary and expansion.shift(boundary))

    def encode_chat_until(
        self, messages: Any, tag: str, *, cache_salt: str | None, budget: Budget, **template_options: Any
    ) -> tuple[TokenizedPrompt, str]:
        """The prompt before the chat's last `tag`, and the text after that. Its boundary is its end."""
        check_cache_salt(cache_salt)
        _, encoded, checkpoints, images = self._from_chat(messages, template_options)
        before, found, after = encoded.text.rpartition(tag)
        if not found:
            raise ValueError("The chat template leaves out or changes the end of the user's message.")
        (length,) = encoded.tokens_before([len(before)])
        checkpoints = [min(checkpoint, length) for checkpoint in checkpoints]
        expansion = self._expand(encoded.token_ids[:length], checkpoints, images, cache_salt, budget)
        boundary = len(expansion.token_ids) if self._boundaries else None
        return _finish(expansion, checkpoints, cache_salt, boundary), after

    def encode_after(
        self, prompt: TokenizedPrompt, text: str, images: list[object], budget: Budget
    ) -> tuple[list[int], tuple[ImageSpan, ...]]:
        """Text to follow a prompt, tokenized by itself, and where its images then lie. Markers in it are dropped."""
        encode = self._kept_continuation if len(text) <= _KEPT_CHARACTERS else self._kept_continuation.__wrapped__
        expansion = self._images.expand(list(encode(text)), [], images, prompt.cache_salt, budget)
        offset = len(prompt.token_ids)
        return expansion.token_ids, tuple(span._replace(start=span.start + offset) for span in expansion.images)

    def check_image_count(self, count: int) -> None:
        self._images.check_count(count)

    def encode_candidate(self, candidate: Any, room: int) -> list[int]:
        """The ids of text, tokenized by itself, or ids as they are. `room` is what the prompt has left."""
        if isinstance(candidate, str):
            encoder = self._text_encoder()
            text, _ = self._marker.strip(candidate)
            token_ids = encoder.encode_continuation(text) if text else []
        else:
            token_ids = read_token_ids(
                candidate, max_tokens=self._max_tokens, spare=0, name="a candidate that is not text"
            )
        if not token_ids:
            raise ValueError("It is empty: it needs at least one token.")
        if len(token_ids) > room:
            raise ValueError(
                f"It has {len(token_ids)} tokens, but max_model_len leaves room for {room} after the prompt."
            )
        check_vocabulary(token_ids, self._vocab_size)
        return self._images.expand(token_ids, [], [], None, Budget()).token_ids  # refuses placeholders

    def _from_chat(self, messages: Any, options: dict[str, Any]) -> tuple[Chat, EncodedText, list[int], list[object]]:
        """With its checkpoints and its images, which have not been expanded yet."""
        encoder = self._text_encoder()
        chat = read_chat(encoder.tokenizer, messages, self._max_tokens, **options)
        breakpoints = take_breakpoints(chat)
        images = take_images(chat.messages)
        self._images.check_count(len(images))  # before a template fails on them in its own words
        return chat, *encode_marked_chat(chat, breakpoints, encoder, self._marker), images

    def _from_text(self, marked: str, positions: list[int]) -> tuple[list[int], list[int]]:
        encoder = self._text_encoder()
        text, offsets = self._marker.strip(marked)
        if not text:
            return [], []
        encoded = encoder.encode(text, add_special_tokens=True)
        check_positions(positions, len(encoded.token_ids))
        return encoded.token_ids, positions + encoded.tokens_before(offsets)

    def _from_ids(self, value: Any, positions: list[int]) -> tuple[list[int], list[int]]:
        markers = self._token_markers
        token_ids = read_token_ids(value, max_tokens=self._max_tokens, spare=markers.max_removed if markers else 0)
        check_positions(positions, len(token_ids))
        if markers is None:
            return token_ids, positions
        # A marker that was added to the tokenizer may have no row in the model's embedding.
        check_vocabulary(token_ids, self._vocab_size, allowed=markers.marker_id)
        return markers.strip(token_ids, positions)

    def _expand(
        self,
        token_ids: list[int],
        checkpoints: list[int],
        images: list[object],
        salt: str | None,
        budget: Budget | None,
    ) -> Expansion:
        if not token_ids:
            raise ValueError("The prompt is empty: it needs at least one token besides checkpoint markers.")
        if len(token_ids) > self._max_tokens:
            raise too_long(self._max_tokens, len(token_ids))
        check_vocabulary(token_ids, self._vocab_size)
        return self._images.expand(token_ids, checkpoints, images, salt, budget or Budget())

    def _text_encoder(self) -> TextEncoder:
        if self._text is None:
            raise ValueError("The model has no tokenizer, so it cannot take text or chats. Pass prompt_token_ids.")
        return self._text


def _continuation(encoder: TextEncoder | None, marker: Marker, vocab_size: int, text: str) -> list[int]:
    assert encoder is not None  # it follows a chat
    token_ids = encoder.encode_continuation(marker.strip(text)[0])
    check_vocabulary(token_ids, vocab_size)
    return token_ids


def _finish(expansion: Expansion, checkpoints: list[int], salt: str | None, boundary: int | None) -> TokenizedPrompt:
    shifted = sorted({expansion.shift(checkpoint) for checkpoint in checkpoints} - {0})
    return TokenizedPrompt(expansion.token_ids, tuple(shifted), salt, boundary, expansion.images)
