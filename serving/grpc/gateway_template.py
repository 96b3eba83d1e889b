"""What the gateway needs to know of a chat template, to tell a model's thought from its answer."""

import io
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hybridlm import CompletionOutput, Logprob
from hybridlm.engine import Tokenizer, read_chat

_LAST_START_TAG = re.compile(r"<(\w+)>\s*\Z")
_LAST_END_TAG = re.compile(r"</(\w+)>\s*\Z")
_FILES = ("*.jinja", "*config.json", "tokenizer.json", "special_tokens_map.json", "vocab.json", "merges.txt")
# Jinja drops the line break after a comment, so no prompt changes.
_THINKING_IS_OFF = "{# set thinking = false #}\n"


@dataclass(frozen=True)
class OpenThought:
    """Turns thinking off in a constrained chat that a gateway has rendered.

    A constraint holds from the first token. If the prompt ends in an open thought, or where the model would open one,
    the gateway would report the answer as reasoning. So the model gets the generation prompt that the template has for
    thinking off, and the gateway gets the tag that ends the thought, ahead of the answer. The fields are token ids.
    """

    thinking: list[int]
    not_thinking: list[int]
    end_tag: list[int]

    @classmethod
    def of_template(cls, tokenizer: Tokenizer | None) -> Self | None:
        """None unless the template has a switch for thinking that changes a tag at the end of the prompt."""
        if tokenizer is None:
            return None
        try:
            on, off = (_generation_prompt(tokenizer, enable_thinking=value) for value in (True, False))
        except ValueError:
            return None
        tag = _LAST_END_TAG.search(off) or _LAST_START_TAG.search(on)
        if tag is None or not on or not off or off.endswith(on):
            return None
        texts = on, off, f"</{tag[1]}>"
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


def render_question(tokenizer: Tokenizer, *, add_generation_prompt: bool = True, **variables: bool) -> str:
    """The prompt for a chat of one message. Raises ValueError if there is no template, or it fails."""
    options: dict[str, Any] = {"add_generation_prompt": add_generation_prompt, "chat_template_kwargs": variables}
    return read_chat(tokenizer, [{"role": "user", "content": "Hello"}], 0, **options).render()


def _generation_prompt(tokenizer: Tokenizer, *, enable_thinking: bool) -> str:
    """The switch may change the history too, as Qwen3.8's adds a system line, so each has a history of its own."""
    history = render_question(tokenizer, add_generation_prompt=False, enable_thinking=enable_thinking)
    whole = render_question(tokenizer, enable_thinking=enable_thinking)
    return whole.removeprefix(history) if whole.startswith(history) else ""


def corrected_template(tokenizer: Tokenizer | None) -> str | None:
    """None unless the template has a switch for thinking, and that is off when a chat leaves it out.

    The SMG gateway guesses from a template's source whether such a chat thinks. It takes any template with a switch for
    one that does, and then reports a plain answer as reasoning. A comment that it looks for corrects that.
    """
    if tokenizer is None:
        return None
    try:
        default = render_question(tokenizer)
        on, off = (render_question(tokenizer, enable_thinking=value) for value in (True, False))
    except ValueError:
        return None
    return _THINKING_IS_OFF + tokenizer.get_chat_template() if default == off != on else None


def zip_tokenizer(folder: Path, template: str | None) -> bytes:
    """`template` takes the place of the folder's own."""
    files = {path.name: path.read_bytes() for pattern in _FILES for path in folder.glob(pattern)}
    if template is not None:
        files["chat_template.jinja"] = template.encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in sorted(files.items()):
            # Without a date, every replica gives the same digest.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
