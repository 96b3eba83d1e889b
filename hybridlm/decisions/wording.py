"""The words in which a question is put to the model. docs/decision-prompts.md has the measurements behind them."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from hybridlm.decisions.questions import Option, Part, Question

BRIEFLY = "Answer briefly.\n"
"""Without it, a small chat model often writes a paragraph, or declines. A table's extracts begin with it too."""


class Phrase(NamedTuple):
    parts: list[Part]
    """What follows the input in the user's turn. Parts are joined as they are, and the first starts with no space."""
    spellings: list[str]
    """Of each option, as the model would answer it. They are distinct."""
    opening: str = ""
    """What the answer says before the option."""


@dataclass(frozen=True)
class Wording:
    def phrase(self, question: Question) -> Phrase:
        parts: list[Part] = []
        for part in question.instructions:
            parts += ["\n"] * bool(parts) + [part.strip() if isinstance(part, str) else part]
        if question.type == "predicate":
            return Phrase(["Answer Yes or No.\n", *parts], ["Yes", "No"])
        if all(_speaks_for_itself(option) for option in question.options):
            # Small models copy from a list, whatever the input says. Without one, the options' order plays no part.
            return Phrase([BRIEFLY, *parts], [str(option.value) for option in question.options])
        listed = ", ".join(map(_entry, question.options))
        return Phrase([f"Options: {listed}\n", *parts], _spellings([option.value for option in question.options]))


def _speaks_for_itself(option: Option) -> bool:
    return _is_plain_text(option.value) and not _description(option)


def _is_plain_text(value: str | bool) -> bool:
    """Other text needs quotes to be seen, and its white space could join a token of the chat template."""
    return isinstance(value, str) and value == value.strip() != ""


def _description(option: Option) -> str:
    return (option.description or "").strip()


def _entry(option: Option) -> str:
    """The quotes set off a value that has commas or newlines, and tell a string from a boolean."""
    return f"{_json(option.value)} ({text})" if (text := _description(option)) else _json(option.value)


def _spellings(values: list[str | bool]) -> list[str]:
    bare = [value if isinstance(value, str) else _json(value) for value in values]
    return bare if len(set(bare)) == len(bare) and all(map(_is_plain_text, bare)) else list(map(_json, values))


def _json(value: str | bool) -> str:
    return json.dumps(value, ensure_ascii=False)
