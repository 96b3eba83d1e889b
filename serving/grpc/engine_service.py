"""Our own service, `hybridlm.v1.Engine`."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

from grpc.aio import ServicerContext

from hybridlm import CompletionOutput, Logprob
from hybridlm.engine import Engine, Options, Request, Update
from serving.grpc.client_messages import settings_message
from serving.grpc.decision_requests import decide_response, read_decide_request
from serving.grpc.engine_requests import (
    CallSettings,
    generate_submissions,
    has_images,
    may_constrain_calls,
    score_submission,
)
from serving.grpc.messages import set_fields
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineServicer
from serving.server.deciding import decide
from serving.server.dispatcher import BRANCHES_PER_SEQUENCE, Dispatcher, check_scored
from serving.server.refusal import invalid

_FEW_CANDIDATES = 32
_PART_BYTES = 1 << 20  # clients take 4 MiB by default, and a response may have the prompt's ids too
_FRAME_BYTES = 4  # an item's tag and length


class EngineService(EngineServicer):
    def __init__(self, dispatcher: Dispatcher, served_model_name: str, options: Options) -> None:
        self._dispatcher = dispatcher
        self._name = served_model_name
        self._marker = options.checkpoint_marker or ""

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        await self._generate([request], pb.GenerateGroupRequest(), request.ByteSize(), context)

    async def GenerateGroup(self, request: pb.GenerateGroupRequest, context: ServicerContext) -> None:
        try:
            set_fields(request)
        except ValueError as error:
            raise invalid(str(error)) from None
        if not request.requests:
            raise invalid("The group is empty: it needs at least one request.")
        self._dispatcher.check_fits(len(request.requests))
        await self._generate(list(request.requests), request, request.ByteSize(), context)

    async def Score(self, request: pb.ScoreRequest, context: ServicerContext) -> pb.ScoreResponse:
        submission, count = score_submission(request), len(request.candidates)
        room = max(1, math.ceil(count / BRANCHES_PER_SEQUENCE))
        slow = has_images(request) or count > _FEW_CANDIDATES
        async with self._dispatcher.open([submission], request.ByteSize(), slow_to_build=slow, room=room) as call:
            check_scored((await call.read())[0], "candidates")
            return await asyncio.to_thread(_score_response, call.requests[0])

    async def Decide(self, request: pb.DecideRequest, context: ServicerContext) -> None:
        self._dispatcher.check_fits(len(request.inputs))
        inputs, questions = await asyncio.to_thread(read_decide_request, request)
        reads = decide(self._dispatcher, inputs, questions, request.cache_salt or None, request.ByteSize())
        async with aclosing(reads):
            async for decided in reads:
                await context.write(await asyncio.to_thread(decide_response, decided, self._name))

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        self._dispatcher.abort(request.request_ids)
        return pb.AbortResponse()

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        model = self._dispatcher.llm.model_info
        return pb.ModelInfo(
            served_model_name=self._name,
            model_type=model.model_type,
            dtype=model.dtype,
            kv_cache_dtype=model.kv_cache_dtype,
            vocab_size=model.vocab_size,
            max_model_len=model.max_model_len,
            max_num_seqs=model.max_num_seqs,
            max_logprobs=model.max_logprobs,
            eos_token_ids=sorted(model.eos_token_ids),
            checkpoint_marker=self._marker,
            has_tokenizer=model.tokenizer is not None,
            version=_release(),
            max_images=model.max_images,
            default_sampling_params=settings_message(model.sampling_defaults),
        )

    async def GetStats(self, request: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        return pb.Stats(**asdict(await asyncio.wrap_future(self._dispatcher.llm.thread.between_steps(Engine.stats))))

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: ServicerContext
    ) -> pb.ResetPrefixCacheResponse:
        await self._dispatcher.llm.reset_prefix_cache()
        return pb.ResetPrefixCacheResponse()

    async def _generate(
        self, messages: list[pb.GenerateRequest], group: pb.GenerateGroupRequest, size: int, context: ServicerContext
    ) -> None:
        """Of `group`, only what its requests share is read."""
        settings = CallSettings(group.shared_sampling_params, self._dispatcher.llm.model_info.sampling_defaults)
        submissions = generate_submissions(messages, list(group.shared_images), settings)
        ids_due = {index for index, m in enumerate(messages) if m.return_prompt_token_ids}
        logprobs_due = {index for index, m in enumerate(messages) if settings.message_of(m).HasField("prompt_logprobs")}
        slow = any(
            has_images(m) or may_constrain_calls(m.chat) or settings.message_of(m).HasField("structured_outputs")
            for m in messages
        )
        async with self._dispatcher.open(submissions, size, slow_to_build=slow) as call:

            async def send(response: pb.GenerateResponse, update: Update) -> None:
                prompt_ids, cached = call.prompt_so_far(update.place)
                response.request_id, response.prompt_index = call.submissions[update.place].request_id, update.place
                response.num_prompt_tokens, response.num_cached_tokens = len(prompt_ids), cached
                if update.place in ids_due:
                    ids_due.remove(update.place)
                    response.prompt_token_ids.extend(prompt_ids)
                if response.finished and call.requests:
                    response.metrics.CopyFrom(pb.RequestMetrics(**asdict(call.requests[update.place].metrics)))
                await context.write(response)

            async for update in call.updates():
                if update.place in logprobs_due and any(each.token_ids for each in update.deltas):
                    logprobs_due.remove(update.place)
                    unsent = _prompt_logprob_parts(call.requests[update.place])
                    while (part := await asyncio.to_thread(next, unsent, None)) is not None:
                        await send(part, update)
                outputs = map(_delta_message, update.deltas)
                await send(pb.GenerateResponse(outputs=outputs, finished=update.finished), update)


def _score_response(request: Request) -> pb.ScoreResponse:
    response = pb.ScoreResponse(
        request_id=request.request_id,
        num_prompt_tokens=len(request.prompt.token_ids),
        num_cached_tokens=request.num_cached_tokens,
    )
    for score in request.scores():
        response.scores.add(logprob=score.logprob, token_ids=score.token_ids, token_logprobs=score.token_logprobs)
    return response


def _release() -> str:
    try:
        return version("hybridlm")
    except PackageNotFoundError:  # run from a source tree
        return ""


def _delta_message(delta: CompletionOutput) -> pb.CompletionDelta:
    message = pb.CompletionDelta(
        index=delta.index, text=delta.text, token_ids=delta.token_ids, cumulative_logprob=delta.cumulative_logprob
    )
    for entries in delta.logprobs or ():
        _fill(message.logprobs.add(), entries)
    if delta.finish_reason is not None:
        message.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.upper()}")
    if isinstance(delta.stop_reason, str):
        message.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        message.stop_token_id = delta.stop_reason
    return message


def _prompt_logprob_parts(request: Request) -> Iterator[pb.GenerateResponse]:
    """For a request that has a token or has finished. Its prompt's log-probabilities no longer change then.

    Each part takes a while to make, so it is for neither the engine's thread nor the event loop.
    """
    part, size = pb.GenerateResponse(), 0
    for entries in request.prompt_logprobs() or ():
        item = part.prompt_logprobs.add()
        _fill(item, entries or {})
        if (size := size + item.ByteSize() + _FRAME_BYTES) >= _PART_BYTES:
            yield part
            part, size = pb.GenerateResponse(), 0
    if size:
        yield part


def _fill(message: pb.TokenLogprobs, entries: Mapping[int, Logprob]) -> None:
    add = message.entries.add
    for token, entry in entries.items():
        add(token_id=token, logprob=entry.logprob, rank=entry.rank, decoded_token=entry.decoded_token)
