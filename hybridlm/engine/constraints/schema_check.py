"""Tries a JSON schema without a model, so that a command can refuse it before one loads."""

from hybridlm.engine.constraints import lark
from hybridlm.engine.constraints.forms import Content, Form
from hybridlm.engine.constraints.grammar_trial import GrammarTrials


class SchemaChecker:
    """It keeps a child process from its first check until it is collected."""

    def __init__(self) -> None:
        self._trials = GrammarTrials()

    def check(self, schema: str) -> None:
        """Raises ValueError if no model could be held to this JSON text."""
        form = Form(Content(schema))
        lark.checked(self._trials.tried_source(form, lambda seconds: None), f"The {form.name}")
