"""Our own service, `hybridlm.v1.Engine`."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from grpc import StatusCode
from grpc.aio import ServicerContext

from hybridlm.engine import Options, Request, RequestFactory
from serving.grpc.dispatcher import Dispatcher, Submission
from serving.grpc.engine_prompts import has_images, prompt_arguments
from serving.grpc.engine_responses import delta_message, prompt_logprob_parts
from serving.grpc.engine_scores import is_slow_to_build, score_response, score_submission
from serving.grpc.engine_settings import CallSettings
from serving.grpc.errors import Refusal, invalid
from serving.grpc.fields import set_fields
from serving.grpc.progress import Update
from serving.grpc.settings_messages import settings_message
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineServicer


class EngineService(EngineServicer):
    def __init__(self, dispatcher: Dispatcher, served_model_name: str, options: Options) -> None:
        self._dispatcher = dispatcher
        self._name = served_model_name
        self._marker = options.mamba_checkpoint_token if options.enable_mamba_checkpoint else ""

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
        submission = score_submission(request, self._dispatcher.parts.limits.max_model_len)
        slow = is_slow_to_build(request)
        async with self._dispatcher.open([submission], request.ByteSize(), slow_to_build=slow) as call:
            async for _ in call.updates():
                pass
            if not call.requests:
                raise Refusal(StatusCode.ABORTED, "The request was aborted while it was being prepared.")
            return await asyncio.to_thread(score_response, call.requests[0])

    async def Abort(self, request: pb.AbortRequest, context: ServicerContext) -> pb.AbortResponse:
        self._dispatcher.abort(request.request_ids)
        return pb.AbortResponse()

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: ServicerContext) -> pb.ModelInfo:
        parts = self._dispatcher.parts
        return pb.ModelInfo(
            served_model_name=self._name,
            model_type=parts.checkpoint.model_type,
            dtype=parts.dtype,
            vocab_size=parts.rules.vocab_size,
            max_model_len=parts.limits.max_model_len,
            max_num_seqs=parts.limits.max_num_seqs,
            max_logprobs=parts.rules.max_logprobs,
            eos_token_ids=sorted(parts.rules.eos_token_ids),
            checkpoint_marker=self._marker,
            has_tokenizer=parts.rules.tokenizer is not None,
            version=_release(),
            max_images=parts.max_images,
            default_sampling_params=settings_message(parts.rules.sampling_defaults),
        )

    async def GetStats(self, request: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        return pb.Stats(**asdict(await self._dispatcher.between_steps(self._dispatcher.parts.loop.stats)))

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: ServicerContext
    ) -> pb.ResetPrefixCacheResponse:
        await self._dispatcher.between_steps(self._dispatcher.parts.loop.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    async def _generate(
        self, messages: list[pb.GenerateRequest], group: pb.GenerateGroupRequest, size: int, context: ServicerContext
    ) -> None:
        """Of `group`, only what its requests share is read."""
        parts = self._dispatcher.parts
        settings = CallSettings(group.shared_sampling_params, parts.rules.sampling_defaults)
        build = partial(_build, parts.limits.max_model_len, list(group.shared_images), settings)
        submissions = [Submission(m.request_id, settings.message_of(m).n or 1, partial(build, m)) for m in messages]
        ids_due = {index for index, m in enumerate(messages) if m.return_prompt_token_ids}
        logprobs_due = {index for index, m in enumerate(messages) if settings.message_of(m).HasField("prompt_logprobs")}
        slow = any(has_images(m) or settings.message_of(m).HasField("structured_outputs") for m in messages)
        async with self._dispatcher.open(submissions, size, slow_to_build=slow) as call:

            async def send(response: pb.GenerateResponse, update: Update) -> None:
                prompt_ids = call.prompt_token_ids(update.index)
                response.request_id, response.prompt_index = call.request_ids[update.index], update.index
                response.num_prompt_tokens, response.num_cached_tokens = len(prompt_ids), update.num_cached_tokens
                if update.index in ids_due:
                    ids_due.remove(update.index)
                    response.prompt_token_ids.extend(prompt_ids)
                await context.write(response)

            async for update in call.updates():
                if update.index in logprobs_due and any(each.token_ids for each in update.deltas):
                    logprobs_due.remove(update.index)
                    unsent = prompt_logprob_parts(call.requests[update.index])
                    while (part := await asyncio.to_thread(next, unsent, None)) is not None:
                        await send(part, update)
                outputs = map(delta_message, update.deltas)
                await send(pb.GenerateResponse(outputs=outputs, finished=update.finished), update)


def _build(
    max_model_len: int,
    shared_images: list[bytes],
    settings: CallSettings,
    message: pb.GenerateRequest,
    factory: RequestFactory,
    request_id: str,
) -> Request:
    params = settings.params_of(message)
    build: Callable[..., Request] = factory.from_chat if message.HasField("chat") else factory.from_prompt
    return build(**prompt_arguments(message, shared_images, max_model_len), params=params, request_id=request_id)


def _release() -> str:
    try:
        return version("hybridlm")
    except PackageNotFoundError:  # run from a source tree
        return ""
