"""What a request has produced, as the parts of `hybridlm.v1`'s responses."""

from collections.abc import Iterator, Mapping

from hybridlm import CompletionOutput, Logprob
from hybridlm.engine import Request
from serving.proto import hybridlm_pb2 as pb

_PART_BYTES = 1 << 20  # clients take 4 MiB by default, and a response may have the prompt's ids too
_FRAME_BYTES = 4  # an item's tag and length


def delta_message(delta: CompletionOutput) -> pb.CompletionDelta:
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


def prompt_logprob_parts(request: Request) -> Iterator[pb.GenerateResponse]:
    """For a request that has a token or has finished. Its prompt's log-probabilities no longer change then.

    Each part takes a while to make, so it is for neither the engine's thread nor the event loop.
    """
    part, size = pb.GenerateResponse(), 0
    for entries in request.prompt_logprobs or ():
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
