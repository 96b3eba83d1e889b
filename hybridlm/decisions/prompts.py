"""Turns an input and its questions into tokens: one prompt, and for each question what follows it.

The input is rendered and tokenized once, with a tag where the questions go. A question begins on a new line with
something other than white space, where no tokenizer that we know joins tokens. So the tokens are those of a chat that
asks that question alone.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from hybridlm.decisions.questions import Question
from hybridlm.decisions.wording import Phrase, Wording
from hybridlm.inputs import PromptEncoder, TokenizedPrompt, Tokenizer
from hybridlm.inputs.budget import Budget
from hybridlm.inputs.chat import read_chat
from hybridlm.inputs.images import ImageSpan
from hybridlm.inputs.validation import FieldError, describe
from hybridlm.replies.syntax import Syntax

_SEPARATOR = "\n"
_TAG = "QUESTION_HERE"
_DIRECTING_ROLES = ("system", "developer")
_NO_THINKING = {"enable_thinking": False}
_SECONDS_PER_OPTION, _SECONDS_PER_CHARACTER = 1e-4, 1e-6


class EncodedQuestion(NamedTuple):
    token_ids: list[int]
    """From the end of the input to where the options begin."""
    images: tuple[ImageSpan, ...]
    """Placed as in the whole prompt."""
    options: list[list[int]]
    """Each ends the turn, so none is the start of another."""


def with_question(messages: Sequence[Mapping[str, Any]], text: str) -> list[Mapping[str, Any]]:
    """The question joins the input's last turn if that is the user's."""
    last, text = messages[-1], text.strip()
    match last:
        case {"role": "user", "content": str(content)} if last.keys() == {"role", "content"}:
            return [*messages[:-1], {**last, "content": f"{content.rstrip()}{_SEPARATOR}{text}".lstrip("\n")}]
        case {"role": "user", "content": [*parts]} if last.keys() == {"role", "content"}:
            return [*messages[:-1], {**last, "content": [*parts, {"type": "text", "text": _SEPARATOR + text}]}]
    return [*messages, {"role": "user", "content": text}]


class DecisionEncoder:
    def __init__(
        self, encoder: PromptEncoder, tokenizer: Tokenizer, end_token_ids: Collection[int], max_model_len: int
    ) -> None:
        self._encoder = encoder
        self._tokenizer = tokenizer
        self._end_token_ids = frozenset(end_token_ids)
        self._max_model_len = max_model_len

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        questions: Sequence[Question],
        wording: Wording,
        syntax: Syntax,
        cache_salt: str | None,
        budget: Budget,
    ) -> tuple[TokenizedPrompt, list[EncodedQuestion]]:
        budget.spend(_SECONDS_PER_OPTION * sum(len(question.options) for question in questions))
        chat = with_question([messages[0], *map(self._as_later_message, messages[1:])], _TAG)
        prompt, closing = self._encoder.encode_chat_until(
            chat, _TAG, cache_salt=cache_salt, budget=budget, chat_template_kwargs=_NO_THINKING
        )
        if syntax.thought and syntax.opening_after(closing).in_thought:  # the template ignores the switch
            closing += "\n" * closing.endswith("\n") + syntax.thought.end + syntax.thought.gap
        encoded, image_tokens = [], dict[bytes, int]()
        for index, question in enumerate(questions):
            try:
                encoded.append(self._question(prompt, wording.phrase(question), closing, budget))
                # All are held until the end, so they get the bound that one prompt's images have.
                image_tokens |= {span.image.digest: span.image.num_tokens for span in encoded[-1].images}
                if sum(image_tokens.values()) > self._max_model_len:
                    raise ValueError(f"The questions' images have more than {self._max_model_len} tokens in all.")
            except ValueError as error:
                name = "" if question.name is None else f" ({describe(question.name)})"
                raise FieldError(f"questions[{index}]{name}: {error}", f"questions[{index}]") from None
        return prompt, encoded

    def _as_later_message(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """OpenAI's input may give directions anywhere. Where the template has no place for them, the user does."""
        misplaced = message["role"] in _DIRECTING_ROLES and message["role"] not in self._later_roles
        return {**message, "role": "user"} if misplaced else message

    def _question(self, prompt: TokenizedPrompt, phrase: Phrase, closing: str, budget: Budget) -> EncodedQuestion:
        images = [part["image"] for part in phrase.parts if not isinstance(part, str)]
        self._encoder.check_image_count(len(prompt.images) + len(images))
        text = "".join(part if isinstance(part, str) else self._image_text for part in phrase.parts)
        budget.spend(_SECONDS_PER_CHARACTER * len(text))
        token_ids, spans = self._encoder.encode_after(prompt, text + closing + phrase.opening, images, budget)
        room = self._max_model_len - len(prompt.token_ids) - len(token_ids)
        options: dict[tuple[int, ...], str] = {}
        for spelling in phrase.spellings:
            option, _ = self._encoder.encode_after(prompt, spelling + self._end_of_turn, [], budget)
            if len(option) > room:
                raise ValueError(
                    f"The input's {len(prompt.token_ids)} tokens, the question's {len(token_ids)} and an option's "
                    f"{len(option)} do not fit max_model_len, which is {self._max_model_len}. "
                    "Shorten them, or raise max_model_len if the model allows more."
                )
            if not self._end_token_ids.isdisjoint(option[:-1]):
                raise ValueError(f"The option {describe(spelling)} contains a token that ends the model's turn.")
            if (twin := options.setdefault(tuple(option), spelling)) is not spelling:
                raise ValueError(f"The options {describe(twin)} and {describe(spelling)} have the same tokens.")
        return EncodedQuestion(token_ids, spans, list(map(list, options)))

    @cached_property
    def _end_of_turn(self) -> str:
        """What the template writes after an answer, up to the token at which generation would stop."""
        ends = [str(self._tokenizer.decode([token])) for token in self._end_token_ids]
        after = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _TAG}])[-1]
        if found := [after[: after.index(end) + len(end)] for end in ends if end and end in after]:
            return min(found, key=len)
        if self._tokenizer.eos_token is None:
            raise ValueError("The model has no token that ends an answer, and decisions need one.")
        return str(self._tokenizer.eos_token)  # such a template leaves it to the tokenizer

    @cached_property
    def _later_roles(self) -> list[str]:
        """The directing roles that the template shows after the first message. Others it refuses, or leaves out."""
        user, shown = {"role": "user", "content": "?"}, []
        for role in _DIRECTING_ROLES:
            with suppress(ValueError):
                if len(self._render([user, {"role": role, "content": _TAG}, user])) > 1:
                    shown.append(role)
        return shown

    @cached_property
    def _image_text(self) -> str:
        tag = {"type": "text", "text": _TAG}
        return self._render([{"role": "user", "content": [tag, {"type": "image"}, tag]}])[1]

    def _render(self, messages: list[dict[str, Any]]) -> list[str]:
        return read_chat(self._tokenizer, messages, 0, add_generation_prompt=False).render().split(_TAG)
