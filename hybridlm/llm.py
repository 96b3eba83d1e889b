"""`LLM`, for programs that wait for their answers."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from hybridlm.decisions.answers import Decision
from hybridlm.decisions.inputs import as_inputs, read_input
from hybridlm.decisions.questions import read_questions
from hybridlm.engine import arguments
from hybridlm.engine.arguments import Conversation, ParamsPerPrompt, as_conversations, as_prompts, build_each
from hybridlm.engine.blocking import Driver, Stepper
from hybridlm.engine.request import Request
from hybridlm.engine.startup import start
from hybridlm.inputs import Prompt, Tokenizer
from hybridlm.options import Options
from hybridlm.outputs import CandidateScore, RequestOutput, Stats
from hybridlm.sampling_params import SamplingParams

_ARGUMENTS = ("prompts", "messages", "sampling_params", "tools", "use_tqdm")


class LLM:
    """A model with its pools and its prefix cache.

    `model` is a hub id, a folder or "demo". docs/options.md lists the options. Bad input raises ValueError before any
    prompt of the call runs.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._core = start(Options.from_keywords({"model": model, **options}))
        self._factory = self._core.factory
        self._driver = Driver(self._core)
        self.model_info = self._core.model
        self.engine = Stepper(self._driver)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsPerPrompt = None,
        *,
        use_tqdm: bool = True,
        **others: None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, computing each shared prefix once. Results come in the order of the prompts."""
        arguments.refuse_arguments(others, _ARGUMENTS)
        requests = build_each(as_prompts(prompts), sampling_params, self._factory.from_prompt)
        return self._driver.finish(requests, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerPrompt = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
        **others: None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        arguments.refuse_arguments(others, _ARGUMENTS)
        build = partial(
            self._factory.from_chat,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            cache_salt=cache_salt,
        )
        return self._driver.finish(build_each(as_conversations(messages), sampling_params, build), use_tqdm=use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput]:
        """Growing outputs for a prompt or a conversation. Reading the iterator runs it, and closing aborts it."""
        if options := arguments.chat_options(prompt, tools, chat_template_kwargs):
            return self._driver.stream(self._factory.from_chat(prompt, sampling_params, **options))
        return self._driver.stream(self._factory.from_prompt(cast(Prompt, prompt), sampling_params))

    def score(
        self,
        prompt: Prompt | Conversation,
        candidates: Iterable[str | Sequence[int]],
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[CandidateScore]:
        """The log-probability of each candidate after a prompt, or as the start of the answer in a conversation.

        A candidate is token ids, or text that is tokenized by itself: give it its leading space.
        """
        request = self._factory.score(prompt, candidates, **arguments.chat_options(prompt, tools, chat_template_kwargs))
        self._driver.finish([request], use_tqdm=False)
        return request.scores()

    def decide(
        self,
        inputs: str | Iterable[Any],
        questions: Iterable[Mapping[str, Any]],
        *,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
    ) -> list[Decision]:
        """Answer predicates, choices and scores about one input or many. Both have the form of OpenAI's Decisions API.

        Each input is computed once for all its questions, and nothing is generated. docs/decisions.md has the rest.
        """
        asked = read_questions(questions)

        def build(given: object, _: None) -> Request:
            return self._factory.decide(read_input(given), asked, cache_salt=cache_salt)

        requests = build_each(as_inputs(inputs), None, build, "Input")
        self._driver.finish(requests, use_tqdm=use_tqdm)
        return [request.decision() for request in requests]

    def wait_until_compiled(self) -> None:
        """Return when no program is left to compile in the background. It raises RuntimeError if one has failed."""
        self._core.runner.compiler.finished.result()

    def stats(self) -> Stats:
        return self._core.stats()

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of a call that passes none, from the model's generation_config.json. Each call gives a copy."""
        return SamplingParams(**self.model_info.sampling_defaults)

    def get_tokenizer(self) -> Tokenizer:
        return self.model_info.required_tokenizer()

    def reset_prefix_cache(self) -> None:
        """Drop every cached prefix, on every tier. Open requests go on."""
        self._core.reset_prefix_cache()

    def save_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        """Write every cached prefix to a folder. An earlier save there is replaced only once this one is whole."""
        self._core.save_prefix_cache(path)

    def load_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        """Add a saved cache to this one. A save that is damaged, or of other weights or dtype, changes nothing."""
        self._core.load_prefix_cache(path)
