"""Which tokens may come next in a structured output, by llguidance.

It is imported at the first constraint, so that the engine runs from a source tree on a machine that lacks it.
"""

import json
import re
import threading
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridlm.inputs import Tokenizer
from hybridlm.runner.sampler import mask_words
from hybridlm.schema_guards import guard
from hybridlm.structured_outputs import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 128
_MAX_REASON_LENGTH = 400
# Forced text would have to come as the tokenizer writes it, which may be normalized, or a special token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class ConstraintError(Exception):
    """llguidance has given up on an answer, at one of its limits on work or memory."""


class Grammar(NamedTuple):
    start: "LLMatcher"
    """Never advanced: each answer takes a copy."""
    eos_token_ids: frozenset[int]
    vocab_size: int


class GrammarCompiler:
    """Any thread may call it. The vocabulary is indexed when the first constraint comes."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compile = lru_cache(_CACHED_GRAMMARS)(self._compile_anew)

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        return self._compile(*_as_lark(params))

    def _compile_anew(self, kind: str, rules: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._index_vocabulary()
        source = LLMatcher.grammar_from_lark(f"{_NO_FORCING}\n{rules}")
        start = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        trial = start.deep_copy()
        trial.compute_bitmask()  # a grammar that nothing matches shows only here
        if reason := trial.get_error() or " ".join(start.get_grammar_warnings()):
            raise ValueError(f"The {kind} is invalid or not supported: {_shortened(reason)}")
        return Grammar(start, frozenset(vocabulary.eos_tokens), self._vocab_size)

    def _index_vocabulary(self) -> "LLTokenizer":
        if self._tokenizer is None:
            raise ValueError("structured_outputs needs a tokenizer, and the model's folder has none.")
        with self._lock:
            if self._vocabulary is None:
                from llguidance.hf import from_tokenizer

                size = max(self._vocab_size, len(self._tokenizer))
                self._vocabulary = from_tokenizer(self._tokenizer, size, sorted(self._eos_token_ids) or None)
            return self._vocabulary


class Constraint:
    """Follows one answer. It can end only where its text is whole, by one of `end_token_ids` or by itself."""

    def __init__(self, grammar: Grammar, end_token_ids: frozenset[int], min_tokens: int) -> None:
        self._grammar = grammar
        self._end_token_ids = end_token_ids
        self._tokens_due = min_tokens
        self._matcher: LLMatcher | None = None  # until the first token, so that a long queue holds no copies
        self._may_end_with: frozenset[int] = frozenset()

    @property
    def complete(self) -> bool:
        """Nothing can follow the text so far."""
        return self._matcher is not None and self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed_tokens(self) -> NDArray[np.uint32]:
        """A bit for each token, lowest first. Call it before each token is drawn."""
        matcher = self._matcher = self._matcher or self._grammar.start.deep_copy()
        vocab_size, eos_token_ids = self._grammar.vocab_size, self._grammar.eos_token_ids
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: mask_words(vocab_size)].copy()
        if matcher.is_error():
            raise ConstraintError(_shortened(matcher.get_error()))
        for token in (*eos_token_ids, *range(vocab_size, 32 * len(words))):
            words[token // 32 : token // 32 + 1] &= ~np.uint32(1 << token % 32)
        self._may_end_with = frozenset()
        if not words.any():  # whatever min_tokens and ignore_eos ask for
            if not matcher.is_accepting():
                raise ConstraintError("no token of the model can continue the text")
            self._may_end_with = eos_token_ids
        elif self._tokens_due <= 0 and matcher.is_accepting():
            self._may_end_with = self._end_token_ids
        for token in self._may_end_with:
            words[token // 32] |= np.uint32(1 << token % 32)
        return words

    def ends_with(self, token: int) -> bool:
        """Take in the token that was drawn. If it does not end the answer, it is text."""
        assert self._matcher is not None
        if token in self._may_end_with:
            return True
        self._matcher.consume_token(token)  # a failure shows in the next mask
        self._tokens_due -= 1
        return False


def _as_lark(params: StructuredOutputsParams) -> tuple[str, str]:
    """What the constraint is called, and its rules."""
    if params.regex is not None:
        from llguidance import regex_to_lark

        return "regular expression", f"start: /{regex_to_lark(params.regex, 'd') or '(?:)'}/"
    if params.choice is not None:
        choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice).replace("\x7f", r"\u007f")
        return "list of choices", f"start: CHOICE\nCHOICE: {choices}"
    schema = json.loads(str(params.json)) if params.json else {"type": "object"}
    return "JSON schema", f"start: %json {json.dumps(guard(schema))}"


def _shortened(reason: str) -> str:
    """Without the listing of our own rules, and the place in them."""
    if reason.startswith("panic"):
        return "it is too large or too complex for llguidance"
    reason = re.sub(
        r"^(at )?\d+\(\d+\): |\n\s*\d+ \| .*|<non-verbose/>|Enable 'coerce_one_of'.*", "", reason, flags=re.S
    )
    reason = " ".join(reason.replace("NoExtensionBias", "nothing matches it").split())
    return reason if len(reason) <= _MAX_REASON_LENGTH else f"{reason[:200]} ... {reason[-200:]}"
