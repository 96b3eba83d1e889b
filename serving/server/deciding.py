"""Decisions on their way through the server's queue, for HTTP and gRPC alike."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from hybridlm import Decision
from hybridlm.engine import Question, Request, RequestFactory, Submission
from serving.server.dispatcher import BRANCHES_PER_SEQUENCE, GRPC, Dispatcher, check_scored

_MAX_QUEUED_OPTIONS = 768  # a larger decision queues a few questions at a time
_FEW_OPTIONS = 32
_BYTES_PER_OPTION = 1000  # of a message that takes as long to build as one option does


class DecisionInput(NamedTuple):
    request_id: str
    messages: list[dict[str, Any]]


class Decided(NamedTuple):
    place: int
    """The input's index in its call."""
    request_id: str
    decision: Decision


async def decide(
    dispatcher: Dispatcher,
    inputs: Sequence[DecisionInput],
    questions: Sequence[Question],
    cache_salt: str | None,
    message_bytes: int,
    origin: Mapping[str, str] = GRPC,
) -> AsyncGenerator[Decided]:
    """In the order in which they finish. Closing it frees the rest."""

    def build(messages: list[dict[str, Any]], factory: RequestFactory, request_id: str) -> Request:
        return factory.decide(messages, questions, request_id, cache_salt=cache_salt)

    submissions = [Submission(each.request_id, partial(build, each.messages)) for each in inputs]
    num_options = sum(len(question.options) for question in questions)
    room = len(inputs) * math.ceil(min(num_options, _MAX_QUEUED_OPTIONS) / BRANCHES_PER_SEQUENCE)
    slow = len(inputs) * num_options > _FEW_OPTIONS or _may_have_images(inputs, questions)
    # With the options counted in, a large call starts in the lane where it would end up.
    size = message_bytes + len(inputs) * num_options * _BYTES_PER_OPTION * slow
    async with dispatcher.open(submissions, size, slow_to_build=slow, room=room, origin=origin) as call:
        async for update in call.updates():
            check_scored(update, "options")
            request = call.requests[update.place]
            decision = request.decision() if num_options <= _FEW_OPTIONS else await asyncio.to_thread(request.decision)
            yield Decided(update.place, request.request_id, decision)


def _may_have_images(inputs: Sequence[DecisionInput], questions: Sequence[Question]) -> bool:
    in_input = any(isinstance(message["content"], list) for each in inputs for message in each.messages)
    return in_input or not all(isinstance(part, str) for question in questions for part in question.instructions)
