"""The words in which a question is put to the model. docs/decision-prompts.md has the measurements behind them."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from hybridlm.decisions.questions import Part, Question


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
        values = [option.value for option in question.options]
        quoted = [json.dumps(value, ensure_ascii=False) for value in values]
        spellings = [value if isinstance(value, str) else json.dumps(value) for value in values]
        if len(set(spellings)) < len(values) or not all(each and each == each.strip() for each in spellings):
            spellings = quoted
        listed = (
            f"{name} ({option.description})" if option.description else name
            for name, option in zip(quoted, question.options, strict=True)
        )
        return Phrase([f"Options: {', '.join(listed)}\n", *parts], spellings)
