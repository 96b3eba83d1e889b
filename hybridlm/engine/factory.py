"""Checks what a caller hands in and makes requests of it. Any thread may call it, as it changes nothing that runs."""

import copy
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

from hybridlm.decisions.prompts import DecisionEncoder
from hybridlm.decisions.questions import Question
from hybridlm.decisions.wording import Wording
from hybridlm.engine.arguments import as_candidates
from hybridlm.engine.constraints.matching import GrammarCompiler
from hybridlm.engine.model_info import ModelInfo
from hybridlm.engine.reply_plan import plan_reply
from hybridlm.engine.request import Request
from hybridlm.engine.scoring import CandidateTrie
from hybridlm.engine.tool_choice import NO_CALLS, read_tool_choice
from hybridlm.inputs import Prompt, PromptEncoder, TokenizedPrompt
from hybridlm.inputs.budget import Budget
from hybridlm.replies import SyntaxReader
from hybridlm.runner.row_settings import TokenRules
from hybridlm.sampling_params import SamplingParams
from hybridlm.scheduler.image_layout import cache_keys


class RequestFactory:
    def __init__(
        self, model: ModelInfo, marker: str | None, seed: int, *, find_boundary: bool, allow_image_paths: bool = True
    ) -> None:
        self.model = model
        self._encoder = PromptEncoder(
            model.tokenizer,
            vocab_size=model.vocab_size,
            max_prompt_tokens=model.max_model_len - 1,
            marker=marker,
            find_boundary=find_boundary,
            images=model.images,
            allow_image_paths=allow_image_paths,
        )
        self.syntaxes = None if model.tokenizer is None else SyntaxReader(model.tokenizer)
        """A server that is told the names of parsers replaces it, before the first request."""
        self._decisions = None
        if model.tokenizer is not None:
            self._decisions = DecisionEncoder(self._encoder, model.tokenizer, model.eos_token_ids, model.max_model_len)
        self._grammars = GrammarCompiler(model.tokenizer, model.vocab_size, model.eos_token_ids)
        # By the id of a list in the caller's settings, so that requests with that object or its copies share the lists.
        self._rules: WeakValueDictionary[int, TokenRules] = WeakValueDictionary()
        self._seeds = random.Random(seed)
        self._ids = itertools.count()
        self._budget = Budget()

    def within(self, budget: Budget) -> Self:
        """The same factory, whose methods raise `Interrupted` once `budget` is cancelled or used up."""
        factory = copy.copy(self)
        factory._budget = budget
        return factory

    def from_prompt(
        self, prompt: Prompt, params: SamplingParams | None, request_id: str | None = None, *, seed: int | None = None
    ) -> Request:
        """`seed` takes the place of the one in `params`, so that prompts with a seed each can share that object."""
        rules = self._checked(params)
        tokenized = self._encoder.encode(prompt, self._budget)
        text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
        form = rules.params.structured_outputs
        grammar = None if form is None else self._grammars.compile(form, self._budget)
        return self._build(request_id, tokenized, rules, seed, text=text, grammar=grammar)

    def from_chat(
        self, messages: Any, params: SamplingParams | None, request_id: str | None = None, **options: Any
    ) -> Request:
        """`options` are the keywords of `LLM.chat`, and `seed` as in `from_prompt`."""
        rules, seed = self._checked(params), options.pop("seed", None)
        asked, form = options.pop("tool_choice", None), rules.params.structured_outputs
        choice = read_tool_choice(options.get("tools"), asked, options.pop("parallel_tool_calls", True))
        if choice.is_forced and rules.params.stop:
            raise ValueError("stop strings are not supported with a forced tool_choice: they could cut the call short.")
        if asked == "none":
            options["tools"] = None
        elif asked is None and form is not None:  # A Python program that passes tools may count on the form.
            choice = NO_CALLS
        if has_no_free_text := form is not None or choice.is_forced:
            options = _without_thinking(options)
        tokenized = self._encoder.encode_chat(messages, budget=self._budget, **options)

        assert self.syntaxes is not None  # or the encoder would have refused
        syntax = self.syntaxes.read(options.get("chat_template"), tools=bool(options.get("tools")))
        opening = syntax.opening(self.model.required_tokenizer(), tokenized.token_ids)
        if has_no_free_text and not options["chat_template_kwargs"]["enable_thinking"]:
            # Also where the template ignores the switch, as such a caller takes all of the text for the answer.
            opening = replace(opening, may_think=False, in_thought=False)
        form = None if choice.is_forced else form
        reply = plan_reply(syntax, opening, choice, content_is_constrained=form is not None)
        grammar = None
        if form is not None or reply.held_calls is not None:
            grammar = self._grammars.compile(form, self._budget, calls=reply.held_calls, thought=reply.thought)
        return self._build(request_id, tokenized, rules, seed, grammar=grammar, reply=reply)

    def score(self, prompt: Any, candidates: Any, request_id: str | None = None, **template_options: Any) -> Request:
        """With any `template_options`, `prompt` is a conversation."""
        for name in template_options.keys() & {"tool_choice", "parallel_tool_calls"}:
            raise ValueError(f"{name} is not supported when scoring candidates.")
        if template_options:
            tokenized = self._encoder.encode_chat(prompt, budget=self._budget, **_without_thinking(template_options))
        else:
            tokenized = self._encoder.encode(prompt, self._budget)
        room, encoded = self.model.max_model_len - len(tokenized.token_ids), []
        for index, candidate in enumerate(as_candidates(candidates)):
            self._budget.spend()
            try:
                encoded.append(self._encoder.encode_candidate(candidate, room))
            except ValueError as error:
                raise ValueError(f"Candidate {index}: {error}") from None
        rules = self._check(SamplingParams())
        return Request(self._id(request_id), tokenized, rules, self.model, candidates=[CandidateTrie(encoded)])

    def decide(
        self,
        messages: Sequence[Mapping[str, Any]],
        questions: Sequence[Question],
        request_id: str | None = None,
        *,
        cache_salt: str | None = None,
        wording: Wording | None = None,
    ) -> Request:
        """`messages` come from `read_input`. Only a benchmark passes a `wording`."""
        if self._decisions is None or self.syntaxes is None:
            raise ValueError("The model has no tokenizer, so it cannot take questions.")
        if self.model.required_tokenizer().chat_template is None:
            raise ValueError("The model has no chat template, and questions are put to it as a chat.")
        prompt, encoded = self._decisions.encode(
            messages, questions, wording or Wording(), self.syntaxes.read(), cache_salt, self._budget
        )
        tries: dict[object, CandidateTrie] = {}
        listed = []
        for token_ids, images, options in encoded:
            self._budget.spend()
            stem = cache_keys(token_ids, [span._replace(start=span.start - len(prompt.token_ids)) for span in images])
            if (key := (tuple(stem), *map(tuple, options))) not in tries:
                tries[key] = CandidateTrie(options, stem, images)
            listed.append(tries[key])
        rules = self._check(SamplingParams())
        return Request(self._id(request_id), prompt, rules, self.model, candidates=listed, questions=questions)

    def _build(
        self, request_id: str | None, prompt: TokenizedPrompt, rules: TokenRules, seed: int | None, **others: Any
    ) -> Request:
        if seed is None:
            seed = self._seeds.getrandbits(64) if rules.params.seed is None else rules.params.seed
        return Request(self._id(request_id), prompt, rules, self.model, seed=seed, **others)

    def _checked(self, params: SamplingParams | None) -> TokenRules:
        """The rules hold a private copy of `params`."""
        if params is None:
            return self._check(SamplingParams(**self.model.sampling_defaults))
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams, got a {type(params).__name__}.")
        if (rules := self._rules.get(key := id(params.stop_token_ids))) is None or not _equal(rules.params, params):
            rules = self._rules[key] = self._check(params.clone())
        return rules

    def _check(self, params: SamplingParams) -> TokenRules:
        """Makes the checks that depend on the model."""
        model = self.model
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if (token := max(getattr(params, name) or [0])) >= model.vocab_size:
                raise ValueError(f"Token id {token} in {name} is outside the vocabulary of {model.vocab_size} tokens.")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > model.max_logprobs:
                raise ValueError(f"{name}={count} is above the option max_logprobs={model.max_logprobs}.")
        rules = TokenRules(params, model.eos_token_ids, model.vocab_size)
        allowed = None if params.structured_outputs else params.allowed_token_ids  # there a stop token can be text
        if allowed and params.min_tokens and rules.end_token_ids.issuperset(allowed):
            raise ValueError("min_tokens cannot be met: each of allowed_token_ids ends the answer.")
        if params.stop and model.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and the model's folder has none. Use stop_token_ids.")
        return rules

    def _id(self, request_id: str | None) -> str:
        return str(next(self._ids)) if request_id is None else request_id


def _equal(checked: SamplingParams, given: SamplingParams) -> bool:
    """A caller may have assigned anything to a field since."""
    return all(
        type(value) is type(other := getattr(given, name)) and value == other for name, value in vars(checked).items()
    )


def _without_thinking(template_options: dict[str, Any]) -> dict[str, Any]:
    """Unless asked for. A candidate would be in the thought, and callers take a constrained text for the answer."""
    variables = template_options.get("chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        return template_options  # the encoder says what is wrong
    return template_options | {"chat_template_kwargs": {"enable_thinking": False, **(variables or {})}}
