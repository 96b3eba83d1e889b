"""A small client for `hybridlm serve`, with the methods and results of `LLM`."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import grpc
from tqdm.auto import tqdm

from hybridlm import CandidateScore, Decision, Logprob, RequestOutput, SamplingParams, Stats
from hybridlm.engine import (
    Completions,
    Conversation,
    ParamsPerPrompt,
    Prompt,
    as_conversations,
    as_inputs,
    as_prompts,
    build_each,
    read_questions,
)
from serving.grpc.client_decisions import decide_request, read_decision
from serving.grpc.client_messages import (
    Group,
    SharedImages,
    chat_fields,
    completion_delta,
    prompt_fields,
    prompt_or_chat_fields,
    request_metrics,
    score_request,
    token_logprobs,
)
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineStub

__all__ = ["Client"]


class Client:
    """Bad input raises ValueError, and any other failure `grpc.RpcError`. Threads may share a client.

    For TLS, pass `credentials=grpc.ssl_channel_credentials(...)`. `timeout` is each call's deadline, in seconds.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        options = [("grpc.max_receive_message_length", -1)]
        if credentials is None:
            self._channel = grpc.insecure_channel(target, options)
        else:
            self._channel = grpc.secure_channel(target, credentials, options)
        self._stub = EngineStub(self._channel)
        metadata = [("authorization", f"Bearer {api_key}")] if api_key else None
        self._call_options = {"metadata": metadata, "timeout": timeout}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are open."""
        self._channel.close()

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: ParamsPerPrompt = None, *, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        """The prompts go as one group, so each shared prefix is computed once."""
        return self._run(prompt_fields, as_prompts(prompts), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerPrompt = None,
        *,
        use_tqdm: bool = False,
        **options: Any,
    ) -> list[RequestOutput]:
        """`options` are those of `LLM.chat`, except `chat_template`."""
        return self._run(partial(chat_fields, **options), as_conversations(messages), sampling_params, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str = "",
        **chat_options: Any,
    ) -> Generator[RequestOutput]:
        """Growing outputs for a prompt or a conversation. Reading the iterator sends it, and closing cancels it."""
        group = Group()
        group.add(prompt_or_chat_fields(group.images, prompt, **chat_options), sampling_params, request_id)
        return (answer.output() for answer in self._answers(group))

    def score(
        self,
        prompt: Prompt | Conversation,
        candidates: Iterable[str | Sequence[int]],
        *,
        request_id: str = "",
        **chat_options: Any,
    ) -> list[CandidateScore]:
        """The log-probability of each candidate after a prompt, or as the start of the answer in a conversation."""
        images = SharedImages()
        request = score_request(images, prompt_or_chat_fields(images, prompt, **chat_options), candidates)
        request.request_id = request_id
        with _bad_input_as_value_error():
            scores = self._stub.Score(request, **self._call_options).scores
        return [CandidateScore(each.logprob, list(each.token_ids), list(each.token_logprobs)) for each in scores]

    def decide(
        self,
        inputs: str | Iterable[Any],
        questions: Iterable[Mapping[str, Any]],
        *,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
        request_id: str = "",
    ) -> list[Decision]:
        """As `LLM.decide`. The inputs go as one group, and `request_id` names the whole call."""
        asked = read_questions(questions)
        request = decide_request(as_inputs(inputs), asked, cache_salt)
        if not request.inputs:
            return []
        request.inputs[0].request_id = request_id
        call = self._stub.Decide(request, **self._call_options)
        try:
            with _bad_input_as_value_error():
                progress = tqdm(call, total=len(request.inputs), desc="Deciding", unit="input", disable=not use_tqdm)
                responses = sorted(progress, key=lambda response: response.input_index)
        finally:
            call.cancel()
        return [read_decision(response, asked) for response in responses]

    def abort(self, *request_ids: str) -> None:
        self._stub.Abort(pb.AbortRequest(request_ids=request_ids), **self._call_options)

    def model_info(self) -> pb.ModelInfo:
        info: pb.ModelInfo = self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call_options)
        return info

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's `generation_config.json`, which a call without settings gets."""
        defaults = self.model_info().default_sampling_params
        return SamplingParams(**{field.name: value for field, value in defaults.ListFields()})

    def stats(self) -> Stats:
        stats = self._stub.GetStats(pb.GetStatsRequest(), **self._call_options)
        return Stats(**{name: getattr(stats, name) for name in Stats.__dataclass_fields__})

    def reset_prefix_cache(self) -> None:
        self._stub.ResetPrefixCache(pb.ResetPrefixCacheRequest(), **self._call_options)

    def _run(
        self, fields: Callable[..., dict[str, Any]], prompts: list[Any], params: ParamsPerPrompt, use_tqdm: bool
    ) -> list[RequestOutput]:
        group = Group()
        build_each(prompts, params, lambda prompt, settings: group.add(fields(group.images, prompt), settings))
        finished = (answer for answer in self._answers(group) if answer.finished) if group else ()
        progress = tqdm(finished, total=len(group), desc="Generating", unit="prompt", disable=not use_tqdm)
        return [answer.output() for answer in sorted(progress, key=lambda answer: answer.index)]

    def _answers(self, group: Group) -> Generator["_Answer"]:
        message = group.message(self.get_default_sampling_params)
        answers = [_Answer(index, message) for index in range(len(group))]
        call = self._stub.GenerateGroup(message, **self._call_options)
        try:
            with _bad_input_as_value_error():
                for response in call:
                    answers[response.prompt_index].add(response)
                    if not response.prompt_logprobs:  # they show whole, with the first token
                        yield answers[response.prompt_index]
        finally:
            call.cancel()


@contextmanager
def _bad_input_as_value_error() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise ValueError(error.details()) from error
        raise


class _Answer:
    def __init__(self, index: int, group: pb.GenerateGroupRequest) -> None:
        self.index = index
        request = group.requests[index]
        self._text = request.text if request.HasField("text") else None
        self._prompt_token_ids: list[int] = []
        self._prompt_logprobs: list[dict[int, Logprob] | None] = []
        self._last = pb.GenerateResponse()
        params = request.sampling_params
        if request.HasField("shared_sampling_params_index"):
            params = group.shared_sampling_params[request.shared_sampling_params_index]
        self._completions = Completions(params.n, with_logprobs=params.HasField("logprobs"))

    @property
    def finished(self) -> bool:
        return self._last.finished

    def add(self, response: pb.GenerateResponse) -> None:
        self._prompt_token_ids += response.prompt_token_ids
        self._prompt_logprobs += (token_logprobs(token) or None for token in response.prompt_logprobs)
        self._last = response
        for delta in response.outputs:
            self._completions.add(completion_delta(delta))

    def output(self) -> RequestOutput:
        outputs, last = self._completions.copies(), self._last
        return RequestOutput(
            last.request_id,
            self._text,
            self._prompt_token_ids,
            outputs,
            last.finished,
            last.num_cached_tokens,
            self._prompt_logprobs or None,
            request_metrics(last.metrics) if last.HasField("metrics") else None,
        )
