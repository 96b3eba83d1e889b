"""Turns thinking off in a constrained chat that a gateway has rendered.

A constraint holds from the first token. If the prompt ends in an open thought, the model would write its answer there,
and the gateway would report it as reasoning. So the model gets the generation prompt that the template has for thinking
off, and the gateway gets the tag that ends the thought, ahead of the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from hybridlm import CompletionOutput
from hybridlm.inputs import Tokenizer
from hybridlm.inputs.chat import Chat
from hybridlm.outputs import Logprob


@dataclass(frozen=True)
class OpenThought:
    """Token ids: the template's generation prompt with thinking on and off, and the tag."""

    thinking: list[int]
    not_thinking: list[int]
    end_tag: list[int]

    @classmethod
    def of_template(cls, tokenizer: Tokenizer | None) -> Self | None:
        """None unless the template opens a thought, and closes it at once with `enable_thinking` false."""
        if tokenizer is None:
            return None
        try:
            history = _render(tokenizer, add_generation_prompt=False, enable_thinking=True)
            on = _render(tokenizer, add_generation_prompt=True, enable_thinking=True)
            off = _render(tokenizer, add_generation_prompt=True, enable_thinking=False)
        except ValueError:
            return None
        end_tag = off.removeprefix(on.rstrip()).strip()
        if not (end_tag.startswith("</") and on.startswith(history) and on != history):
            return None
        texts = on.removeprefix(history), off.removeprefix(history), end_tag
        return cls(*(tokenizer.encode(text, add_special_tokens=False) for text in texts))

    def is_open_in(self, prompt: Sequence[int]) -> bool:
        return list(prompt[-len(self.thinking) :]) == self.thinking

    def closed(self, prompt: list[int]) -> list[int]:
        return prompt[: -len(self.thinking)] + self.not_thinking

    def led_by_end_tag(self, first: CompletionOutput) -> CompletionOutput:
        """The tag was certain, so its log-probability is 0."""
        certain = [{token: Logprob(0.0, 1, None)} for token in self.end_tag]
        logprobs = None if first.logprobs is None else certain + first.logprobs
        return replace(first, token_ids=self.end_tag + first.token_ids, logprobs=logprobs)


def _render(tokenizer: Tokenizer, *, add_generation_prompt: bool, enable_thinking: bool) -> str:
    chat = Chat(
        messages=[{"role": "user", "content": "Hello"}],
        tools=None,
        template=tokenizer.get_chat_template(),
        variables={"enable_thinking": enable_thinking},
        add_generation_prompt=add_generation_prompt,
        continue_final_message=False,
    )
    return chat.render(tokenizer)
