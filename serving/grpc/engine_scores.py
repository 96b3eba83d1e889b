"""The `Score` call of `hybridlm.v1`: its limits, and from its message to a request and back."""

import math
from collections.abc import Callable
from functools import partial

from grpc import StatusCode

from hybridlm.engine import RequestFactory, ScoreRequest
from serving.grpc.dispatcher import Submission
from serving.grpc.engine_prompts import has_images, prompt_arguments
from serving.grpc.errors import Refusal, invalid
from serving.grpc.fields import set_fields
from serving.grpc.progress import end_of_scoring
from serving.proto import hybridlm_pb2 as pb

# The engine's thread queues up to one sequence for each candidate between two steps, while every stream waits.
_MAX_CANDIDATES = 4096
_MAX_CANDIDATE_BYTES = 1 << 20  # in all. Each of their tokens becomes a few Python objects.
# A candidate leaves its seat as soon as its prefill ends. Counted as completions, a thousand would fill the queue.
_CANDIDATES_PER_SEQUENCE = 8
_FEW_CANDIDATES = 32


def score_submission(message: pb.ScoreRequest, max_model_len: int) -> Submission[ScoreRequest]:
    count = len(message.candidates)
    if count > _MAX_CANDIDATES:
        raise invalid(f"The call has {count} candidates, of at most {_MAX_CANDIDATES}. Split it.")
    num_sequences = max(1, math.ceil(count / _CANDIDATES_PER_SEQUENCE))
    return Submission(message.request_id, num_sequences, partial(_build, max_model_len, message))


def is_slow_to_build(message: pb.ScoreRequest) -> bool:
    return has_images(message) or len(message.candidates) > _FEW_CANDIDATES


def score_response(request: ScoreRequest) -> pb.ScoreResponse:
    """For a request that has finished."""
    end = end_of_scoring(request)
    if end == "abort":
        raise Refusal(StatusCode.ABORTED, "The request was aborted before its candidates were scored.")
    if end == "error":
        raise Refusal(StatusCode.INTERNAL, "The model's logits for this request are not finite.")
    response = pb.ScoreResponse(
        request_id=request.request_id,
        num_prompt_tokens=len(request.prompt.token_ids),
        num_cached_tokens=request.num_cached_tokens,
    )
    for score in request.scores():
        response.scores.add(logprob=score.logprob, token_ids=score.token_ids, token_logprobs=score.token_logprobs)
    return response


def _build(max_model_len: int, message: pb.ScoreRequest, factory: RequestFactory, request_id: str) -> ScoreRequest:
    if sum(candidate.ByteSize() for candidate in message.candidates) > _MAX_CANDIDATE_BYTES:
        raise ValueError(f"The candidates are too long: they take over {_MAX_CANDIDATE_BYTES} bytes. Split the call.")
    arguments = prompt_arguments(message, list(message.shared_images), max_model_len)
    build: Callable[..., ScoreRequest] = factory.score_chat if message.HasField("chat") else factory.score_prompt
    return build(**arguments, candidates=map(_candidate, message.candidates), request_id=request_id)


def _candidate(candidate: pb.Candidate) -> str | list[int]:
    if "text" in set_fields(candidate):
        return candidate.text
    return list(set_fields(candidate.token_ids).get("ids", ()))
