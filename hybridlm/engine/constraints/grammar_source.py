"""Writes a constraint as a grammar for llguidance.

This runs in the child process of `grammar_trial`. So it and the modules that it imports must not import the engine.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from hybridlm.engine.constraints.regex_guards import check_optional_runs
from hybridlm.engine.constraints.schema_guards import guard

# Forced text would have to come as the tokenizer writes it, which may be normalized, or a special token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class Form(NamedTuple):
    """With none of the three, any JSON object."""

    schema: str | None
    regex: str | None
    choices: Sequence[str]

    @property
    def name(self) -> str:
        return "regular expression" if self.regex is not None else "list of choices" if self.choices else "JSON schema"


def write_source(form: Form) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_lark(f"{_NO_FORCING}\n{_rules(form)}")


def _rules(form: Form) -> str:
    if form.regex is not None:
        from llguidance import regex_to_lark

        check_optional_runs([form.regex])
        return f"start: /{regex_to_lark(form.regex, 'd') or '(?:)'}/"
    if form.choices:
        choices = json.dumps(form.choices, ensure_ascii=False, separators=(" | ", ":"))[1:-1]
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f")
    schema = json.loads(form.schema) if form.schema else {"type": "object"}
    return f"start: %json {json.dumps(guard(schema))}"
