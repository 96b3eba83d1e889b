"""`AsyncLLM`, for programs that run on asyncio."""

import asyncio
import copy
import os
import time
import uuid
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from hybridlm.decisions.answers import Decision
from hybridlm.decisions.inputs import as_inputs, read_input
from hybridlm.decisions.questions import read_questions
from hybridlm.engine import arguments
from hybridlm.engine.arguments import Conversation
from hybridlm.engine.call import Call, Submission
from hybridlm.engine.core import Engine
from hybridlm.engine.deltas import Completions
from hybridlm.engine.factory import RequestFactory
from hybridlm.engine.request import Request
from hybridlm.engine.startup import start
from hybridlm.engine.thread import EngineStopped, EngineThread, Observer
from hybridlm.engine.tool_choice import constrains_calls
from hybridlm.inputs import Prompt, Tokenizer
from hybridlm.options import Options
from hybridlm.outputs import CandidateScore, RequestMetrics, RequestOutput, Stats
from hybridlm.sampling_params import SamplingParams

_FEW_CANDIDATES = 32


class AsyncLLM:
    """A model whose engine runs on a thread of its own. Any task of any event loop may call it.

    It takes the arguments of `LLM`, and returns when the model is loaded. docs/async.md describes it.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._run(start(Options.from_keywords({"model": model, **options})), None)

    @classmethod
    def around(cls, engine: Engine, observe: Observer | None = None) -> Self:
        """For the servers, which start the engine themselves, and queue groups of requests through `thread`."""
        llm = cls.__new__(cls)
        llm._run(engine, observe)
        return llm

    def _run(self, engine: Engine, observe: Observer | None) -> None:
        self.model_info = engine.model
        self._compiled = engine.runner.compiler.finished
        self.thread = EngineThread(engine, observe)
        self.thread.start()
        # Also at exit, as a step that runs on while Python shuts down can crash it.
        weakref.finalize(self, self.thread.stop)

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, request_id: str | None = None
    ) -> AsyncGenerator[RequestOutput]:
        """Growing outputs for one prompt. Reading the iterator queues the request, and closing it aborts it."""
        return self._outputs(RequestFactory.from_prompt, _as_now(prompt), _as_now(params), request_id)

    def chat(
        self, messages: Conversation, params: SamplingParams | None = None, request_id: str | None = None, **given: Any
    ) -> AsyncGenerator[RequestOutput]:
        """Like `generate`, for one conversation. The keywords are those of `LLM.chat`."""
        options = {name: given.pop(name) for name in arguments.CHAT_KEYWORDS if name in given}
        arguments.refuse_arguments(given, ("messages", "params", "request_id", *arguments.CHAT_KEYWORDS))
        build = partial(RequestFactory.from_chat, **options)
        is_slow = constrains_calls(*map(options.get, ("tools", "tool_choice", "parallel_tool_calls")))
        return self._outputs(build, _as_now(messages), _as_now(params), request_id, slow_to_build=is_slow)

    async def score(
        self,
        prompt: Prompt | Conversation,
        candidates: Iterable[str | Sequence[int]],
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> list[CandidateScore]:
        """As `LLM.score`. It raises RuntimeError if the request is aborted."""
        options, prompt = arguments.chat_options(prompt, tools, chat_template_kwargs), _as_now(prompt)
        listed = list(arguments.as_candidates(candidates))  # the request may be built twice
        submission = Submission(_id_or_new(request_id), lambda f, id_: f.score(prompt, listed, id_, **options))
        with self.thread.open([submission]) as call:
            await _submit(call, prompt, slow_to_build=len(listed) > _FEW_CANDIDATES)
            await call.read()
        if not call.requests:
            raise RuntimeError("The request was aborted before its candidates were scored.")
        return call.requests[0].scores()

    async def decide(
        self,
        inputs: str | Iterable[Any],
        questions: Iterable[Mapping[str, Any]],
        *,
        cache_salt: str | None = None,
        request_id: str | None = None,
    ) -> list[Decision]:
        """As `LLM.decide`. `request_id` names the whole call, which raises RuntimeError if it is aborted."""
        asked = read_questions(questions)

        def build(given: object, factory: RequestFactory, id_: str) -> Request:
            return factory.decide(read_input(given), asked, id_, cache_salt=cache_salt)

        submissions = [
            Submission(_id_or_new(None if place else request_id), partial(build, _as_now(given)))
            for place, given in enumerate(as_inputs(inputs))
        ]
        if not submissions:
            return []
        with self.thread.open(submissions, as_one=True) as call:
            await call.submit(0, slow_to_build=True, together=True)
            async for update in call.updates():
                if update.deltas[0].finish_reason == "abort":
                    raise RuntimeError("The request was aborted before its options were scored.")
        return [request.decision() for request in call.requests]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Returns once the requests hold nothing. Their readers get a last output. An unknown id does nothing."""
        self.thread.abort_ids(arguments.as_request_ids(request_id))
        with suppress(EngineStopped):
            await self._between_steps(lambda _: None)

    async def reset_prefix_cache(self) -> None:
        await self._between_steps(Engine.reset_prefix_cache)

    async def save_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        """Open requests wait until the cache is written."""
        await self._between_steps(lambda engine: engine.save_prefix_cache(path))

    async def load_prefix_cache(self, path: str | os.PathLike[str]) -> None:
        await self._between_steps(lambda engine: engine.load_prefix_cache(path))

    async def wait_until_compiled(self) -> None:
        """As `LLM.wait_until_compiled`. Requests go on meanwhile."""
        await asyncio.wrap_future(self._compiled)
        await self._between_steps(lambda _: None)  # brings `stats` up to date

    def stats(self) -> Stats:
        """As of the latest step. It never waits for the engine."""
        return self.thread.stats

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.model_info.sampling_defaults)

    def get_tokenizer(self) -> Tokenizer:
        return self.model_info.required_tokenizer()

    def shutdown(self) -> None:
        """End the engine's thread after its present step, and free the model. Open and later calls get RuntimeError."""
        self.thread.stop()

    async def _between_steps(self, function: Callable[[Engine], None]) -> None:
        await asyncio.wrap_future(self.thread.between_steps(function))

    async def _outputs(
        self,
        build: Callable[..., Request],
        prompt: object,
        params: SamplingParams | None,
        request_id: str | None,
        *,
        slow_to_build: bool = False,
    ) -> AsyncGenerator[RequestOutput]:
        given = params if isinstance(params, SamplingParams) else SamplingParams()  # `build` refuses other types
        submission = Submission(
            _id_or_new(request_id), lambda factory, id_: build(factory, prompt, params, id_), given.n
        )

        def drop_if_cancelled(task: asyncio.Task[Any]) -> None:
            """A task that is cancelled between two reads does not close its iterator, and may keep it alive."""
            if task.cancelled():
                self.thread.drop(call)

        arrival_time = time.time()
        with self.thread.open([submission]) as call:
            await _submit(call, prompt, slow_to_build=slow_to_build or given.structured_outputs is not None)
            if not call.requests:  # aborted while it was being built
                ends, times = (await call.read())[0].deltas, RequestMetrics(arrival_time, finished_time=time.time())
                output = RequestOutput(submission.request_id, None, [], ends, True, 0, metrics=times)
            else:
                request, ranked = call.requests[0], None
                joined = Completions(given.n, with_logprobs=given.logprobs is not None)
                while True:
                    for delta in (await call.read())[0].deltas:
                        joined.add(delta)
                    if ranked is None and given.prompt_logprobs is not None and request.has_results:
                        ranked = await asyncio.to_thread(request.prompt_logprobs)
                    ids, cached, ended = request.prompt.token_ids, request.num_cached_tokens, not joined.num_unfinished
                    output = RequestOutput(
                        request.request_id, request.text, ids, joined.copies(), ended, cached, ranked, request.metrics
                    )
                    if ended:
                        break
                    reader: Any = asyncio.current_task()
                    reader.add_done_callback(drop_if_cancelled)
                    try:
                        yield output
                    finally:
                        reader.remove_done_callback(drop_if_cancelled)
        yield output  # outside the block, so that the id is free even if the reader stops here


async def _submit(call: Call, prompt: object, *, slow_to_build: bool) -> None:
    """The prompt has not been checked yet. Whatever in it is not text may be an image."""
    parts = [prompt.get("prompt"), prompt.get("multi_modal_data")] if isinstance(prompt, Mapping) else [prompt]
    if isinstance(prompt, list | tuple):
        parts = [message.get("content") for message in prompt if isinstance(message, Mapping)]
    slow_to_build |= not all(isinstance(part, str | None) for part in parts)
    await call.submit(
        sum(len(part) for part in parts if isinstance(part, str)), slow_to_build=slow_to_build, together=True
    )


def _as_now[T](argument: T) -> T:
    """Another thread reads it later, and the caller may have changed its settings or added a message by then."""
    return copy.copy(argument) if isinstance(argument, SamplingParams | dict | list) else argument


def _id_or_new(request_id: str | None) -> str:
    return uuid.uuid4().hex if request_id is None else request_id
