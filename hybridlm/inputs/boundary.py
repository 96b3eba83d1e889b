"""Finds the last stable boundary: the end of the tokens that the next turn will repeat.

A template may render a finished turn without the think block that its generation prompt opened, so the next turn is
only expected to share what comes before the generation prompt.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from hybridlm.inputs.chat import Chat, read_chat
from hybridlm.inputs.marker import Marker
from hybridlm.inputs.text import EncodedText
from hybridlm.inputs.tokenizer import Tokenizer

# The longest start of an answer that may follow a generation prompt. A repeat of the prompt computes it again.
MAX_PREFILLED_TOKENS = 32
# What Nemotron's templates look for in a system message, in place of `enable_thinking`.
_THINKING_SWITCHES = ("/no_think", "{'reasoning': True}", "{'reasoning': False}")


class BoundaryFinder:
    """Never raises: where a template is of no help, the boundary is before the last token."""

    def __init__(self, tokenizer: Tokenizer | None, marker: Marker) -> None:
        added = tokenizer.added_tokens_decoder if tokenizer is not None else {}
        self._marker = marker
        self._added_ids = frozenset(added)
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # The tokenizer splits the raw text at these first, so nothing after one changes the tokens before it.
        self._separators = {
            token_id: token.content
            for token_id, token in added.items()
            if not (token.normalized or token.lstrip or token.single_word)
        }
        self._generation_prompts = _learn_generation_prompts(tokenizer, marker) if tokenizer is not None else []

    def in_ids(self, token_ids: list[int]) -> int | None:
        """Where a final generation prompt begins, or else before the last token, which a repeat must compute."""
        length = len(token_ids)
        for end in range(length, max(0, length - MAX_PREFILLED_TOKENS - 1), -1):
            for prompt in self._generation_prompts:
                start = end - len(prompt)
                # Ordinary tokens in the middle of a text are no sign of a chat.
                telling = end == length or not self._added_ids.isdisjoint(prompt)
                if telling and start > 0 and token_ids[start:end] == prompt:
                    return start
            # A special token ends the answer, so what precedes it is history.
            if token_ids[end - 1] in self._special_ids:
                break
        return length - 1 if length > 1 else None

    def in_chat(self, chat: Chat, encoded: EncodedText) -> int | None:
        """`encoded` is the prompt that `chat` gave."""
        if chat.add_generation_prompt:
            with suppress(ValueError):
                history = _render(replace(chat, add_generation_prompt=False), self._marker)
                count = self._count_prefix(history, encoded, chat.tokenizer)
                if 0 < count < len(encoded.token_ids):
                    return count
        return self.in_ids(encoded.token_ids)

    def _count_prefix(self, history: str, encoded: EncodedText, tokenizer: Tokenizer) -> int:
        """The number of tokens in `history` if the prompt starts with them, else 0."""
        if not encoded.text.startswith(history):
            return 0
        count, offset = self._last_separator(encoded, len(history))
        rest = _tokenize(history[offset:], tokenizer)
        return count + len(rest) if encoded.token_ids[count : count + len(rest)] == rest else 0

    def _last_separator(self, encoded: EncodedText, limit: int) -> tuple[int, int]:
        """The index and offset of the last separator that starts at or before `limit`, or the start of the text."""
        for index in reversed(range(len(encoded.token_ids))):
            if content := self._separators.get(encoded.token_ids[index]):
                offset, _ = encoded.encoding.token_to_chars(index)
                # The unknown token also stands for text that does not spell it.
                if offset <= limit and encoded.text.startswith(content, offset):
                    return index, offset
        return 0, 0


def _learn_generation_prompts(tokenizer: Tokenizer, marker: Marker) -> list[list[int]]:
    """The tokens that the model's template adds to ask for an answer, longest first since one may end in another."""

    def tokens(chat: Chat) -> list[int]:
        return _tokenize(_render(chat, marker), tokenizer)

    prompts: set[tuple[int, ...]] = set()
    question, next_turn = [_message("user", "Hello")], [_message("assistant", "Hi"), _message("user", "Thanks")]
    for system, variables in (
        *(([], variables) for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False})),
        *(([_message("system", switch)], {}) for switch in _THINKING_SWITCHES),
    ):
        with suppress(ValueError):
            chat = read_chat(tokenizer, system + question, 0, chat_template_kwargs=variables)
            whole, history = tokens(chat), tokens(replace(chat, add_generation_prompt=False))
            if history == whole:  # the template always asks for an answer, so see what the next turn keeps
                pairs = zip(whole, tokens(replace(chat, messages=chat.messages + next_turn)), strict=False)
                history = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            if 0 < len(history) < len(whole) and whole[: len(history)] == history:
                prompts.add(tuple(whole[len(history) :]))
    return sorted(map(list, prompts), key=len, reverse=True)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _render(chat: Chat, marker: Marker) -> str:
    """Markers go before and after rendering, as they do for the prompt itself."""

    def strip(text: str) -> str:
        return marker.strip(text)[0]

    return strip(chat.map_strings(strip).render())


def _tokenize(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)
