"""Our own service, `hybridlm.v1.Engine`."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import PackageNotFoundError, version

from grpc.aio import ServicerContext

from hybridlm import CompletionOutput
from hybridlm.options import Options
from hybridlm.request import Request
from hybridlm.request_factory import RequestFactory
from serving.proto import hybridlm_pb2 as pb
from serving.proto.hybridlm_pb2_grpc import EngineServicer
from serving.server.dispatcher import Dispatcher, Submission
from serving.server.engine_prompts import has_images, prompt_arguments
from serving.server.engine_scores import is_slow_to_build, score_response, score_submission
from serving.server.errors import invalid
from serving.server.fields import sampling_params, set_fields, structured_outputs


class EngineService(EngineServicer):
    def __init__(self, dispatcher: Dispatcher, served_model_name: str, options: Options) -> None:
        self._dispatcher = dispatcher
        self._name = served_model_name
        self._marker = options.mamba_checkpoint_token if options.enable_mamba_checkpoint else ""

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        await self._generate([request], [], request.ByteSize(), context)

    async def GenerateGroup(self, request: pb.GenerateGroupRequest, context: ServicerContext) -> None:
        try:
            set_fields(request)
        except ValueError as error:
            raise invalid(str(error)) from None
        if not request.requests:
            raise invalid("The group is empty: it needs at least one request.")
        self._dispatcher.check_fits(len(request.requests))
        await self._generate(list(request.requests), list(request.shared_images), request.ByteSize(), context)

    async def Score(self, request: pb.ScoreRequest, context: ServicerContext) -> pb.ScoreResponse:
        submission = score_submission(request, self._dispatcher.parts.limits.max_model_len)
        slow = is_slow_to_build(request)
        async with self._dispatcher.open([submission], request.ByteSize(), slow_to_build=slow) as call:
            async for _ in call.updates():
                pass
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
        )

    async def GetStats(self, request: pb.GetStatsRequest, context: ServicerContext) -> pb.Stats:
        return pb.Stats(**asdict(await self._dispatcher.between_steps(self._dispatcher.parts.loop.stats)))

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: ServicerContext
    ) -> pb.ResetPrefixCacheResponse:
        await self._dispatcher.between_steps(self._dispatcher.parts.loop.reset_prefix_cache)
        return pb.ResetPrefixCacheResponse()

    async def _generate(
        self, messages: list[pb.GenerateRequest], shared_images: list[bytes], size: int, context: ServicerContext
    ) -> None:
        build = partial(_build, self._dispatcher.parts.limits.max_model_len, shared_images)
        submissions = [Submission(m.request_id, m.sampling_params.n or 1, partial(build, m)) for m in messages]
        ids_due = {index for index, message in enumerate(messages) if message.return_prompt_token_ids}
        slow = any(has_images(m) or m.sampling_params.HasField("structured_outputs") for m in messages)
        async with self._dispatcher.open(submissions, size, slow_to_build=slow) as call:
            async for update in call.updates():
                prompt_ids = call.requests[update.index].prompt.token_ids
                response = pb.GenerateResponse(
                    request_id=call.request_ids[update.index],
                    prompt_index=update.index,
                    outputs=map(_delta_message, update.deltas),
                    finished=update.finished,
                    num_prompt_tokens=len(prompt_ids),
                    num_cached_tokens=update.num_cached_tokens,
                    prompt_token_ids=prompt_ids if update.index in ids_due else None,
                )
                ids_due.discard(update.index)
                await context.write(response)


def _build(
    max_model_len: int,
    shared_images: list[bytes],
    message: pb.GenerateRequest,
    factory: RequestFactory,
    request_id: str,
) -> Request:
    settings = set_fields(message.sampling_params)
    if "structured_outputs" in settings:
        settings["structured_outputs"] = structured_outputs(set_fields(settings["structured_outputs"]))
    params = sampling_params(settings)
    build: Callable[..., Request] = factory.from_chat if message.HasField("chat") else factory.from_prompt
    return build(**prompt_arguments(message, shared_images, max_model_len), params=params, request_id=request_id)


def _delta_message(delta: CompletionOutput) -> pb.CompletionDelta:
    message = pb.CompletionDelta(
        index=delta.index, text=delta.text, token_ids=delta.token_ids, cumulative_logprob=delta.cumulative_logprob
    )
    for entries in delta.logprobs or ():
        add = message.logprobs.add().entries.add
        for token, entry in entries.items():
            add(token_id=token, logprob=entry.logprob, rank=entry.rank, decoded_token=entry.decoded_token)
    if delta.finish_reason is not None:
        message.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.upper()}")
    if isinstance(delta.stop_reason, str):
        message.stop_string = delta.stop_reason
    elif delta.stop_reason is not None:
        message.stop_token_id = delta.stop_reason
    return message


def _release() -> str:
    try:
        return version("hybridlm")
    except PackageNotFoundError:  # run from a source tree
        return ""
