"""The Python front door."""

import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from tqdm.auto import tqdm

from hybridlm.engine.arguments import Conversation, ParamsPerPrompt, as_conversations, as_prompts, build_each
from hybridlm.engine.job import Job
from hybridlm.engine.request import Request
from hybridlm.engine.startup import start
from hybridlm.engine.stepper import Stepper
from hybridlm.inputs import Prompt, Tokenizer
from hybridlm.inputs.validation import unsupported
from hybridlm.options import Options
from hybridlm.outputs import CandidateScore, RequestOutput, Stats
from hybridlm.sampling_params import SamplingParams


class LLM:
    """A model with its pools and its prefix cache.

    `model` is a hub id, a folder or "demo". docs/options.md lists the options. Bad input raises ValueError before any
    prompt of the call runs.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        parts = start(Options.from_keywords({"model": model, **options}))
        self._core, self._factory, self._saver = parts.loop, parts.factory, parts.saver
        self._tokenizer, self._sampling_defaults = parts.rules.tokenizer, parts.rules.sampling_defaults
        self.engine = Stepper(self._core, self._factory)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsPerPrompt = None,
        *,
        use_tqdm: bool = True,
        **others: None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, computing each shared prefix once. Results come in the order of the prompts."""
        _refuse(others)
        return self._run(build_each(as_prompts(prompts), sampling_params, self._factory.from_prompt), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerPrompt = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = True,
        **others: None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        _refuse(others)
        build = partial(
            self._factory.from_chat,
            tools=tools,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            cache_salt=cache_salt,
        )
        return self._run(build_each(as_conversations(messages), sampling_params, build), use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput]:
        """Growing outputs for a prompt or a conversation. Reading the iterator runs it, and closing aborts it."""
        if options := _chat_options(prompt, tools, chat_template_kwargs):
            return self._stream(self._factory.from_chat(prompt, sampling_params, **options))
        return self._stream(self._factory.from_prompt(cast(Prompt, prompt), sampling_params))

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
        if options := _chat_options(prompt, tools, chat_template_kwargs):
            request = self._factory.score_chat(prompt, candidates, **options)
        else:
            request = self._factory.score_prompt(cast(Prompt, prompt), candidates)
        self._finish([request], use_tqdm=False)
        return request.scores()

    def stats(self) -> Stats:
        return self._core.stats()

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of a call that passes none, from the model's generation_config.json. Each call gives a copy."""
        return SamplingParams(**self._sampling_defaults)

    def get_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("The model's folder has no tokenizer.")
        return self._tokenizer

    def reset_prefix_cache(self) -> None:
        """Drop every cached prefix, on every tier. Open requests go on."""
        self._core.reset_prefix_cache()

    def save_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        """Write every cached prefix to a folder. An earlier save there is replaced only once this one is whole."""
        self._saver.save(path)

    def load_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        """Add a saved cache to this one. A save that is damaged, or of other weights or dtype, changes nothing."""
        self._saver.load(path)

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        self._finish(requests, use_tqdm)
        return [request.output() for request in requests]

    def _finish(self, requests: Sequence[Job], use_tqdm: bool) -> None:
        finished: list[Job] = []

        def count(request: Job) -> None:
            if request.finished:
                finished.append(request)

        try:
            self._core.submit(requests, count, every_token=False)
            with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress:
                while (num_finished := len(finished)) < len(requests):
                    progress.update(num_finished - progress.n)
                    self._core.step()
                progress.update(len(requests) - progress.n)
        finally:
            self._core.abort(requests)

    def _stream(self, request: Request) -> Generator[RequestOutput]:
        try:
            self._core.submit([request])
            shown, finished = 0, False
            while not finished:
                while request.num_generated == shown and not request.finished:
                    self._core.step()
                with self._core.paused():
                    shown, output = request.num_generated, request.output()
                finished = output.finished
                yield output
        finally:
            self._core.abort([request])


def _chat_options(prompt: object, tools: object, chat_template_kwargs: object) -> dict[str, Any]:
    """Empty if `prompt` is no conversation."""
    if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
        if prompt and isinstance(prompt[0], str | int):
            raise ValueError("Give one prompt or one list of messages. Token ids go in {'prompt_token_ids': [...]}.")
        return {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
    if tools is not None or chat_template_kwargs is not None:
        raise ValueError("tools and chat_template_kwargs apply to a conversation, not to a prompt.")
    return {}


def _refuse(arguments: Mapping[str, object]) -> None:
    """Those of vLLM that we lack, such as `lora_request`, may be None."""
    for name, value in arguments.items():
        if value is not None:
            raise unsupported("argument", name, ("prompts", "messages", "sampling_params", "tools", "use_tqdm"))
